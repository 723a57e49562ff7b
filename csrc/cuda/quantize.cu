#include "cuda/quantize.cuh"

#include <stdexcept>
#include <string>

#include "cuda/launch.h"

namespace blockfp8::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) quantize_kernel(const QuantizeProblem problem) {
  // In this order: the GEMM that starts now may then read all that earlier kernels wrote.
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();

  // The pitch makes the count a multiple of 32, so warps leave whole and the shuffle is safe.
  static_assert(scale_pitch(1) * kSlicesPerGroup % 32 == 0);
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= slice_count(problem)) return;

  Slice slice(problem, index);
  int32_t amax = slice.load();
  for (int distance = 1; distance < kSlicesPerGroup; distance *= 2) {
    amax = max(amax, __shfl_xor_sync(0xffffffff, amax, distance));
  }
  slice.store(amax);
}

}  // namespace

void launch_quantize(const QuantizeProblem& problem, cudaStream_t stream) {
  if (slice_count(problem) == 0) return;
  cudaLaunchAttribute start_early{};
  start_early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  start_early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(ceil_div(slice_count(problem), kThreads)), dim3(kThreads), 0, stream, &start_early, 1};
  const cudaError_t error = cudaLaunchKernelEx(&config, quantize_kernel, problem);
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("the quantizer did not launch: ") +
                             cudaGetErrorString(error));
  }
}

}  // namespace blockfp8::cuda
