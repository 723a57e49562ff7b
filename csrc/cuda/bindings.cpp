// The cutlass backend's torch ops that are the same on every GPU.
#include "cuda/quantize_rows.h"
#include "cuda/tensors.h"
#include "rows_op.h"

namespace blockfp8::cuda {
namespace {

std::tuple<Tensor, Tensor> quantize(Tensor x, int64_t lead, bool pow2) {
  const Device device = device_of(x);
  const DeviceGuard guard(device.index);
  QuantizeProblem problem = check_quantize(x, lead, pow2);
  auto [codes, scales] = allocate_result(problem, x);
  launch_quantize(problem, real_of(x.scalar_type()), device.stream);
  return {codes, scales};
}

// The scales are words, each with a group's four exponents.
std::tuple<Tensor, Tensor> quantize_mxfp8(Tensor x, int64_t lead) {
  const Device device = device_of(x);
  const DeviceGuard guard(device.index);
  QuantizeProblem problem = check_quantize(x, lead, /*pow2=*/true);
  auto [codes, scales] = allocate_result(problem, x, ScalarType::Int);
  launch_quantize_mxfp8(problem, real_of(x.scalar_type()), device.stream);
  return {codes, scales};
}

std::tuple<Tensor, Tensor> quantize_rows(Tensor x, bool pow2) {
  const Device device = device_of(x);
  const DeviceGuard guard(device.index);
  auto [codes, scales] = allocate_rows(x);
  const int64_t rows = x.size(0), columns = x.size(1);
  STD_TORCH_CHECK(rows <= kLargestExtent, "x has too many rows for one launch");
  const int64_t shares = shares_of_a_row(rows, columns, device.sm_count);
  const Tensor maxima = empty_beside(x, {rows, shares}, ScalarType::Int);
  launch_quantize_rows({static_cast<const uint16_t*>(x.const_data_ptr()), rows, columns, shares,
                        real_of(x.scalar_type()), pow2, maxima.mutable_data_ptr<int32_t>(),
                        codes.mutable_data_ptr<uint8_t>(), scales.mutable_data_ptr<float>()},
                       device.stream);
  return {codes, scales};
}

void combine(Tensor products, Tensor ids, std::optional<Tensor> expert_map, int64_t experts,
             Tensor weights, Tensor out) {
  const Device device = device_of(products);
  const DeviceGuard guard(device.index);
  const Routes routes = check_routes(ids, expert_map, experts, products);
  check_tensor("products", products, 2, out.scalar_type(), products);
  check_tensor("weights", weights, 2, ScalarType::Float, products);
  check_tensor("out", out, 2, out.scalar_type(), products);
  const int64_t features = products.size(1);
  STD_TORCH_CHECK(products.size(0) == routes.count && weights.numel() == routes.count &&
                      out.size(0) == ids.size(0) && out.size(1) == features && features % 8 == 0,
                  "products, ids, weights and out do not fit each other");
  check_aligned(products.const_data_ptr());
  check_aligned(out.const_data_ptr());
  launch_combine({static_cast<const uint16_t*>(products.const_data_ptr()), /*rows=*/nullptr, routes,
                  weights.const_data_ptr<float>(), features, real_of(out.scalar_type()),
                  static_cast<uint16_t*>(out.mutable_data_ptr())},
                 device.stream);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockfp8, library) {
  library.def("cuda_quantize(Tensor x, int lead, bool pow2) -> (Tensor, Tensor)");
  library.def("cuda_quantize_mxfp8(Tensor x, int lead) -> (Tensor, Tensor)");
  library.def("cuda_quantize_rows(Tensor x, bool pow2) -> (Tensor, Tensor)");
  library.def(
      "cuda_combine(Tensor products, Tensor ids, Tensor? expert_map, int experts, Tensor weights, "
      "Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8, CUDA, library) {
  library.impl("cuda_quantize", TORCH_BOX(&quantize));
  library.impl("cuda_quantize_mxfp8", TORCH_BOX(&quantize_mxfp8));
  library.impl("cuda_quantize_rows", TORCH_BOX(&quantize_rows));
  library.impl("cuda_combine", TORCH_BOX(&combine));
}

}  // namespace blockfp8::cuda
