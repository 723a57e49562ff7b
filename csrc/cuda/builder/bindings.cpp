// The torch ops of the builder kernels. Their caller names a row of the table.
#include <array>
#include <utility>
#include <vector>

#include "cuda/builder/table.h"
#include "cuda/tensors.h"
#include "experts_op.h"

namespace blockfp8::cuda::builder {
namespace {

constexpr int kMaxExperts = 12288;  // whose counts fit the routing kernel's shared memory

constexpr bool is_built(int major) {
  for (const int sm : {BLOCKFP8_BUILT_SMS}) {
    if (sm == 10 * major) return true;
  }
  return false;
}

// A row has one of these, or neither if the library was built without its architecture.
struct Launcher {
  void (*dense)(const DenseProblem&, const Device&, const Allocate&);
  void (*grouped)(const ExpertsProblem&, const Routes&, const Device&, const Allocate&);
};

template <int kIndex>
constexpr Launcher launcher() {
  if constexpr (!is_built(kGemms[kIndex].arch)) {
    return {};
  } else if constexpr (kGemms[kIndex].work == kDense) {
    return {&launch_dense<kIndex>, nullptr};
  } else {
    return {nullptr, &launch_experts<kIndex>};
  }
}

template <int... kIndex>
constexpr auto launchers(std::integer_sequence<int, kIndex...>) {
  return std::array{launcher<kIndex>()...};
}
constexpr auto kLaunchers = launchers(std::make_integer_sequence<int, kGemmCount>{});

// No kernel is launched on a GPU that it was not compiled for. Returns the row's feature_multiple.
int check_row(int64_t row, Work work, const Device& device) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device.index);
  STD_TORCH_CHECK(0 <= row && row < kGemmCount && kGemms[row].arch == major && is_built(major) &&
                      kGemms[row].work == work,
                  "row ", row, " of the table is not for this GPU and this work");
  return feature_multiple(kGemms[row].arch);
}

// The memory is held by `owner`. Once that is gone, torch reuses it only in the stream's order.
Allocate allocator(const Tensor& beside, std::optional<Tensor>& owner) {
  return [&](int64_t bytes) {
    return owner.emplace(empty_beside(beside, {bytes}, ScalarType::Byte)).mutable_data_ptr();
  };
}

void check_operand(const Projection& weight, int64_t tokens) {
  const int64_t scale_rows = ceil_div(weight.features, kGroup);
  STD_TORCH_CHECK(weight.scale_rows == scale_rows && weight.scale_columns == weight.groups,
                  "a weight's scales must be ", scale_rows, " x ", weight.groups);
  STD_TORCH_CHECK(scale_pitch(tokens) * weight.groups < kLargestExtent &&
                      weight.features < kLargestExtent && weight.depth() < kLargestExtent,
                  "the problem exceeds CUTLASS's 32-bit extents");
  check_aligned(weight.weight);
}

Tensor gemm(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, int64_t row,
            int64_t swizzle, bool follows_quantizer) {
  const Device device = device_of(codes);
  const DeviceGuard guard(device.index);
  const Projection projection =
      check_weight(weight, weight_scales, codes, check_activations({codes, scales}),
                   check_row(row, kDense, device));
  const int64_t tokens = codes.size(0), features = projection.features;
  check_operand(projection, tokens);
  check_aligned(codes.const_data_ptr());
  check_aligned(scales.const_data_ptr());

  Tensor out = empty_beside(weight, {tokens, features}, ScalarType::BFloat16);
  if (out.numel() == 0) return out;
  const DenseProblem problem{codes.const_data_ptr<uint8_t>(),
                             scales.const_data_ptr<float>(),
                             projection.weight,
                             projection.scales,
                             out.mutable_data_ptr(),
                             int(tokens),
                             int(features),
                             int(projection.depth()),
                             int(swizzle),
                             follows_quantizer};
  std::optional<Tensor> workspace;
  kLaunchers[row].dense(problem, device, allocator(weight, workspace));
  return out;
}

void experts(Tensor x, Tensor ids, std::optional<Tensor> expert_map, Tensor weights, Tensor gate_up,
             Tensor gate_up_scales, Tensor down, Tensor down_scales, std::string activation,
             bool pow2, Tensor out, int64_t row) {
  STD_TORCH_CHECK(x.scalar_type() == ScalarType::BFloat16, "x must be bfloat16, not ",
                  x.scalar_type());
  const Device device = device_of(x);
  const DeviceGuard guard(device.index);
  const int64_t multiple = check_row(row, kGrouped, device);
  const ExpertsCall call{x, ids, weights, gate_up, down, activation, pow2, out};
  const ExpertsProblem problem =
      call.check(check_projection("gate_up", gate_up, gate_up_scales, x, multiple),
                 check_projection("down", down, down_scales, x, multiple));
  STD_TORCH_CHECK(problem.experts <= kMaxExperts, "cutlass takes up to ", kMaxExperts, " experts");
  check_operand(problem.gate_up, problem.routes());
  check_operand(problem.down, problem.routes());
  check_aligned(problem.out);
  std::optional<Tensor> scratch;
  kLaunchers[row].grouped(problem, check_routes(ids, expert_map, problem.experts, x), device,
                          allocator(x, scratch));
}

// The rows that were built for one family of GPUs, one after another.
std::vector<int64_t> table(int64_t major) {
  std::vector<int64_t> fields;
  for (int row = 0; row < kGemmCount; ++row) {
    const GemmConfig& gemm = kGemms[row];
    if (gemm.arch != major || !is_built(gemm.arch)) continue;
    fields.insert(fields.end(), {row, gemm.work == kGrouped, gemm.tile_tokens, gemm.tile_features,
                                 gemm.cluster_tokens, gemm.cluster_features});
  }
  return fields;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockfp8, library) {
  library.def("builder_table(int major) -> int[]");
  library.def(
      "builder_gemm(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, int row, "
      "int swizzle, bool follows_quantizer) -> Tensor");
  library.def(
      "builder_experts(Tensor x, Tensor ids, Tensor? expert_map, Tensor weights, Tensor gate_up, "
      "Tensor gate_up_scales, Tensor down, Tensor down_scales, str activation, bool pow2, "
      "Tensor(a!) out, int row) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8, CompositeExplicitAutograd, library) {
  library.impl("builder_table", TORCH_BOX(&table));
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8, CUDA, library) {
  library.impl("builder_gemm", TORCH_BOX(&gemm));
  library.impl("builder_experts", TORCH_BOX(&experts));
}

}  // namespace blockfp8::cuda::builder
