// A layer of experts as the CPU and CUDA kernels see it:
// out = sum over a token's routes of weight * down(activation(gate(x)) * up(x)).
#pragma once

#include <cmath>

#include "projection.h"

namespace blockfp8 {

enum class Activation { kSilu, kGelu, kGeluTanh };

BLOCKFP8_HOST_DEVICE float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::kSilu:
#ifdef __CUDA_ARCH__
      return __fdividef(x, 1.0f + expf(-x));  // within two units of the last place
#else
      return x / (1.0f + expf(-x));
#endif
    case Activation::kGelu:
      return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    default:
      return 0.5f * x * (1.0f + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
  }
}

// A route is one of a token's choices of expert. Sorted by expert, each route has a slot.
constexpr int32_t kSkipped = -1;  // as an id, and as the slot of a route with no expert

template <class Weight>
struct ExpertsProblemOf {
  const void* x;  // [tokens, columns], strided
  int64_t tokens, columns, row_stride, column_stride;
  const int32_t* ids;    // [tokens, top_k]
  const float* weights;  // [tokens, top_k]
  int64_t top_k, experts;
  Weight gate_up;  // the gate's rows, then as many of up's: down.depth() each
  Weight down;
  Activation activation;
  bool pow2;
  void* out;  // [tokens, down.features]

  BLOCKFP8_HOST_DEVICE int64_t routes() const { return tokens * top_k; }
  BLOCKFP8_HOST_DEVICE bool is_expert(int32_t id) const { return 0 <= id && id < experts; }

  // What a route with no expert adds. A bad id spoils its token, as it must on a GPU.
  BLOCKFP8_HOST_DEVICE float without_expert(int64_t route) const {
    return ids[route] == kSkipped ? 0.0f : NAN;
  }
};

using ExpertsProblem = ExpertsProblemOf<Projection>;

}  // namespace blockfp8
