// The boundary between the bindings, which know torch, and the kernels, which know CUDA.
#pragma once

#include <cuda_runtime_api.h>

#include "format.h"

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

struct GemmLaunch {
  int device, sm_count;
  cudaStream_t stream;
  // The kernel before this one on the stream is our quantizer, so the GEMM may start beside it.
  bool follows_quantizer;
};

// Both throw std::runtime_error if the launch fails.
void launch_quantize(const QuantizeProblem& problem, cudaStream_t stream);
template <int kIndex>
void launch_gemm(const GemmProblem& problem, const GemmLaunch& launch);

}  // namespace blockfp8::cuda
