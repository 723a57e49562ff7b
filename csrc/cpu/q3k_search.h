// The Q3_K quantizer. It is compiled with and without AVX2, and both write the same bytes.
#pragma once

#include "cpu/kernels.h"

namespace blockfp8::cpu::q3k {

#ifdef __AVX2__
#define BLOCKFP8_Q3K_SEARCH avx2_search
#else
#define BLOCKFP8_Q3K_SEARCH portable_search
#endif

// Both give NaN if a value is not finite, or is too large for the format.
namespace BLOCKFP8_Q3K_SEARCH {

Squares encode_block(const float (&values)[kBlock], uint8_t* bytes);
// `values` are in the order of rounding, and are replaced by what they were rounded to.
Squares encode_block_with_feedback(float* values, const Feedback& feedback, uint8_t* bytes);

}  // namespace BLOCKFP8_Q3K_SEARCH
}  // namespace blockfp8::cpu::q3k
