// What the CPU and CUDA bindings share: checking arguments and allocating results. Kernels
// trust whatever passes these checks.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <string>
#include <tuple>

#include "projection.h"

namespace blockfp8 {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

inline Tensor empty_beside(const Tensor& other, std::initializer_list<int64_t> shape,
                           ScalarType dtype) {
  return torch::stable::new_empty(other, shape, dtype);
}

inline void check_tensor(const char* name, const Tensor& tensor, int axes, ScalarType dtype,
                         const Tensor& input) {
  STD_TORCH_CHECK(tensor.dim() == axes && tensor.is_contiguous(), name,
                  " must be contiguous, with ", axes, " axes");
  STD_TORCH_CHECK(tensor.scalar_type() == dtype, name, " must be ", dtype, ", not ",
                  tensor.scalar_type());
  STD_TORCH_CHECK(tensor.device() == input.device(), name, " must be on the input's device");
}

struct Activations {
  Tensor codes, scales;
};

// All but where the result goes.
inline QuantizeProblem check_quantize(const Tensor& x, int64_t lead, bool pow2) {
  STD_TORCH_CHECK(x.dim() == 2, "x must be a matrix");
  STD_TORCH_CHECK(0 <= lead && lead < kGroup, "lead must lie within one group, not at ", lead);
  const int64_t groups = ceil_div(lead + x.size(1), kGroup);
  return {x.const_data_ptr(),
          x.size(0),
          x.size(1),
          x.stride(0),
          x.stride(1),
          lead,
          groups,
          pow2,
          nullptr,
          nullptr};
}

inline Activations allocate_result(QuantizeProblem& problem, const Tensor& x,
                                   ScalarType scale_type = ScalarType::Float) {
  Activations result{empty_beside(x, {problem.tokens, problem.groups * kGroup}, ScalarType::Byte),
                     empty_beside(x, {problem.groups, scale_pitch(problem.tokens)}, scale_type)};
  problem.codes = result.codes.mutable_data_ptr<uint8_t>();
  problem.scales = static_cast<float*>(result.scales.mutable_data_ptr());
  return result;
}

// Returns the number of groups.
inline int64_t check_activations(const Activations& input) {
  check_tensor("codes", input.codes, 2, ScalarType::Byte, input.codes);
  check_tensor("scales", input.scales, 2, ScalarType::Float, input.codes);
  const int64_t groups = input.scales.size(0);
  STD_TORCH_CHECK(input.codes.size(1) == groups * kGroup &&
                      input.scales.size(1) == scale_pitch(input.codes.size(0)),
                  "codes and scales do not fit each other");
  return groups;
}

// A weight for an `input` of so many groups. The backend pads its rows to `feature_multiple`.
inline Projection check_weight(const Tensor& weight, const Tensor& scales, const Tensor& input,
                               int64_t groups, int64_t feature_multiple,
                               ScalarType scale_type = ScalarType::Float) {
  check_tensor("weight", weight, 2, ScalarType::Byte, input);
  check_tensor("weight_scales", scales, 2, scale_type, input);
  const int64_t features = weight.size(0), depth = weight.size(1);
  STD_TORCH_CHECK(depth > 0 && features % feature_multiple == 0, "a weight of ", features, " x ",
                  depth, " is not packed for this backend");
  STD_TORCH_CHECK(depth == groups * kGroup, "the input is padded to ", groups * kGroup,
                  " columns, the weight to ", depth);
  return {weight.const_data_ptr<uint8_t>(),
          static_cast<const float*>(scales.const_data_ptr()),
          features,
          groups,
          scales.size(0),
          scales.size(1)};
}

inline void check_exponents(const Projection& weight) {
  STD_TORCH_CHECK(weight.scale_rows == weight.groups && weight.scale_columns == weight.features,
                  "an MXFP8 weight's scales must be ", weight.groups, " x ", weight.features,
                  " words");
}

}  // namespace blockfp8
