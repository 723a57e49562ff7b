// The CUDA backend on host memory: its own argument builders and per-thread code, with loops in
// place of launches, the evaluator in place of CUTLASS, and a maximum in place of the shuffle.
#include <array>
#include <cstdlib>
#include <memory>
#include <utility>
#include <vector>

#include "cuda/choice.h"
#include "cuda/dense.cuh"
#include "cuda/grouped.cuh"
#include "cuda/quantize.cuh"
#include "evaluate.cuh"

namespace blockfp8::cuda {
namespace {

using cute::make_shape, cute::make_tensor;

constexpr Device kDevice{0, 132, nullptr};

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
  using Kernel = typename DenseGemm<kIndex>::Kernel;
  using Mainloop = typename Kernel::CollectiveMainloop;
  const auto args = DenseGemm<kIndex>::arguments(problem, kDevice);
  if (!Kernel::can_implement(args)) return "CUTLASS cannot implement the problem";

  const auto& in = args.mainloop;
  [[maybe_unused]] const auto misaligned = [](const float* scales, auto layout) {
    return !aligned_for_tma(scales, sizeof(float) * cute::stride<1, 1>(layout));
  };
  if constexpr (kGemms[kIndex].arch == kSm90) {  // sm100 checks this itself, and sm120 needs none
    if ((Mainloop::IsTmaLoadSFA && misaligned(in.ptr_SFA, in.layout_SFA)) ||
        (Mainloop::IsTmaLoadSFB && misaligned(in.ptr_SFB, in.layout_SFB))) {
      return "scales are misaligned";
    }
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
  // CUTLASS checks the groups' shapes only if the host has them, and it takes no empty ones then.
  std::vector<cute::Shape<int, int, int>> shapes;
  for (int i = 0; i < args.problem_shape.groups(); ++i) {
    const auto shape = args.problem_shape.get_problem_shape(i);
    if (cute::size(shape) != 0) shapes.push_back(shape);
  }
  auto with_shapes = args;
  with_shapes.problem_shape = {int(shapes.size()), shapes.data(), shapes.data()};
  if (!Kernel::can_implement(args) || !Kernel::can_implement(with_shapes)) {
    return "CUTLASS cannot implement the problem";
  }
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
  using Kernel = typename GroupedGemm<kIndex>::Kernel;
  Arena counter(nullptr);
  GroupedLayer<kIndex>(counter, problem);
  const std::unique_ptr<void, decltype(&free)> memory(
      aligned_alloc(Arena::kAlignment, counter.used()), free);
  memset(memory.get(), 0xff, counter.used());  // NaN, in each of its types
  Arena arena(memory.get());
  const GroupedLayer<kIndex> layer(arena, problem);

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
  if (const char* complaint = run_grouped<Kernel>(layer.gate_up.arguments(kDevice)))
    return complaint;
  run_slices(ActivateJob{problem, layer.scratch});
  if (const char* complaint = run_grouped<Kernel>(layer.down.arguments(kDevice))) return complaint;
  const Combine combine{problem, layer.scratch};
  for (int64_t index = 0; index < combine.count(); ++index) combine.run(index);
  return nullptr;
}

template <int kIndex>
int64_t workspace_bytes(const GemmProblem& problem) {
  using Gemm = DenseGemm<kIndex>;
  return Gemm::Kernel::get_workspace_size(Gemm::arguments(problem, kDevice));
}

struct DryRun {
  const char* (*dense)(const GemmProblem&, int64_t);
  int64_t (*workspace_bytes)(const GemmProblem&);
  const char* (*experts)(const ExpertsProblem&, int);
};

template <int kIndex>
constexpr DryRun dry_run() {
  if constexpr (kGemms[kIndex].work == kDense) {
    return {&run_dense<kIndex>, &workspace_bytes<kIndex>, nullptr};
  } else {
    return {nullptr, nullptr, &run_experts<kIndex>};
  }
}

template <int... kIndex>
constexpr auto dry_runs(std::integer_sequence<int, kIndex...>) {
  return std::array{dry_run<kIndex>()...};
}
constexpr auto kDryRuns = dry_runs(std::make_integer_sequence<int, kGemmCount>{});

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int gemm_count() { return kGemmCount; }
int gemm_major(int index) { return kGemms[index].arch; }
int gemm_is_grouped(int index) { return kGemms[index].work == kGrouped; }
const char* gemm_name(int index) { return kGemms[index].name(); }

int chosen_dense(int major, int sms, int invariant, int tokens, int features, int depth) {
  return choose_dense({Arch(major), sms, bool(invariant)}, tokens, features, depth / kGroup);
}

int chosen_grouped(int major, int sms, int invariant, int routes, int experts) {
  return choose_grouped({Arch(major), sms, bool(invariant)}, routes, experts);
}

int dense_workspace_bytes(int index, const GemmProblem* problem) {
  return kDryRuns[index].workspace_bytes(*problem);
}

void dry_run_quantize(const QuantizeProblem* problem) { run_slices(QuantizeJob{*problem}); }

const char* dry_run_gemm(int index, const GemmProblem* problem, int64_t scale_count) {
  return kDryRuns[index].dense(*problem, scale_count);
}

const char* dry_run_experts(int index, const ExpertsProblem* problem, int routing_threads) {
  return kDryRuns[index].experts(*problem, routing_threads);
}
}
#pragma GCC visibility pop

}  // namespace blockfp8::cuda
