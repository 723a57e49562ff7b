// The Q3_K quantizer. It is compiled with and without AVX2, and both write the same bytes.
#pragma once

#include "cpu/kernels.h"

namespace blockfp8::cpu::q3k {

#ifdef __AVX2__
#define BLOCKFP8_ENCODE_Q3K_BLOCK encode_block_avx2
#else
#define BLOCKFP8_ENCODE_Q3K_BLOCK encode_block_portable
#endif

// Gives NaN if a value is not finite, or is too large for the format.
Squares BLOCKFP8_ENCODE_Q3K_BLOCK(const float (&values)[kBlock], uint8_t* bytes);

}  // namespace blockfp8::cpu::q3k
