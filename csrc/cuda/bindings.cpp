// The cutlass backend's torch ops.
#include <torch/csrc/stable/accelerator.h>

#include <array>
#include <limits>
#include <optional>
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

constexpr int kMaxExperts = 12288;  // whose counts fit the routing kernel's shared memory

constexpr bool is_built(int major) {
  for (const int sm : {BLOCKFP8_BUILT_SMS}) {
    if (sm == 10 * major) return true;
  }
  return false;
}

// A row has one of these, or neither if the library was built without its architecture.
struct Launcher {
  void (*dense)(const GemmProblem&, const Device&, const Allocate&, bool);
  void (*grouped)(const ExpertsProblem&, const Device&, const Allocate&);
};

template <int kIndex>
constexpr Launcher launcher() {
  if constexpr (!is_built(kGemms[kIndex].arch)) {
    return {};
  } else if constexpr (kGemms[kIndex].work == kDense) {
    return {&launch_gemm<kIndex>, nullptr};
  } else {
    return {nullptr, &launch_experts<kIndex>};
  }
}

template <int... kIndex>
constexpr auto launchers(std::integer_sequence<int, kIndex...>) {
  return std::array{launcher<kIndex>()...};
}
constexpr auto kLaunchers = launchers(std::make_integer_sequence<int, kGemmCount>{});

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  const cudaError_t error = cudaDeviceGetAttribute(&value, which, device);
  STD_TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
  return value;
}

Device device_of(const Tensor& tensor) {
  const int index = tensor.get_device_index();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &stream));
  return {index, attribute(cudaDevAttrMultiProcessorCount, index),
          static_cast<cudaStream_t>(stream)};
}

// Every GEMM is found through this, so none is launched on a GPU that it was not compiled for.
Arch arch_of(const Device& device) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device.index);
  STD_TORCH_CHECK(is_built(major), "this library has no kernels for compute capability ", major);
  return static_cast<Arch>(major);
}

// The memory is held by `owner`. Once that is gone, torch reuses it only in the stream's order.
Allocate allocator(const Tensor& beside, std::optional<Tensor>& owner) {
  return [&](int64_t bytes) {
    return owner.emplace(empty_beside(beside, {bytes}, ScalarType::Byte)).mutable_data_ptr();
  };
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

const Launcher& launcher_of(int64_t row, Arch arch, Work work) {
  STD_TORCH_CHECK(
      0 <= row && row < kGemmCount && kGemms[row].arch == arch && kGemms[row].work == work, "row ",
      row, " of the table is not for this GPU and this work");
  return kLaunchers[row];
}

std::tuple<Tensor, Tensor> quantize(Tensor x, int64_t lead, bool pow2) {
  check_input(x);
  const DeviceGuard guard(x.get_device_index());
  QuantizeProblem problem = check_quantize(x, lead, pow2);
  Activations result = allocate_result(problem, x);
  launch_quantize(problem, device_of(x).stream);
  return {result.codes, result.scales};
}

Tensor gemm(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, int64_t row,
            bool follows_quantizer) {
  const Activations input{codes, scales};
  STD_TORCH_CHECK(input.codes.is_cuda(), "the codes must be on a GPU");
  const DeviceGuard guard(input.codes.get_device_index());
  const Device device = device_of(input.codes);
  const Arch arch = arch_of(device);
  const Projection projection = check_weight(weight, weight_scales, input.codes,
                                             check_activations(input), feature_multiple(arch));
  const int64_t tokens = input.codes.size(0), features = projection.features;
  check_operand(projection, tokens);
  check_aligned(input.codes.const_data_ptr());
  check_aligned(input.scales.const_data_ptr());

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
  std::optional<Tensor> workspace;
  launcher_of(row, arch, kDense)
      .dense(problem, device, allocator(weight, workspace), follows_quantizer);
  return out;
}

std::tuple<Tensor, Tensor> quantize_rows(Tensor x, bool pow2) {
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

void experts(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor gate_up_scales,
             Tensor down, Tensor down_scales, std::string activation, bool pow2, Tensor out,
             int64_t row) {
  check_input(x);
  const DeviceGuard guard(x.get_device_index());
  const Device device = device_of(x);
  const Arch arch = arch_of(device);
  const int64_t multiple = feature_multiple(arch);
  const ExpertsProblem problem =
      ExpertsCall{x, ids, weights, gate_up, down, activation, pow2, out}.check(
          check_projection("gate_up", gate_up, gate_up_scales, x, multiple),
          check_projection("down", down, down_scales, x, multiple));
  STD_TORCH_CHECK(problem.experts <= kMaxExperts, "cutlass takes up to ", kMaxExperts, " experts");
  check_operand(problem.gate_up, problem.routes());
  check_operand(problem.down, problem.routes());
  check_aligned(problem.out);
  std::optional<Tensor> scratch;
  launcher_of(row, arch, kGrouped).grouped(problem, device, allocator(x, scratch));
}

// The rows for one family of GPUs, one after another.
std::vector<int64_t> table(int64_t major) {
  std::vector<int64_t> fields;
  for (int row = 0; row < kGemmCount; ++row) {
    const GemmConfig& gemm = kGemms[row];
    if (gemm.arch != major || !is_built(gemm.arch)) continue;
    fields.insert(fields.end(), {row, gemm.work == kGrouped, gemm.role == kStreamK,
                                 gemm.tile_tokens, gemm.tile_features});
  }
  return fields;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockfp8, library) {
  library.def("cutlass_table(int major) -> int[]");
  library.def("cutlass_quantize(Tensor x, int lead, bool pow2) -> (Tensor, Tensor)");
  library.def("cutlass_quantize_rows(Tensor x, bool pow2) -> (Tensor, Tensor)");
  library.def(
      "cutlass_gemm(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, int row, "
      "bool follows_quantizer) -> Tensor");
  library.def(
      "cutlass_experts(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor "
      "gate_up_scales, "
      "Tensor down, Tensor down_scales, str activation, bool pow2, Tensor(a!) out, int row) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8, CompositeExplicitAutograd, library) {
  library.impl("cutlass_table", TORCH_BOX(&table));
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8, CUDA, library) {
  library.impl("cutlass_quantize", TORCH_BOX(&quantize));
  library.impl("cutlass_quantize_rows", TORCH_BOX(&quantize_rows));
  library.impl("cutlass_gemm", TORCH_BOX(&gemm));
  library.impl("cutlass_experts", TORCH_BOX(&experts));
}

}  // namespace blockfp8::cuda
