// What the CPU and CUDA bindings share of the experts op: its checks, and its division into chunks.
#pragma once

#include <algorithm>
#include <limits>

#include "experts.h"
#include "linear_ops.h"

namespace blockfp8 {

inline Activation activation_named(const std::string& name) {
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  STD_TORCH_CHECK(name == "gelu_tanh", "there is no activation named ", name);
  return Activation::kGeluTanh;
}

inline Projection check_projection(const char* name, const Tensor& weight, const Tensor& scales,
                                   const Tensor& x, int64_t feature_multiple) {
  check_tensor(name, weight, 3, ScalarType::Byte, x);
  check_tensor(name, scales, 3, ScalarType::Float, x);
  const int64_t features = weight.size(1), depth = weight.size(2);
  STD_TORCH_CHECK(weight.numel() > 0 && depth % kGroup == 0 && features % feature_multiple == 0 &&
                      scales.size(0) == weight.size(0),
                  name, " is not packed for this backend");
  return {weight.const_data_ptr<uint8_t>(),
          scales.const_data_ptr<float>(),
          features,
          depth / kGroup,
          scales.size(1),
          scales.size(2)};
}

struct ExpertsCall {
  Tensor x, ids, weights, gate_up, gate_up_scales, down, down_scales;
  std::string activation;
  bool pow2;
  int64_t chunk_tokens;

  // Calls `run` on each chunk of tokens, and returns the result that they fill. `first` and
  // `second` are gate_up and down, already checked.
  template <class Weight, class Run>
  Tensor in_chunks(const Weight& first, const Weight& second, Run run) const {
    STD_TORCH_CHECK(x.dim() == 2, "x must be a matrix");
    check_tensor("ids", ids, 2, ScalarType::Int, x);
    check_tensor("weights", weights, 2, ScalarType::Float, x);
    const int64_t tokens = x.size(0), top_k = ids.size(1);
    STD_TORCH_CHECK(ids.size(0) == tokens && weights.size(0) == tokens && weights.size(1) == top_k,
                    "ids and weights must have one shape, with a row for each token");
    STD_TORCH_CHECK(top_k > 0 && chunk_tokens > 0 &&
                        chunk_tokens <= std::numeric_limits<int32_t>::max() / top_k,
                    "a chunk must hold at least one route and fewer than 2^31");
    STD_TORCH_CHECK(first.depth() == round_up(x.size(1), kGroup) &&
                        first.features == 2 * second.depth() && down.size(0) == gate_up.size(0),
                    "x, gate_up and down do not fit each other");

    Tensor out = empty_beside(x, {tokens, second.features}, x.scalar_type());
    const int64_t element = x.element_size();
    for (int64_t token = 0; token < tokens; token += chunk_tokens) {
      run(ExpertsProblemOf<Weight>{
          static_cast<const char*>(x.const_data_ptr()) + token * x.stride(0) * element,
          std::min(chunk_tokens, tokens - token), x.size(1), x.stride(0), x.stride(1),
          ids.const_data_ptr<int32_t>() + token * top_k,
          weights.const_data_ptr<float>() + token * top_k, top_k, down.size(0), first, second,
          activation_named(activation), pow2,
          static_cast<char*>(out.mutable_data_ptr()) + token * second.features * element});
    }
    return out;
  }
};

}  // namespace blockfp8
