// The CUDA quantizer of rows on host memory, with loops in place of launches and reductions.
#include <vector>

#include "cuda/quantize_rows.cuh"

using namespace blockfp8::cuda;

extern "C" __attribute__((visibility("default"))) void dry_run_quantize_rows(
    const uint16_t* x, int64_t rows, int64_t columns, bool pow2, int sm_count, uint8_t* codes,
    float* scales) {
  const int64_t shares = shares_of_a_row(rows, columns, sm_count);
  std::vector<int32_t> maxima(rows * shares, INT32_MAX);
  const RowsProblem problem{x, rows, columns, shares, pow2, maxima.data(), codes, scales};
  const auto block_max = [&](int64_t block, auto of_thread) {
    int32_t amax = 0;
    for (int thread = 0; thread < kRowThreads; ++thread) {
      amax = std::max(amax, (RowThread(problem, block, thread).*of_thread)());
    }
    return amax;
  };
  for (int64_t block = 0; block < rows * shares; ++block) {
    maxima[block] = block_max(block, &RowThread::amax_of_columns);
  }
  for (int64_t block = 0; block < rows * shares; ++block) {
    const int32_t amax = block_max(block, &RowThread::amax_of_shares);
    for (int thread = 0; thread < kRowThreads; ++thread) {
      RowThread(problem, block, thread).convert(amax);
    }
  }
}
