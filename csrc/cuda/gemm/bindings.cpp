// The torch ops of our own GEMM kernels. Their caller names a tiling.
#include <string>

#include "cuda/gemm/problem.h"
#include "cuda/tensors.h"
#include "experts_op.h"

namespace blockfp8::cuda::gemm {
namespace {

using Optional = std::optional<Tensor>;

Scaling scaling_numbered(int64_t number) {
  STD_TORCH_CHECK(0 <= number && number <= int(Scaling::kMx), "there is no scaling ", number);
  return Scaling(number);
}

ScalarType scale_type(Scaling scaling) {
  return scaling == Scaling::kMx ? ScalarType::Int : ScalarType::Float;
}

// With `scales` [groups, rows or more], `x` holds codes.
Tokens check_tokens(const Tensor& x, const Optional& scales, int64_t lead, ScalarType dtype,
                    Scaling scaling) {
  check_quantize(x, lead, /*pow2=*/false);
  STD_TORCH_CHECK(x.size(0) < kLargestExtent / 2 && x.size(1) < kLargestExtent / 16,
                  "x exceeds the kernels' 32-bit extents");
  Tokens tokens{x.const_data_ptr(), nullptr,        0,        0, x.stride(0), x.stride(1),
                int(x.size(0)),     int(x.size(1)), int(lead)};
  if (!scales) {
    STD_TORCH_CHECK(x.scalar_type() == dtype, "x must be ", dtype, ", not ", x.scalar_type());
    return tokens;
  }
  check_tensor("codes", x, 2, ScalarType::Byte, x);
  check_aligned(tokens.x);
  STD_TORCH_CHECK(scales->dim() == 2 && scales->scalar_type() == scale_type(scaling) &&
                      scales->device() == x.device() && lead == 0 &&
                      scales->size(0) * kGroup == x.size(1) && scales->size(1) >= x.size(0),
                  "codes and scales do not fit each other");
  tokens.scales = scales->const_data_ptr();
  tokens.group_stride = scales->stride(0), tokens.scale_row_stride = scales->stride(1);
  return tokens;
}

Weights check_weights(const Projection& weight, int64_t experts, Scaling scaling) {
  const bool is_mx = scaling == Scaling::kMx;
  const bool is_per_channel = weight.scale_rows == weight.features && weight.scale_columns == 1;
  const int64_t blocks = ceil_div(weight.features, kGroup);
  if (is_mx) check_exponents(weight);
  STD_TORCH_CHECK(is_mx || is_per_channel ||
                      (weight.scale_rows == blocks && weight.scale_columns == weight.groups),
                  "a weight's scales must be ", blocks, " x ", weight.groups,
                  ", or one for each row");
  STD_TORCH_CHECK(weight.features < kLargestExtent / 2 && experts <= kMostExperts,
                  "the weight has too many rows, or over ", kMostExperts, " experts");
  check_aligned(weight.weight);
  if (is_mx || is_per_channel) check_aligned(weight.scales);
  return {weight.weight,        weight.scales,      int(experts),
          int(weight.features), int(weight.groups), is_per_channel};
}

int64_t groups_of(const Tokens& tokens) { return ceil_div(tokens.lead + tokens.columns, kGroup); }

template <int... kSm>
void multiply_on(const Problem& problem, const Tiling& tiling, const Device& device) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device.index);
  const auto run = [&](auto narrow, auto wide) {
    (tiling.tokens <= 64 ? narrow : wide)(problem, tiling, device);
    return true;
  };
  const bool ran = ((kSm == 10 * major && run(launch_narrow<kSm>, launch_wide<kSm>)) || ...);
  STD_TORCH_CHECK(ran, "this library has no kernels for compute capability ", major);
}

void multiply(const Problem& problem, int64_t tokens, int64_t features, int64_t cluster,
              Scaling scaling, const Device& device) {
  const Tiling tiling{int(tokens), int(features), int(cluster), scaling};
  multiply_on<BLOCKFP8_BUILT_SMS>(problem, tiling, device);
}

Tensor linear(Tensor x, Optional x_scales, int64_t lead, bool pow2, Tensor weight,
              Tensor weight_scales, ScalarType dtype, int64_t tile_tokens, int64_t tile_features,
              int64_t cluster, int64_t scaling_number) {
  const Scaling scaling = scaling_numbered(scaling_number);
  const Device device = device_of(x);
  const DeviceGuard guard(device.index);
  const Real real = real_of(dtype);
  const Tokens tokens = check_tokens(x, x_scales, lead, dtype, scaling);
  const Weights weights = check_weights(
      check_weight(weight, weight_scales, x, groups_of(tokens), 8, scale_type(scaling)), 1,
      scaling);
  Tensor out = empty_beside(x, {tokens.rows, weights.features}, dtype);
  if (out.numel() == 0) return out;
  Routing routing{};
  routing.routes_per_row = 1;
  const Output output{out.mutable_data_ptr(), nullptr, {}, tokens.rows};
  multiply({tokens, weights, routing, output, real, pow2}, tile_tokens, tile_features, cluster,
           scaling, device);
  return out;
}

