// The bindings name every variant, but this library is asked for AVX-512 alone.
#include "cpu/kernels.h"

namespace blockfp8::cpu {
const Kernels kPortable{}, kAvx2{};
}
