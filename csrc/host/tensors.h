// Checked access to the tensors that the ops are given.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <initializer_list>

#include "cpu_tensor.h"
#include "host/element.h"
#include "instruction_sets.h"

namespace blockfp8::host {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

constexpr int64_t kAnySize = -1;

// Elements that are worth a thread of their own, in ops that do little with each.
constexpr int64_t kElementsPerThread = 16384;

template <typename T>
constexpr Element kElement = std::is_same_v<T, c10::BFloat16> ? Element::kBFloat16
                             : std::is_same_v<T, c10::Half>   ? Element::kFloat16
                                                              : Element::kFloat32;

// Raises unless `tensor` is on the CPU with this dtype and shape, and is dense in its last axis.
inline void check_tensor(const char* name, const Tensor& tensor, ScalarType dtype,
                         std::initializer_list<int64_t> shape) {
  STD_TORCH_CHECK(tensor.is_cpu(), name, " must be on the CPU");
  STD_TORCH_CHECK(tensor.scalar_type() == dtype, name, " must be ", dtype, ", not ",
                  tensor.scalar_type());
  const auto sizes = tensor.sizes();
  STD_TORCH_CHECK(sizes.size() == shape.size(), name, " must have ", shape.size(), " axes, not ",
                  sizes.size());
  size_t axis = 0;
  for (const int64_t size : shape) {
    STD_TORCH_CHECK(size == kAnySize || size == sizes[axis], "axis ", axis, " of ", name,
                    " must have size ", size, ", not ", sizes[axis]);
    ++axis;
  }
  STD_TORCH_CHECK(sizes.back() <= 1 || tensor.strides().back() == 1, "the last axis of ", name,
                  " must be contiguous");
}

// Calls `body` with a value of the C++ type that `tensor` holds.
template <typename Body>
void dispatch_float(const char* name, const Tensor& tensor, Body body) {
  switch (tensor.scalar_type()) {
    case ScalarType::BFloat16:
      return body(c10::BFloat16{});
    case ScalarType::Half:
      return body(c10::Half{});
    case ScalarType::Float:
      return body(float{});
    default:
      STD_TORCH_CHECK(false, name, " must be bfloat16, float16 or float32, not ",
                      tensor.scalar_type());
  }
}

// The vectors of a tensor with two or three axes. A Tensor's own accessors are calls into torch.
template <typename T>
class Vectors {
 public:
  explicit Vectors(const Tensor& tensor)
      : data_(static_cast<T*>(tensor.data_ptr())), strides_{tensor.stride(0), tensor.stride(1)} {}

  T* operator()(int64_t i, int64_t j = 0) const {
    return data_ + i * strides_[0] + j * strides_[1];
  }

 private:
  T* data_;
  int64_t strides_[2];
};

// Calls body(i) for each i below `count`, on several threads if there is work enough.
template <typename Body>
void parallel_for_each(int64_t count, int64_t elements_each, Body body) {
  const int64_t grain = kElementsPerThread / std::max<int64_t>(elements_each, 1) + 1;
  torch::stable::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

}  // namespace blockfp8::host
