// The cutlass backend's torch ops.
#include <torch/csrc/stable/accelerator.h>

#include <array>
#include <limits>
#include <utility>
#include <vector>

#include "cuda/gemm_table.h"
#include "cuda/launch.h"
#include "cuda/quantize_rows.h"
#include "experts_op.h"
#include "rows_op.h"

namespace blockfp8::cuda {
namespace {

using torch::stable::accelerator::DeviceGuard;

constexpr int kFeatureMultiple = 8;  // TMA writes output rows that are multiples of 16 bytes
constexpr int kMaxExperts = 12288;   // whose counts fit the routing kernel's shared memory

template <int... kIndex>
constexpr auto launchers(std::integer_sequence<int, kIndex...>) {
  return std::pair{std::array{&launch_gemm<kIndex>...}, std::array{&launch_experts<kIndex>...}};
}
constexpr auto kLaunchers = launchers(std::make_integer_sequence<int, kGemmCount>{});

Device device_of(const Tensor& tensor) {
  const int index = tensor.get_device_index();
  int sm_count = 0;
  const cudaError_t error =
      cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, index);
  STD_TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &stream));
  return {index, sm_count, static_cast<cudaStream_t>(stream)};
}

void check_input(const Tensor& x) {
  STD_TORCH_CHECK(x.is_cuda(), "x must be on a GPU");
  STD_TORCH_CHECK(x.scalar_type() == ScalarType::BFloat16, "cutlass takes bfloat16, not ",
                  x.scalar_type());
}

void check_aligned(const void* operand) {
  STD_TORCH_CHECK(reinterpret_cast<uintptr_t>(operand) % 16 == 0,
                  "operands must be aligned to 16 bytes for TMA");
}

void check_operand(const Projection& weight, int64_t tokens) {
  const int64_t scale_rows = ceil_div(weight.features, kGroup);
  STD_TORCH_CHECK(weight.scale_rows == scale_rows && weight.scale_columns == weight.groups,
                  "a weight's scales must be ", scale_rows, " x ", weight.groups);
  constexpr int64_t kLimit = std::numeric_limits<int>::max();
  STD_TORCH_CHECK(scale_pitch(tokens) * weight.groups < kLimit && weight.features < kLimit &&
                      weight.depth() < kLimit,
                  "the problem exceeds CUTLASS's 32-bit extents");
  check_aligned(weight.weight);
}

int gemm_named(const std::string& name) {
  int index = 0;
  while (index < kGemmCount && name != kGemms[index].name) ++index;
  STD_TORCH_CHECK(index < kGemmCount, "cutlass has no variant named ", name);
  return index;
}

Activations run_quantizer(const Tensor& x, int64_t lead, bool pow2) {
  check_input(x);
  const DeviceGuard guard(x.get_device_index());
  QuantizeProblem problem = check_quantize(x, lead, pow2);
  Activations result = allocate_result(problem, x);
  launch_quantize(problem, device_of(x).stream);
  return result;
}

Tensor run_gemm(const Activations& input, const Tensor& weight, const Tensor& weight_scales,
                const std::string& variant, bool follows_quantizer) {
  const Projection projection =
      check_weight(weight, weight_scales, input.codes, check_activations(input), kFeatureMultiple);
  const int64_t tokens = input.codes.size(0), features = projection.features;
  check_operand(projection, tokens);
  check_aligned(input.codes.const_data_ptr());
  check_aligned(input.scales.const_data_ptr());

  const DeviceGuard guard(weight.get_device_index());
  Tensor out = empty_beside(weight, {tokens, features}, ScalarType::BFloat16);
  if (out.numel() == 0) return out;

  const GemmProblem problem{input.codes.const_data_ptr<uint8_t>(),
                            input.scales.const_data_ptr<float>(),
                            projection.weight,
                            projection.scales,
                            out.mutable_data_ptr(),
                            static_cast<int>(tokens),
                            static_cast<int>(features),
                            static_cast<int>(projection.depth())};
  const Device device = device_of(weight);
  const int index =
      variant.empty() ? choose_gemm(tokens, features, device.sm_count) : gemm_named(variant);
  kLaunchers.first[index](problem, device, follows_quantizer);
  return out;
}

