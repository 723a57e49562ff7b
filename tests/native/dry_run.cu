// The CUDA backend on host memory: its own argument builders and per-thread code, with loops in
// place of launches, the evaluator in place of CUTLASS, and a maximum in place of the shuffle.
#include <array>
#include <cstdlib>
#include <memory>
#include <utility>
#include <vector>

#include "cuda/experts_sm90.cuh"
#include "cuda/gemm_sm90.cuh"
#include "cuda/quantize.cuh"
#include "evaluate.cuh"

namespace blockfp8::cuda {
namespace {

using cute::make_shape, cute::make_tensor;

template <class Job>
void run_slices(const Job& job) {
  for (int64_t first = 0; first < job.count(); first += kSlicesPerGroup) {
    Slice slices[kSlicesPerGroup];
    int32_t amax = 0;
    int loaded = 0;
    for (int lane = 0; lane < kSlicesPerGroup; ++lane) {
      if (!job.load(first + lane, slices[lane])) continue;
      amax = std::max(amax, slices[lane].amax_bits());
      ++loaded;
    }
    if (loaded % kSlicesPerGroup != 0) std::abort();  // the shuffle would hang
    const float scale = scale_for(amax, job.problem.pow2);
    for (int lane = 0; lane < loaded; ++lane) {
      job.store(first + lane, slices[lane].encode(scale), scale);
    }
  }
}

template <int kIndex>
const char* run_dense(const GemmProblem& problem, int64_t scale_count) {
  using Kernel = typename GemmSm90<kIndex>::Kernel;
  using Mainloop = typename Kernel::CollectiveMainloop;
  const auto args = GemmSm90<kIndex>::arguments(problem);
  if (!Kernel::can_implement(args)) return "CUTLASS cannot implement the problem";
  if (Kernel::get_workspace_size(args) != 0) return "the launcher passes no workspace";

  const auto& in = args.mainloop;
  const auto misaligned = [](const float* scales, auto layout) {
    return !aligned_for_tma(scales, sizeof(float) * cute::stride<1, 1>(layout));
  };
  if ((Mainloop::IsTmaLoadSFA && misaligned(in.ptr_SFA, in.layout_SFA)) ||
      (Mainloop::IsTmaLoadSFB && misaligned(in.ptr_SFB, in.layout_SFB))) {
    return "scales are misaligned";
  }
  // The kernel may read any scale within these layouts, whatever the problem's shape.
  if (cosize(in.layout_SFA) + cosize(in.layout_SFB) != scale_count) {
    return "the scale layouts do not cover the scale tensors exactly";
  }

  const auto [m, n, k, l] = args.problem_shape;
  auto* d = const_cast<Output*>(args.epilogue.ptr_D);
  return evaluate(make_tensor(in.ptr_A, make_shape(m, k, l), in.dA),
                  make_tensor(in.ptr_B, make_shape(n, k, l), in.dB),
                  make_tensor(in.ptr_SFA, in.layout_SFA), make_tensor(in.ptr_SFB, in.layout_SFB),
                  make_tensor(d, make_shape(m, n, l), args.epilogue.dD),
                  args.epilogue.thread.alpha);
}

template <class Kernel>
const char* run_grouped(const typename Kernel::Arguments& args) {
  using ScaleConfig = typename Kernel::CollectiveMainloop::ScaleConfig;
  if (!Kernel::can_implement(args)) return "CUTLASS cannot implement the problem";
  const auto& in = args.mainloop;
  const auto& out = args.epilogue;
  for (int i = 0; i < args.problem_shape.groups(); ++i) {
    const auto shape = args.problem_shape.get_problem_shape(i);
    const auto [m, n, k] = shape;
    if (!(in.layout_SFA[i] == ScaleConfig::tile_atom_to_shape_SFA(shape) &&
          in.layout_SFB[i] == ScaleConfig::tile_atom_to_shape_SFB(shape))) {
      return "the scale layouts are not those that the kernel derives";
    }
    const char* complaint = evaluate(
        make_tensor(in.ptr_A[i], make_shape(m, k, 1), in.dA[i]),
        make_tensor(in.ptr_B[i], make_shape(n, k, 1), in.dB[i]),
        make_tensor(in.ptr_SFA[i], in.layout_SFA[i]), make_tensor(in.ptr_SFB[i], in.layout_SFB[i]),
        make_tensor(out.ptr_D[i], make_shape(m, n, 1), out.dD[i]), out.thread.alpha);
    if (complaint) return complaint;
  }
  return nullptr;
}

template <int kIndex>
const char* run_experts(const ExpertsProblem& problem, int threads) {
  using Kernel = typename GroupedSm90<kIndex>::Kernel;
  Arena counter(nullptr);
  ExpertsSm90<kIndex>(counter, problem);
  const std::unique_ptr<void, decltype(&free)> memory(
      aligned_alloc(Arena::kAlignment, counter.used()), free);
  memset(memory.get(), 0xff, counter.used());  // NaN, in each of its types
  Arena arena(memory.get());
  const ExpertsSm90<kIndex> layer(arena, problem);

  const Routing routing{problem, layer.scratch};
  std::vector<int32_t> counts(problem.experts, -1);
  const auto each_thread = [&](auto phase) {
    for (int thread = threads - 1; thread >= 0; --thread) phase(thread);
  };
  each_thread([&](int thread) { routing.clear(counts.data(), thread, threads); });
  each_thread([&](int thread) { routing.count(counts.data(), thread, threads); });
  each_thread([&](int thread) { routing.lay_out(counts.data(), thread, threads, layer); });
  each_thread([&](int thread) { routing.place(thread, threads); });

  run_slices(ScatterJob{problem, layer.scratch});
  if (const char* complaint = run_grouped<Kernel>(layer.gate_up.arguments())) return complaint;
  run_slices(ActivateJob{problem, layer.scratch});
  if (const char* complaint = run_grouped<Kernel>(layer.down.arguments())) return complaint;
  const Combine combine{problem, layer.scratch};
  for (int64_t index = 0; index < combine.count(); ++index) combine.run(index);
  return nullptr;
}

template <int... kIndex>
constexpr auto dry_runs(std::integer_sequence<int, kIndex...>) {
  return std::pair{std::array{&run_dense<kIndex>...}, std::array{&run_experts<kIndex>...}};
}
constexpr auto kDryRuns = dry_runs(std::make_integer_sequence<int, kGemmCount>{});

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* gemm_name(int index) { return kGemms[index].name; }

const char* chosen_gemm(int tokens, int features, int sm_count) {
  return kGemms[choose_gemm(tokens, features, sm_count)].name;
}

const char* chosen_grouped_gemm(int routes, int experts) {
  return kGemms[choose_grouped_gemm(routes, experts)].name;
}

void dry_run_quantize(const QuantizeProblem* problem) { run_slices(QuantizeJob{*problem}); }

const char* dry_run_gemm(int index, const GemmProblem* problem, int64_t scale_count) {
  return kDryRuns.first[index](*problem, scale_count);
}

const char* dry_run_experts(int index, const ExpertsProblem* problem, int routing_threads) {
  return kDryRuns.second[index](*problem, routing_threads);
}
}
#pragma GCC visibility pop

}  // namespace blockfp8::cuda