// With `ids` alone the kernel sorts them. With `counts` alone the rows are masked.
Routing check_routing(const Optional& ids, const Optional& expert_map, const Optional& sorted,
                      const Optional& counts, int64_t experts, int64_t routes, const Tensor& x) {
  Routing routing{};
  routing.kind = !counts ? Routing::kUnsorted : sorted ? Routing::kSorted : Routing::kMasked;
  routing.sorted = check_list("sorted_routes", sorted, x);
  routing.counts = check_list("counts", counts, x);
  STD_TORCH_CHECK(0 < x.size(0) && routes % x.size(0) == 0 && 0 < routes &&
                      routes < kLargestExtent / 2 && (!counts || counts->numel() == experts) &&
                      (!sorted || sorted->numel() == routes),
                  "x, the routes and out do not fit each other");
  routing.routes_per_row = routes / x.size(0);
  routing.capacity = routes;
  if (routing.kind == Routing::kMasked) {
    STD_TORCH_CHECK(routes % experts == 0, "each expert must have as many rows");
    routing.capacity = routes / experts;
  } else if (routing.kind == Routing::kUnsorted) {
    STD_TORCH_CHECK(ids && ids->numel() == routes && routes <= kMostUnsortedRoutes,
                    "there must be an id for each row of out, and over ", kMostUnsortedRoutes,
                    " must come sorted");
    routing.routes = check_routes(*ids, expert_map, experts, x);
  }
  return routing;
}

// With `out_scales`, the weights are gated and `out` gets codes.
void grouped(Tensor x, Optional x_scales, bool pow2, Tensor weights, Tensor weight_scales,
             Optional ids, Optional expert_map, Optional sorted_routes, Optional counts,
             bool is_settled, Tensor out, Optional out_scales, std::string activation,
             ScalarType dtype, int64_t tile_tokens, int64_t tile_features, int64_t cluster,
             int64_t scaling_number) {
  const Scaling scaling = scaling_numbered(scaling_number);
  const Device device = device_of(x);
  const DeviceGuard guard(device.index);
  Problem p{};
  p.real = real_of(dtype), p.pow2 = pow2;
  p.tokens = check_tokens(x, x_scales, /*lead=*/0, dtype, scaling);
  p.weights =
      check_weights(check_projection("weights", weights, weight_scales, x, 8, scale_type(scaling)),
                    weights.size(0), scaling);
  check_tensor("out", out, 2, out_scales ? ScalarType::Byte : dtype, x);
  p.routing =
      check_routing(ids, expert_map, sorted_routes, counts, p.weights.experts, out.size(0), x);
  p.routing.is_settled = is_settled;
  p.out = {out.mutable_data_ptr(), nullptr, {}, int(out.size(0))};
  check_aligned(p.out.rows);
  if (out_scales) {
    check_tensor("out_scales", *out_scales, 2, scale_type(scaling), x);
    STD_TORCH_CHECK(out_scales->size(0) == out.size(0) &&
                        2 * out_scales->size(1) * kGroup == p.weights.features,
                    "out_scales must have one for each group of out");
    p.out.gated_scales = static_cast<float*>(out_scales->mutable_data_ptr());
    p.out.activation = activation_named(activation);
  }
  STD_TORCH_CHECK(groups_of(p.tokens) == p.weights.groups && out.size(1) == p.out_columns(),
                  "x, the weights and out do not fit each other");
  multiply(p, tile_tokens, tile_features, cluster, scaling, device);
}

// The routes by expert, and how many each expert has.
std::tuple<Tensor, Tensor> sort(Tensor ids, Optional expert_map, int64_t experts) {
  const Device device = device_of(ids);
  const DeviceGuard guard(device.index);
  STD_TORCH_CHECK(0 < experts && experts <= kMostExperts, "there may be up to ", kMostExperts,
                  " experts");
  const Routes routes = check_routes(ids, expert_map, experts, ids);
  Tensor sorted = empty_beside(ids, {routes.count}, ScalarType::Int);
  Tensor counts = empty_beside(ids, {experts}, ScalarType::Int);
  launch_sort(routes, sorted.mutable_data_ptr<int32_t>(), counts.mutable_data_ptr<int32_t>(),
              device.stream);
  return {sorted, counts};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockfp8, library) {
  library.def(
      "cuda_linear(Tensor x, Tensor? x_scales, int lead, bool pow2, Tensor weight, "
      "Tensor weight_scales, ScalarType dtype, int tile_tokens, int tile_features, int cluster, "
      "int scaling) -> Tensor");
  library.def(
      "cuda_grouped(Tensor x, Tensor? x_scales, bool pow2, Tensor weights, Tensor weight_scales, "
      "Tensor? ids, Tensor? expert_map, Tensor? sorted_routes, Tensor? counts, bool is_settled, "
      "Tensor(a!) out, Tensor(b!)? out_scales, str activation, ScalarType dtype, int tile_tokens, "
      "int tile_features, int cluster, int scaling) -> ()");
  library.def("cuda_sort(Tensor ids, Tensor? expert_map, int experts) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8, CUDA, library) {
  library.impl("cuda_linear", TORCH_BOX(&linear));
  library.impl("cuda_grouped", TORCH_BOX(&grouped));
  library.impl("cuda_sort", TORCH_BOX(&sort));
}

}  // namespace blockfp8::cuda::gemm
