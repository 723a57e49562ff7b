#include "cuda/experts_steps.cuh"

namespace blockfp8::cuda {
namespace {

constexpr int kCombineThreads = 128;

__global__ void __launch_bounds__(kCombineThreads) combine_routes(const Combine combine) {
  const int64_t index = int64_t{blockIdx.x} * kCombineThreads + threadIdx.x;
  if (index < combine.count()) combine.run(index);
}

}  // namespace

void launch_step(const ScatterJob& job, cudaStream_t stream) { launch_slices(job, stream); }
void launch_step(const ActivateJob& job, cudaStream_t stream) { launch_slices(job, stream); }

void launch_step(const Combine& combine, cudaStream_t stream) {
  const int64_t blocks = ceil_div(combine.count(), kCombineThreads);
  combine_routes<<<blocks, kCombineThreads, 0, stream>>>(combine);
  check_launch("combine", cudaGetLastError());
}

}  // namespace blockfp8::cuda
