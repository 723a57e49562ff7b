// The Q3_K quantizer.
#pragma once

#include "cpu/kernels.h"

namespace blockfp8::cpu::q3k {

// Writes `count` blocks on torch's threads, and returns the norm of what rounding changed over the
// norm of `reals`. That is NaN if a value is not finite, or is too large for the format.
double encode(const void* reals, Dtype dtype, int64_t count, uint8_t* blocks);

}  // namespace blockfp8::cpu::q3k
