// The cpu backend's torch ops, and the choice of an instruction set.
#include <algorithm>
#include <bitset>
#include <vector>

#include "cpu/blocks.h"
#include "cpu/layers.h"
#include "cpu_tensor.h"
#include "experts_op.h"
#include "instruction_sets.h"
#include "rows_op.h"

namespace blockfp8::cpu {
namespace {

struct Variant {
  std::string name;
  const Kernels* kernels;
};

// Those that this CPU can run, best first.
const std::vector<Variant>& supported_variants() {
  static const auto variants = [] {
    std::vector<Variant> found;
#ifdef __aarch64__
    if (uses_neon_dot_products()) found.push_back({"neon", &kNeon});
#endif
#ifdef BLOCKFP8_AMX
    if (uses_avx512_bf16() && request_amx()) found.push_back({"amx", &kAmx});
#endif
#ifdef __x86_64__
    if (uses_avx512_bf16()) found.push_back({"avx512", &kAvx512Bf16});
    if (uses_avx512_vnni()) found.push_back({"avx512-fp32", &kAvx512Fp32});
    if (uses_avx2()) found.push_back({"avx2", &kAvx2});
#endif
    found.push_back({"portable", &kPortable});
    return found;
  }();
  return variants;
}

const Kernels& kernels_named(const std::string& name) {
  const auto& variants = supported_variants();
  const auto found = std::find_if(variants.begin(), variants.end(), [&](const Variant& variant) {
    return name.empty() || variant.name == name;
  });
  STD_TORCH_CHECK(found != variants.end(), "this CPU has no variant named ", name);
  return *found->kernels;
}

Dtype dtype_of(ScalarType type) {
  if (type == ScalarType::BFloat16) return Dtype::kBFloat16;
  if (type == ScalarType::Half) return Dtype::kFloat16;
  STD_TORCH_CHECK(type == ScalarType::Float, "expected bfloat16, float16 or float32, not ", type);
  return Dtype::kFloat32;
}

void check_scales(const Projection& weight) {
  const auto [rows, columns] = std::pair{weight.scale_rows, weight.scale_columns};
  STD_TORCH_CHECK((rows == weight.features || rows == ceil_div(weight.features, kGroup)) &&
                      (columns == weight.groups || columns == 1),
                  "scales of ", rows, " x ", columns, " do not fit the weight");
}

// A weight's format and its activations', by the names that plugin/blockfp8/formats gives them.
struct Formats {
  bool is_q3k, is_mx, is_weight_only, pow2;

  Formats(std::string_view weight, std::string_view activations)
      : is_q3k(weight == "Q3_K"),
        is_mx(weight == "MXFP8"),
        is_weight_only(activations == "unquantized"),
        pow2(activations == "e4m3-pow2") {
    const bool fits_fp8 = weight == "FP8" && (activations == "e4m3" || pow2 || is_weight_only);
    const bool fits_mx = is_mx && (activations == "mxfp8" || is_weight_only);
    STD_TORCH_CHECK(is_q3k ? activations == "int8" : fits_fp8 || fits_mx, "no kernel multiplies ",
                    weight, " by ", activations, " activations");
  }

  ScalarType scale_type() const { return is_mx ? ScalarType::Int : ScalarType::Float; }

  Weight of_e4m3(const Projection& weight) const {
    is_mx ? check_exponents(weight) : check_scales(weight);
    return E4m3Weight{weight, is_mx, is_weight_only};
  }

