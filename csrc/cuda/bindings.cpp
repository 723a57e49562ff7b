// The cutlass backend's torch ops.
#include <torch/csrc/stable/accelerator.h>

#include <array>
#include <limits>
#include <utility>
#include <vector>

#include "cuda/gemm_table.h"
#include "cuda/launch.h"
#include "linear_ops.h"

namespace blockfp8::cuda {
namespace {

using torch::stable::accelerator::DeviceGuard;

constexpr int kFeatureMultiple = 8;  // TMA writes output rows that are multiples of 16 bytes

template <int... kIndex>
constexpr auto launchers(std::integer_sequence<int, kIndex...>) {
  return std::array{&launch_gemm<kIndex>...};
}
constexpr auto kLaunchers = launchers(std::make_integer_sequence<int, kGemmCount>{});

int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  const cudaError_t error = cudaDeviceGetAttribute(&value, attribute, device);
  STD_TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
  return value;
}

cudaStream_t current_stream(int device) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return static_cast<cudaStream_t>(stream);
}

int gemm_named(const std::string& name) {
  int index = 0;
  while (index < kGemmCount && name != kGemms[index].name) ++index;
  STD_TORCH_CHECK(index < kGemmCount, "cutlass has no variant named ", name);
  return index;
}

Activations run_quantizer(const Tensor& x, int64_t lead, bool pow2) {
  STD_TORCH_CHECK(x.is_cuda(), "x must be on a GPU");
  STD_TORCH_CHECK(x.scalar_type() == ScalarType::BFloat16, "cutlass takes bfloat16, not ",
                  x.scalar_type());
  const DeviceGuard guard(x.get_device_index());
  Activations result;
  launch_quantize(prepare_quantize(x, lead, pow2, result), current_stream(x.get_device_index()));
  return result;
}

Tensor run_gemm(const Activations& input, const Tensor& weight, const Tensor& weight_scales,
                const std::string& variant, bool follows_quantizer) {
  const auto [tokens, features, groups] =
      check_gemm(input, weight, weight_scales, kFeatureMultiple);
  STD_TORCH_CHECK(
      weight_scales.size(0) == ceil_div(features, kGroup) && weight_scales.size(1) == groups,
      "weight_scales must be ", ceil_div(features, kGroup), " x ", groups);
  constexpr int64_t kLimit = std::numeric_limits<int>::max();
  STD_TORCH_CHECK(
      scale_pitch(tokens) * groups < kLimit && features < kLimit && groups * kGroup < kLimit,
      "the problem exceeds CUTLASS's 32-bit extents");
  for (const Tensor* operand : {&input.codes, &input.scales, &weight}) {
    STD_TORCH_CHECK(reinterpret_cast<uintptr_t>(operand->const_data_ptr()) % 16 == 0,
                    "TMA needs operands that are aligned to 16 bytes");
  }

  const int device = weight.get_device_index();
  const DeviceGuard guard(device);
  Tensor out = empty_beside(weight, {tokens, features}, ScalarType::BFloat16);
  if (out.numel() == 0) return out;

  const GemmProblem problem{input.codes.const_data_ptr<uint8_t>(),
                            input.scales.const_data_ptr<float>(),
                            weight.const_data_ptr<uint8_t>(),
                            weight_scales.const_data_ptr<float>(),
                            out.mutable_data_ptr(),
                            static_cast<int>(tokens),
                            static_cast<int>(features),
                            static_cast<int>(groups * kGroup)};
  const int sm_count = device_attribute(cudaDevAttrMultiProcessorCount, device);
  const int index = variant.empty() ? choose_gemm(tokens, features, sm_count) : gemm_named(variant);
  kLaunchers[index](problem, {device, sm_count, current_stream(device), follows_quantizer});
  return out;
}

std::tuple<Tensor, Tensor> quantize(Tensor x, int64_t lead, bool pow2, std::string /*variant*/) {
  auto [codes, scales] = run_quantizer(x, lead, pow2);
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
  library.impl("cutlass_gemm", TORCH_BOX(&gemm));
  library.impl("cutlass_linear", TORCH_BOX(&linear));
}

}  // namespace blockfp8::cuda
