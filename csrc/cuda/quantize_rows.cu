#include "cuda/quantize_rows.h"
#include "cuda/slices.cuh"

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

// Calls `visit(column, slice)` on this thread's slices of its block's row.
template <class Visit>
__device__ void for_each_slice(const RowsProblem& p, Visit visit) {
  const int64_t row = blockIdx.x / p.shares, share = blockIdx.x % p.shares;
  for (int64_t column = (share * kRowThreads + threadIdx.x) * kSliceColumns; column < p.columns;
       column += p.shares * kRowThreads * kSliceColumns) {
    WideSlice slice;
    slice.load(p.x + row * p.columns, column, p.columns, /*stride=*/1, p.real);
    visit(column, slice);
  }
}

__global__ void __launch_bounds__(kRowThreads) find_maxima(const RowsProblem p) {
  int32_t amax = 0;
  for_each_slice(p, [&](int64_t, const WideSlice& slice) { amax = max(amax, slice.amax_bits()); });
  amax = block_max(amax);
  if (threadIdx.x == 0) p.maxima[blockIdx.x] = amax;
}

__global__ void __launch_bounds__(kRowThreads) convert_rows(const RowsProblem p) {
  const int64_t row = blockIdx.x / p.shares;
  int32_t amax = 0;
  for (int64_t share = threadIdx.x; share < p.shares; share += kRowThreads) {
    amax = max(amax, p.maxima[row * p.shares + share]);
  }
  const float scale = scale_for(block_max(amax), p.pow2);
  if (blockIdx.x % p.shares == 0 && threadIdx.x == 0) p.scales[row] = scale;

  for_each_slice(p, [&](int64_t column, const WideSlice& slice) {
    const WideSlice::Codes codes = slice.encode(scale);
    uint8_t* target = p.codes + row * p.columns + column;
    if (column + kSliceColumns <= p.columns && reinterpret_cast<uintptr_t>(target) % 16 == 0) {
      *reinterpret_cast<WideSlice::Codes*>(target) = codes;
      return;
    }
#pragma unroll
    for (int i = 0; i < kSliceColumns; ++i) {
      if (column + i < p.columns) target[i] = codes.at[i / 4] >> i % 4 * 8;
    }
  });
}

}  // namespace

void launch_quantize_rows(const RowsProblem& problem, cudaStream_t stream) {
  const cudaLaunchConfig_t config{
      dim3(problem.rows * problem.shares), dim3(kRowThreads), 0, stream, nullptr, 0};
  check_launch("maximum", cudaLaunchKernelEx(&config, find_maxima, problem));
  check_launch("conversion", cudaLaunchKernelEx(&config, convert_rows, problem));
}

}  // namespace blockfp8::cuda
