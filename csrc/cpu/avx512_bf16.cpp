// For AVX-512 with bfloat16 instructions, as on Zen 4.
#include "cpu/avx512_bf16.h"

namespace blockfp8::cpu {

const Kernels kAvx512Bf16 = Gemm<Avx512Bf16>::kKernels;

}  // namespace blockfp8::cpu
