// The cpu backend's torch ops: choosing an instruction set and dividing the work among threads.
#include <algorithm>
#include <atomic>
#include <vector>

#include "cpu/kernels.h"
#include "linear_ops.h"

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
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", &kAvx512});
    }
    // Every CPU with these two has F16C, which older compilers cannot ask for.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back({"avx2", &kAvx2});
    }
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

template <class Work>
void for_token_ranges(int64_t tokens, int64_t groups, const Work& work) {
  constexpr int64_t kGroupsWorthAThread = 256;
  const int64_t grain = ceil_div(kGroupsWorthAThread, std::max<int64_t>(groups, 1));
  torch::stable::parallel_for(0, tokens, grain,
                              [&](int64_t begin, int64_t end) { work(TokenRange{begin, end}); });
}

// Threads take runs of tasks as they come free, so a core that is slow or shared holds up no other.
// The runs start long, which keeps each thread's reading sequential, and end short.
template <class Work>
void for_each_task(int64_t tasks, const Work& work) {
  std::atomic<int64_t> next{0};
  const int64_t threads = std::min<int64_t>(tasks, torch::stable::get_num_threads());
  torch::stable::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    for (int64_t left; (left = tasks - next) > 0;) {
      const int64_t run = ceil_div(left, 2 * threads), first = next.fetch_add(run);
      for (int64_t task = first; task < std::min(first + run, tasks); ++task) work(task);
    }
  });
}

Activations run_quantizer(const Kernels& kernels, const Tensor& x, int64_t lead, bool pow2) {
  const Dtype dtype = dtype_of(x.scalar_type());
  Activations result;
  const QuantizeProblem problem = prepare_quantize(x, lead, pow2, result);
  for_token_ranges(scale_pitch(problem.tokens), problem.groups,
                   [&](TokenRange tokens) { kernels.quantize(problem, dtype, tokens); });
  return result;
}

Tensor run_gemm(const Kernels& kernels, const Activations& input, const Tensor& weight,
                const Tensor& weight_scales, ScalarType out_type) {
  const GemmShape shape = check_gemm(input, weight, weight_scales, kPanel);
  const int64_t scale_rows = weight_scales.size(0), scale_columns = weight_scales.size(1);
  const bool per_channel = scale_rows == shape.features;
  STD_TORCH_CHECK((per_channel || scale_rows == ceil_div(shape.features, kGroup)) &&
                      (scale_columns == shape.groups || scale_columns == 1),
                  "weight_scales of ", scale_rows, " x ", scale_columns, " do not fit the weight");
  const Dtype dtype = dtype_of(out_type);

  Tensor out = empty_beside(weight, {shape.tokens, shape.features}, out_type);
  if (out.numel() == 0) return out;
  Tensor operands =
      empty_beside(weight, {input.codes.numel() * kernels.operand_bytes}, ScalarType::Byte);
  const GemmProblem problem{shape.tokens,
                            shape.features,
                            shape.groups,
                            input.codes.const_data_ptr<uint8_t>(),
                            input.scales.const_data_ptr<float>(),
                            operands.mutable_data_ptr(),
                            weight.const_data_ptr<uint8_t>(),
                            weight_scales.const_data_ptr<float>(),
                            /*feature_shift=*/per_channel ? 0 : __builtin_ctz(kGroup),
                            /*feature_stride=*/scale_columns,
                            /*group_stride=*/scale_columns == 1 ? 0 : 1,
                            out.mutable_data_ptr(),
                            dtype};

  for_token_ranges(shape.tokens, shape.groups,
                   [&](TokenRange tokens) { kernels.decode_activations(problem, tokens); });
  const int64_t panels = shape.features / kPanel;
  const int64_t chunks = ceil_div(shape.tokens, kMaxTaskTokens);
  for_each_task(chunks * panels, [&](int64_t task) {
    const int64_t chunk = task / panels;
    const TokenRange tokens{shape.tokens * chunk / chunks, shape.tokens * (chunk + 1) / chunks};
    kernels.multiply(problem, tokens, task % panels);
  });
  return out;
}

std::tuple<Tensor, Tensor> quantize(Tensor x, int64_t lead, bool pow2, std::string variant) {
  auto [codes, scales] = run_quantizer(kernels_named(variant), x, lead, pow2);
  return {codes, scales};
}

Tensor gemm(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scales, ScalarType dtype,
            std::string variant) {
  return run_gemm(kernels_named(variant), {codes, scales}, weight, weight_scales, dtype);
}

Tensor linear(Tensor x, Tensor weight, Tensor weight_scales, int64_t lead, bool pow2,
              std::string variant) {
  const Kernels& kernels = kernels_named(variant);
  return run_gemm(kernels, run_quantizer(kernels, x, lead, pow2), weight, weight_scales,
                  x.scalar_type());
}

std::vector<std::string> variants() {
  std::vector<std::string> names;
  for (const Variant& variant : supported_variants()) names.push_back(variant.name);
  return names;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockfp8, library) { library.def("cpu_variants() -> str[]"); }

STABLE_TORCH_LIBRARY_IMPL(blockfp8, CompositeExplicitAutograd, library) {
  library.impl("cpu_variants", TORCH_BOX(&variants));
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8, CPU, library) {
  library.impl("cpu_quantize", TORCH_BOX(&quantize));
  library.impl("cpu_gemm", TORCH_BOX(&gemm));
  library.impl("cpu_linear", TORCH_BOX(&linear));
}

}  // namespace blockfp8::cpu
