// The boundary between the bindings, which know torch, and the kernels, which know CUDA.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <stdexcept>
#include <string>

#include "experts.h"

namespace blockfp8::cuda {

// out = activations @ weight^T. CUTLASS's extents are 32-bit and its offsets 64-bit.
struct GemmProblem {
  const uint8_t* codes;        // [tokens, depth]
  const float* scales;         // [depth / kGroup, scale_pitch(tokens)]
  const uint8_t* weight;       // [features, depth]
  const float* weight_scales;  // [ceil(features / kGroup), depth / kGroup]
  void* out;                   // [tokens, features], bfloat16
  int tokens, features, depth;
};

struct Device {
  int index, sm_count;
  cudaStream_t stream;
};

// Gives scratch memory that lasts until the launched kernels have run.
using Allocate = std::function<void*(int64_t bytes)>;

inline void check_launch(const char* kernel, cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("the ") + kernel +
                           " kernel did not launch: " + cudaGetErrorString(error));
}

// These throw if a launch fails. `kIndex` is a row of the table in gemm_table.h.
void launch_quantize(const QuantizeProblem& problem, cudaStream_t stream);
// If our quantizer is the kernel before it on the stream, the GEMM may start while that runs.
template <int kIndex>
void launch_gemm(const GemmProblem& problem, const Device& device, const Allocate& allocate,
                 bool follows_quantizer);
template <int kIndex>
void launch_experts(const ExpertsProblem& problem, const Device& device, const Allocate& allocate);

}  // namespace blockfp8::cuda
