// What the CPU and CUDA bindings share: checking arguments and allocating results for the ops that
// plugin/blockfp8/backends/base.py defines. Kernels trust whatever passes these checks.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <string>
#include <tuple>

#include "experts.h"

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

// Allocates `result` and returns the problem that fills it.
inline QuantizeProblem prepare_quantize(const Tensor& x, int64_t lead, bool pow2,
                                        Activations& result) {
  STD_TORCH_CHECK(x.dim() == 2, "x must be a matrix");
  STD_TORCH_CHECK(0 <= lead && lead < kGroup, "lead must lie within one group, not at ", lead);
  const int64_t tokens = x.size(0), columns = x.size(1);
  const int64_t groups = ceil_div(lead + columns, kGroup);
  result = {empty_beside(x, {tokens, groups * kGroup}, ScalarType::Byte),
            empty_beside(x, {groups, scale_pitch(tokens)}, ScalarType::Float)};
  return {x.const_data_ptr(),
          tokens,
          columns,
          x.stride(0),
          x.stride(1),
          lead,
          groups,
          pow2,
          result.codes.mutable_data_ptr<uint8_t>(),
          result.scales.mutable_data_ptr<float>()};
}

// `feature_multiple` is what the backend's `pack` pads the weight's rows to.
inline Projection check_gemm(const Activations& input, const Tensor& weight,
                             const Tensor& weight_scales, int64_t feature_multiple) {
  check_tensor("codes", input.codes, 2, ScalarType::Byte, input.codes);
  check_tensor("scales", input.scales, 2, ScalarType::Float, input.codes);
  check_tensor("weight", weight, 2, ScalarType::Byte, input.codes);
  check_tensor("weight_scales", weight_scales, 2, ScalarType::Float, input.codes);
  const int64_t tokens = input.codes.size(0), features = weight.size(0), depth = weight.size(1);
  STD_TORCH_CHECK(depth > 0 && depth % kGroup == 0 && features % feature_multiple == 0,
                  "a weight of ", features, " x ", depth, " is not packed for this backend");
  STD_TORCH_CHECK(input.codes.size(1) == depth, "the input is padded to ", input.codes.size(1),
                  " columns, the weight to ", depth);
  const int64_t groups = depth / kGroup;
  STD_TORCH_CHECK(input.scales.size(0) == groups && input.scales.size(1) == scale_pitch(tokens),
                  "scales must be ", groups, " x ", scale_pitch(tokens));
  return {weight.const_data_ptr<uint8_t>(),
          weight_scales.const_data_ptr<float>(),
          features,
          groups,
          weight_scales.size(0),
          weight_scales.size(1)};
}

}  // namespace blockfp8
