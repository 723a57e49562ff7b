// Runs each thread of the CUDA quantizer on the host. Only the shuffle is written again.
#include <algorithm>
#include <vector>

#include "cuda/quantize.cuh"

namespace blockfp8::cuda {

extern "C" __attribute__((visibility("default"))) void dry_run_quantize(
    const QuantizeProblem* problem) {
  for (int64_t first = 0; first < slice_count(*problem); first += kSlicesPerGroup) {
    std::vector<Slice> slices;
    int32_t amax = 0;
    for (int lane = 0; lane < kSlicesPerGroup; ++lane) {
      amax = std::max(amax, slices.emplace_back(*problem, first + lane).load());
    }
    for (const Slice& slice : slices) slice.store(amax);
  }
}

}  // namespace blockfp8::cuda
