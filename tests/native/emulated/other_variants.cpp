// The bindings name every variant, but this library is asked for AVX-512 and AMX alone.
#include "cpu/kernels.h"

namespace blockfp8::cpu {
const Kernels kPortable{}, kAvx2{};

bool request_amx() { return true; }
}  // namespace blockfp8::cpu
