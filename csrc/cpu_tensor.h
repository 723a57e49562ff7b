// Allocates a CPU op's result without the dispatcher, whose cost shows in an op on one token.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <vector>

namespace blockfp8 {

// It is contiguous, and has the dtype of `other`.
inline torch::stable::Tensor empty_on_cpu(const torch::stable::Tensor& other,
                                          torch::headeronly::IntHeaderOnlyArrayRef shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<int64_t>(shape[axis - 1], 1);
  }
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(other.get(), &dtype));
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype,
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  return torch::stable::Tensor(handle);
}

}  // namespace blockfp8
