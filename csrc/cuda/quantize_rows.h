// The quantizer with one scale for each row, made for long rows: a whole tensor is a single one.
#pragma once

#include <algorithm>

#include "cuda/launch.h"

namespace blockfp8::cuda {

constexpr int kRowThreads = 256;

// A row is shared among thread blocks, each of which leaves its maximum for the second kernel.
// So nothing is zeroed beforehand, and nothing waits for the host.
struct RowsProblem {
  const uint16_t* x;  // [rows, columns]
  int64_t rows, columns, shares;
  Real real;
  bool pow2;
  int32_t* maxima;  // [rows, shares], scratch
  uint8_t* codes;   // [rows, columns]
  float* scales;    // [rows]
};

// Enough to fill the GPU once, where there is work for so many.
inline int64_t shares_of_a_row(int64_t rows, int64_t columns, int sm_count) {
  constexpr int kBlocksPerSm = 8, kLeastColumnsPerThread = 16;
  return std::min(ceil_div(sm_count * kBlocksPerSm, rows),
                  ceil_div(columns, kRowThreads * kLeastColumnsPerThread));
}

void launch_quantize_rows(const RowsProblem& problem, cudaStream_t stream);

}  // namespace blockfp8::cuda
