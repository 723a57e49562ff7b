// What the CPU and CUDA bindings share of the op that runs a whole layer of experts: its checks.
#pragma once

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
                                   const Tensor& x, int64_t feature_multiple,
                                   ScalarType scale_type = ScalarType::Float) {
  check_tensor(name, weight, 3, ScalarType::Byte, x);
  check_tensor(name, scales, 3, scale_type, x);
  const int64_t features = weight.size(1), depth = weight.size(2);
  STD_TORCH_CHECK(weight.numel() > 0 && depth % kGroup == 0 && features % feature_multiple == 0 &&
                      scales.size(0) == weight.size(0),
                  name, " is not packed for this backend");
  return {weight.const_data_ptr<uint8_t>(),
          static_cast<const float*>(scales.const_data_ptr()),
          features,
          depth / kGroup,
          scales.size(1),
          scales.size(2)};
}

struct ExpertsCall {
  Tensor x, ids, weights, gate_up, down;
  std::string activation;
  bool pow2;
  Tensor out;

  // `first` and `second` are gate_up and down, already checked.
  template <class Weight>
  ExpertsProblemOf<Weight> check(const Weight& first, const Weight& second) const {
    STD_TORCH_CHECK(x.dim() == 2, "x must be a matrix");
    check_tensor("ids", ids, 2, ScalarType::Int, x);
    check_tensor("weights", weights, 2, ScalarType::Float, x);
    check_tensor("out", out, 2, x.scalar_type(), x);
    const int64_t tokens = x.size(0), top_k = ids.size(1);
    STD_TORCH_CHECK(ids.size(0) == tokens && weights.size(0) == tokens && weights.size(1) == top_k,
                    "ids and weights must have one shape, with a row for each token");
    STD_TORCH_CHECK(0 < ids.numel() && ids.numel() <= std::numeric_limits<int32_t>::max(),
                    "a call must have at least one route and fewer than 2^31");
    STD_TORCH_CHECK(first.depth() == round_up(x.size(1), kGroup) &&
                        first.features == 2 * second.depth() && down.size(0) == gate_up.size(0) &&
                        out.size(0) == tokens && out.size(1) == second.features,
                    "x, gate_up, down and out do not fit each other");
    return {x.const_data_ptr(),
            tokens,
            x.size(1),
            x.stride(0),
            x.stride(1),
            ids.const_data_ptr<int32_t>(),
            weights.const_data_ptr<float>(),
            top_k,
            down.size(0),
            first,
            second,
            activation_named(activation),
            pow2,
            out.mutable_data_ptr()};
  }
};

}  // namespace blockfp8
