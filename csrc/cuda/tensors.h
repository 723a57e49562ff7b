// What the cutlass backend's bindings share.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <limits>
#include <optional>

#include "cuda/launch.h"
#include "linear_ops.h"

namespace blockfp8::cuda {

using torch::stable::accelerator::DeviceGuard;

constexpr int64_t kLargestExtent = std::numeric_limits<int>::max();

inline int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  const cudaError_t error = cudaDeviceGetAttribute(&value, which, device);
  STD_TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
  return value;
}

inline Device device_of(const Tensor& tensor) {
  STD_TORCH_CHECK(tensor.is_cuda(), "the input must be on a GPU");
  const int index = tensor.get_device_index();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &stream));
  return {index, attribute(cudaDevAttrMultiProcessorCount, index),
          static_cast<cudaStream_t>(stream)};
}

inline Real real_of(ScalarType dtype) {
  STD_TORCH_CHECK(dtype == ScalarType::BFloat16 || dtype == ScalarType::Half,
                  "cutlass takes bfloat16 or float16, not ", dtype);
  return dtype == ScalarType::Half ? Real::kFloat16 : Real::kBFloat16;
}

inline void check_aligned(const void* operand) {
  STD_TORCH_CHECK(reinterpret_cast<uintptr_t>(operand) % 16 == 0,
                  "operands must be aligned to 16 bytes");
}

// An optional list of int32. Returns null without one.
inline const int32_t* check_list(const char* name, const std::optional<Tensor>& list,
                                 const Tensor& input) {
  if (!list) return nullptr;
  check_tensor(name, *list, 1, ScalarType::Int, input);
  return list->const_data_ptr<int32_t>();
}

inline Routes check_routes(const Tensor& ids, const std::optional<Tensor>& expert_map,
                           int64_t experts, const Tensor& input) {
  check_tensor("ids", ids, 2, ScalarType::Int, input);
  STD_TORCH_CHECK(0 < ids.numel() && ids.numel() <= kLargestExtent,
                  "a call must have at least one route and fewer than 2^31");
  return {ids.const_data_ptr<int32_t>(),
          check_list("expert_map", expert_map, input),
          int(ids.numel()),
          int(ids.size(1)),
          int(experts),
          expert_map ? int(expert_map->numel()) : 0};
}

}  // namespace blockfp8::cuda