  // Unquantized activations need kernels whose operands hold every value of x's dtype.
  const Kernels& kernels(const std::string& variant, const Tensor& x) const {
    const Kernels& named = kernels_named(variant);
    const bool fits = named.operand_bytes == 4 || x.scalar_type() == ScalarType::BFloat16;
    return fits || !is_weight_only ? named : kernels_named("avx512-fp32");
  }
};

q3k::Projection check_q3k(const Tensor& codes, const Tensor& scales, int axes, const Tensor& x) {
  check_tensor("weight", codes, axes, ScalarType::Byte, x);
  check_tensor("weight_scales", scales, axes, ScalarType::Half, x);
  const int64_t features = scales.size(axes - 2), blocks = scales.size(axes - 1);
  STD_TORCH_CHECK(blocks > 0 && features % kPanel == 0 && codes.size(0) == scales.size(0) &&
                      codes.size(axes - 2) == features &&
                      codes.size(axes - 1) == blocks * q3k::kCodeBytes,
                  "this Q3_K weight is not packed for this backend");
  return {codes.const_data_ptr<uint8_t>(), static_cast<const uint16_t*>(scales.const_data_ptr()),
          features, blocks};
}

Weight check_matrix(const Tensor& codes, const Tensor& scales, Formats formats, const Tensor& x,
                    int64_t lead) {
  if (!formats.is_q3k) {
    const int64_t groups = check_quantize(x, lead, false).groups;
    return formats.of_e4m3(check_weight(codes, scales, x, groups, kPanel, formats.scale_type()));
  }
  const q3k::Projection weight = check_q3k(codes, scales, 2, x);
  STD_TORCH_CHECK(
      x.dim() == 2 && 0 <= lead && lead < q3k::kBlock &&
          ceil_div(lead + x.size(1), q3k::kBlock) == weight.blocks,
      "x must be a matrix that begins in the weight's first block and ends in its last");
  return weight;
}

Weight check_stack(const char* name, const Tensor& codes, const Tensor& scales, Formats formats,
                   const Tensor& x) {
  if (formats.is_q3k) return check_q3k(codes, scales, 3, x);
  return formats.of_e4m3(check_projection(name, codes, scales, x, kPanel, formats.scale_type()));
}

std::tuple<Tensor, Tensor> quantize(Tensor x, std::string format, int64_t lead,
                                    std::string variant) {
  STD_TORCH_CHECK(format == "e4m3" || format == "e4m3-pow2", format,
                  " has no quantizer of its own");
  QuantizeProblem problem = check_quantize(x, lead, /*pow2=*/format != "e4m3");
  auto [codes, scales] = allocate_result(problem, x);
  run_quantize(kernels_named(variant), problem, dtype_of(x.scalar_type()));
  return {codes, scales};
}

BlockedMatrix check_blocks(const Tensor& reals, const Tensor& codes, const Tensor& scales,
                           int64_t height, int64_t width) {
  check_tensor("reals", reals, 2, reals.scalar_type(), reals);
  check_tensor("codes", codes, 2, ScalarType::Byte, reals);
  check_tensor("scales", scales, 2, ScalarType::Float, reals);
  const int64_t rows = reals.size(0), columns = reals.size(1);
  STD_TORCH_CHECK(0 < height && height <= rows && 0 < width && width <= columns,
                  "a block must lie within the matrix");
  STD_TORCH_CHECK(codes.size(0) == rows && codes.size(1) == columns &&
                      scales.size(0) == ceil_div(rows, height) &&
                      scales.size(1) == ceil_div(columns, width),
                  "reals, codes and scales do not fit each other");
  return {reals.data_ptr(),
          dtype_of(reals.scalar_type()),
          static_cast<uint8_t*>(codes.data_ptr()),
          static_cast<float*>(scales.data_ptr()),
          rows,
          columns,
          height,
          width};
}

std::tuple<Tensor, Tensor> quantize_rows(Tensor x, bool pow2, std::string variant) {
  auto [codes, scales] = allocate_rows(x);
  quantize_blocks(kernels_named(variant).tiles, check_blocks(x, codes, scales, 1, x.size(1)), pow2);
  return {codes, scales};
}

void encode_blocks(Tensor reals, Tensor codes, Tensor scales, int64_t height, int64_t width,
                   bool pow2) {
  quantize_blocks(kernels_named("").tiles, check_blocks(reals, codes, scales, height, width), pow2);
}

void decode_blocks(Tensor reals, Tensor codes, Tensor scales, int64_t height, int64_t width) {
  dequantize_blocks(kernels_named("").tiles, check_blocks(reals, codes, scales, height, width));
}

double blocks_error(Tensor reals, Tensor codes, Tensor scales, int64_t height, int64_t width) {
  return rounding_error(kernels_named("").tiles, check_blocks(reals, codes, scales, height, width));
}

// Also returns the norm of what rounding changed, over that of `reals`.
std::tuple<Tensor, double> encode_q3k(Tensor reals, std::string variant) {
  check_tensor("reals", reals, 2, reals.scalar_type(), reals);
  STD_TORCH_CHECK(reals.size(1) == q3k::kBlock, "each row of reals must be one block");
  Tensor blocks = empty_beside(reals, {reals.size(0), q3k::kBlockBytes}, ScalarType::Byte);
  const Rows rows{reals.const_data_ptr(),
                  dtype_of(reals.scalar_type()),
                  reals.size(0),
                  q3k::kBlock,
                  q3k::kBlock,
                  1,
                  /*lead=*/0,
                  /*pow2=*/false};
  return {blocks,
          quantize_q3k(kernels_named(variant).q3k, rows, blocks.mutable_data_ptr<uint8_t>())};
}

// The error is NaN if the format cannot hold a value.
std::tuple<Tensor, double> encode_q3k_with_feedback(Tensor reals, Tensor columns, Tensor factor,
                                                    std::string variant) {
  check_tensor("reals", reals, 2, ScalarType::Float, reals);
  check_tensor("columns", columns, 1, ScalarType::Long, reals);
  check_tensor("factor", factor, 2, ScalarType::Float, reals);
  for (const int64_t size : {reals.size(1), columns.size(0), factor.size(0), factor.size(1)})
    STD_TORCH_CHECK(size == q3k::kBlock, "reals, columns and factor must be one block wide");
  const q3k::Feedback feedback{columns.const_data_ptr<int64_t>(), factor.const_data_ptr<float>()};
  std::bitset<q3k::kBlock> seen;
  for (int step = 0; step < q3k::kBlock; ++step)
    if (uint64_t(feedback.columns[step]) < q3k::kBlock) seen.set(feedback.columns[step]);
  STD_TORCH_CHECK(seen.all(), "columns must name each column of a block once");
  Tensor blocks = empty_beside(reals, {reals.size(0), q3k::kBlockBytes}, ScalarType::Byte);
  return {blocks,
          quantize_q3k_with_feedback(kernels_named(variant).q3k, reals.mutable_data_ptr<float>(),
                                     reals.size(0), feedback, blocks.mutable_data_ptr<uint8_t>())};
}

Tensor gemm(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, ScalarType dtype,
            std::string variant) {
  const Projection projection =
      check_weight(weight, weight_scales, codes, check_activations({codes, scales}), kPanel);
  check_scales(projection);
  const Quantized input{codes.const_data_ptr<uint8_t>(), scales.const_data_ptr<float>(),
                        codes.size(0)};
  Tensor out = empty_beside(codes, {input.tokens, projection.features}, dtype);
  run_gemm(kernels_named(variant), input, projection, out.mutable_data_ptr(), dtype_of(dtype));
  return out;
}

// The codes get no tensor here: with caches cold, allocating one costs a few percent at one token.
Tensor linear(Tensor x, Tensor codes, Tensor scales, std::string format, std::string activations,
              int64_t lead, std::string variant) {
  const Formats formats(format, activations);
  const Weight weight = check_matrix(codes, scales, formats, x, lead);
  const ScalarType dtype = x.scalar_type();
  const Rows input{x.const_data_ptr(), dtype_of(dtype), x.size(0), x.size(1),
                   x.stride(0),        x.stride(1),     lead,      formats.pow2};
  Tensor out = empty_on_cpu(x, {input.tokens, weight.features});
  run_linear(formats.kernels(variant, x), input, weight, out.mutable_data_ptr());
  return out;
}

void experts(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor gate_up_scales,
             std::string gate_up_format, std::string gate_up_activations, Tensor down,
             Tensor down_scales, std::string down_format, std::string down_activations,
             std::string activation, Tensor out, std::string variant) {
  const Formats first(gate_up_format, gate_up_activations), second(down_format, down_activations);
  const ExpertsCall call{x,  ids, weights, gate_up, down, activation, first.pow2 || second.pow2,
                         out};
  run_experts(first.kernels(variant, x),
              call.check(check_stack("gate_up", gate_up, gate_up_scales, first, x),
                         check_stack("down", down, down_scales, second, x)),
              dtype_of(x.scalar_type()));
}

std::vector<std::string> variants() {
  std::vector<std::string> names;
  for (const Variant& variant : supported_variants()) names.push_back(variant.name);
  return names;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockfp8, library) {
  library.def("cpu_variants() -> str[]");
  library.def("cpu_quantize(Tensor x, str format, int lead, str variant) -> (Tensor, Tensor)");
  library.def("cpu_quantize_rows(Tensor x, bool pow2, str variant) -> (Tensor, Tensor)");
  library.def(
      "cpu_gemm(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, ScalarType "
      "dtype, "
      "str variant) -> Tensor");
  library.def(
      "cpu_linear(Tensor x, Tensor weight, Tensor weight_scales, str format, str activations, "
      "int lead, str variant) -> Tensor");
  library.def(
      "cpu_experts(Tensor x, Tensor ids, Tensor weights, "
      "Tensor gate_up, Tensor gate_up_scales, str gate_up_format, str gate_up_activations, "
      "Tensor down, Tensor down_scales, str down_format, str down_activations, "
      "str activation, Tensor(a!) out, str variant) -> ()");
  library.def("cpu_encode_q3k(Tensor reals, str variant=\"\") -> (Tensor, float)");
  library.def(
      "cpu_encode_q3k_with_feedback(Tensor(a!) reals, Tensor columns, Tensor factor, "
      "str variant=\"\") -> (Tensor, float)");
  library.def(
      "cpu_encode_blocks(Tensor reals, Tensor(a!) codes, Tensor(b!) scales, int height, int width, "
      "bool pow2) -> ()");
  library.def(
      "cpu_decode_blocks(Tensor(a!) reals, Tensor codes, Tensor scales, int height, int width) -> "
      "()");
  library.def(
      "cpu_blocks_error(Tensor reals, Tensor codes, Tensor scales, int height, int width) -> "
      "float");
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8, CompositeExplicitAutograd, library) {
  library.impl("cpu_variants", TORCH_BOX(&variants));
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8, CPU, library) {
  library.impl("cpu_quantize", TORCH_BOX(&quantize));
  library.impl("cpu_quantize_rows", TORCH_BOX(&quantize_rows));
  library.impl("cpu_encode_blocks", TORCH_BOX(&encode_blocks));
  library.impl("cpu_decode_blocks", TORCH_BOX(&decode_blocks));
  library.impl("cpu_blocks_error", TORCH_BOX(&blocks_error));
  library.impl("cpu_encode_q3k", TORCH_BOX(&encode_q3k));
  library.impl("cpu_encode_q3k_with_feedback", TORCH_BOX(&encode_q3k_with_feedback));
  library.impl("cpu_gemm", TORCH_BOX(&gemm));
  library.impl("cpu_experts", TORCH_BOX(&experts));
  library.impl("cpu_linear", TORCH_BOX(&linear));
}

}  // namespace blockfp8::cpu