std::tuple<Tensor, Tensor> quantize(Tensor x, int64_t lead, bool pow2, std::string /*variant*/) {
  auto [codes, scales] = run_quantizer(x, lead, pow2);
  return {codes, scales};
}

std::tuple<Tensor, Tensor> quantize_rows(Tensor x, bool pow2, std::string /*variant*/) {
  check_input(x);
  const DeviceGuard guard(x.get_device_index());
  auto [codes, scales] = allocate_rows(x);
  const Device device = device_of(x);
  const int64_t rows = x.size(0), columns = x.size(1);
  STD_TORCH_CHECK(rows <= std::numeric_limits<int>::max(), "x has too many rows for one launch");
  const int64_t shares = shares_of_a_row(rows, columns, device.sm_count);
  const Tensor maxima = empty_beside(x, {rows, shares}, ScalarType::Int);
  launch_quantize_rows({static_cast<const uint16_t*>(x.const_data_ptr()), rows, columns, shares,
                        pow2, maxima.mutable_data_ptr<int32_t>(), codes.mutable_data_ptr<uint8_t>(),
                        scales.mutable_data_ptr<float>()},
                       device.stream);
  return {codes, scales};
}

Tensor gemm(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, ScalarType dtype,
            std::string variant) {
  STD_TORCH_CHECK(dtype == ScalarType::BFloat16, "cutlass gives bfloat16, not ", dtype);
  return run_gemm({codes, scales}, weight, weight_scales, variant, /*follows_quantizer=*/false);
}

Tensor linear(Tensor x, Tensor weight, Tensor weight_scales, int64_t lead, bool pow2,
              std::string variant) {
  return run_gemm(run_quantizer(x, lead, pow2), weight, weight_scales, variant,
                  /*follows_quantizer=*/true);
}

Tensor experts(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor gate_up_scales,
               Tensor down, Tensor down_scales, std::string activation, bool pow2,
               int64_t chunk_tokens, std::string variant) {
  check_input(x);
  const DeviceGuard guard(x.get_device_index());
  const ExpertsCall call{x,    ids,         weights,    gate_up, gate_up_scales,
                         down, down_scales, activation, pow2,    chunk_tokens};
  return call.in_chunks(kFeatureMultiple, [&](const ExpertsProblem& problem) {
    STD_TORCH_CHECK(problem.experts <= kMaxExperts, "cutlass takes up to ", kMaxExperts,
                    " experts");
    check_operand(problem.gate_up, problem.routes());
    check_operand(problem.down, problem.routes());
    const int index = variant.empty() ? choose_grouped_gemm(problem.routes(), problem.experts)
                                      : gemm_named(variant);
    Tensor scratch;
    kLaunchers.second[index](problem, device_of(x), [&](int64_t bytes) {
      scratch = empty_beside(x, {bytes}, ScalarType::Byte);
      return scratch.mutable_data_ptr();
    });
  });
}

std::vector<std::string> variants() {
  std::vector<std::string> names;
  for (const GemmConfig& config : kGemms) names.emplace_back(config.name);
  return names;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockfp8, library) { library.def("cutlass_variants() -> str[]"); }

STABLE_TORCH_LIBRARY_IMPL(blockfp8, CompositeExplicitAutograd, library) {
  library.impl("cutlass_variants", TORCH_BOX(&variants));
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8, CUDA, library) {
  library.impl("cutlass_quantize", TORCH_BOX(&quantize));
  library.impl("cutlass_quantize_rows", TORCH_BOX(&quantize_rows));
  library.impl("cutlass_gemm", TORCH_BOX(&gemm));
  library.impl("cutlass_experts", TORCH_BOX(&experts));
  library.impl("cutlass_linear", TORCH_BOX(&linear));
}

}  // namespace blockfp8::cuda
