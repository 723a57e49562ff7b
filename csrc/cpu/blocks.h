// Whole matrices in blocks of any size, divided among torch's threads. Shapes are already checked.
#pragma once

#include "cpu/kernels.h"

namespace blockfp8::cpu {

// A contiguous matrix, both as real numbers and as codes with scales.
struct BlockedMatrix {
  void* reals;
  Dtype dtype;
  uint8_t* codes;
  float* scales;  // [ceil(rows / height), ceil(columns / width)]
  int64_t rows, columns, height, width;
};

void quantize_blocks(const TileKernels& kernels, const BlockedMatrix& matrix, bool pow2);
void dequantize_blocks(const TileKernels& kernels, const BlockedMatrix& matrix);
// The norm of what quantizing changed, over the norm of the real numbers; 0 if they are all zero.
double rounding_error(const TileKernels& kernels, const BlockedMatrix& matrix);

// Writes a block for each row of `reals`, and returns the rounding error. That is NaN if the format
// cannot hold a value.
double quantize_q3k(const Q3kKernels& kernels, const Rows& reals, uint8_t* blocks);
// The same for rows of float32, which are replaced by their rounded values.
double quantize_q3k_with_feedback(const Q3kKernels& kernels, float* reals, int64_t rows,
                                  const q3k::Feedback& feedback, uint8_t* blocks);

}  // namespace blockfp8::cpu
