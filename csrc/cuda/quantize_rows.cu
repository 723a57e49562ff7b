#include "cuda/quantize_rows.cuh"

namespace blockfp8::cuda {
namespace {

// Every thread of the block calls this, once, and gets the result.
__device__ int32_t block_max(int32_t value) {
  __shared__ int32_t of_warp[kRowThreads / 32];
  value = __reduce_max_sync(0xffffffff, value);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  for (const int32_t other : of_warp) value = max(value, other);
  return value;
}

__global__ void __launch_bounds__(kRowThreads) find_maxima(const RowsProblem problem) {
  const int32_t amax = block_max(RowThread(problem, blockIdx.x, threadIdx.x).amax_of_columns());
  if (threadIdx.x == 0) problem.maxima[blockIdx.x] = amax;
}

__global__ void __launch_bounds__(kRowThreads) convert_rows(const RowsProblem problem) {
  const RowThread thread(problem, blockIdx.x, threadIdx.x);
  thread.convert(block_max(thread.amax_of_shares()));
}

}  // namespace

void launch_quantize_rows(const RowsProblem& problem, cudaStream_t stream) {
  const cudaLaunchConfig_t config{
      dim3(problem.rows * problem.shares), dim3(kRowThreads), 0, stream, nullptr, 0};
  check_launch("maximum", cudaLaunchKernelEx(&config, find_maxima, problem));
  check_launch("conversion", cudaLaunchKernelEx(&config, convert_rows, problem));
}

}  // namespace blockfp8::cuda
