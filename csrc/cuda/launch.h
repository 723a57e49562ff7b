// The boundary between the bindings, which know torch, and the kernels, which know CUDA.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

#include "experts.h"

namespace blockfp8::cuda {

// The dtype of activations that are not quantized, and of results.
enum class Real { kBFloat16, kFloat16 };

struct Device {
  int index, sm_count;
  cudaStream_t stream;
};

// A route is one of a token's choices of expert.
struct Routes {
  const int32_t* ids;         // [count]
  const int32_t* expert_map;  // [global_experts]: this rank's expert for each id, or -1. Or null.
  int count, top_k, experts, global_experts;

  // This rank's expert, kSkipped, or some other number for an id that is no expert's.
  BLOCKFP8_HOST_DEVICE int expert_of(int64_t route) const {
    const int id = ids[route];
    if (!expert_map || id < 0) return id;
    return id < global_experts ? expert_map[id] : experts;
  }
  BLOCKFP8_HOST_DEVICE bool is_here(int expert) const { return 0 <= expert && expert < experts; }
};

// out[token] = the sum over its routes, in their order, of weight * products[row].
struct CombineProblem {
  const uint16_t* products;  // [routes, features]
  const int32_t* rows;       // of each route; null if that is the route's own number
  Routes routes;
  const float* weights;  // [routes]
  int64_t features;
  Real real;
  uint16_t* out;
};

// Whether a kernel may start while the one before it on the stream still runs.
inline bool uses_dependent_launch() {
  static const char* setting = std::getenv("BLOCKFP8_DEPENDENT_LAUNCH");
  static const bool uses = !setting || std::string_view(setting) != "0";
  return uses;
}

inline void check_launch(const char* kernel, cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("the ") + kernel +
                           " kernel did not launch: " + cudaGetErrorString(error));
}

// These throw if a launch fails.
void launch_quantize(const QuantizeProblem& problem, Real real, cudaStream_t stream);
void launch_quantize_mxfp8(const QuantizeProblem& problem, Real real, cudaStream_t stream);
void launch_combine(const CombineProblem& problem, cudaStream_t stream);

}  // namespace blockfp8::cuda
