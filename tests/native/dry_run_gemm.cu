// Runs the arguments that a CUTLASS launcher would pass, on host memory. The evaluator knows only
// what the kernel knows: its types, and those arguments.
#include <algorithm>
#include <array>
#include <utility>

#include "cuda/gemm_sm90.cuh"

namespace blockfp8::cuda {
namespace {

bool aligned_for_tma(const void* pointer, int64_t row_bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % 16 == 0 && row_bytes % 16 == 0;
}

// Returns what is wrong with the arguments, or null once D is written.
template <class Kernel>
const char* evaluate(const typename Kernel::Arguments& args, int64_t scale_count) {
  using namespace cute;
  using Mainloop = typename Kernel::CollectiveMainloop;
  if (!Kernel::can_implement(args)) return "CUTLASS cannot implement the problem";
  if (Kernel::get_workspace_size(args) != 0) return "the launcher passes no workspace";

  const auto [m, n, k, l] = args.problem_shape;
  const auto& in = args.mainloop;
  const auto a = make_tensor(in.ptr_A, make_shape(m, k, l), in.dA);
  const auto b = make_tensor(in.ptr_B, make_shape(n, k, l), in.dB);
  const auto a_scales = make_tensor(in.ptr_SFA, in.layout_SFA);
  const auto b_scales = make_tensor(in.ptr_SFB, in.layout_SFB);
  auto d = make_tensor(const_cast<typename Kernel::ElementD*>(args.epilogue.ptr_D),
                       make_shape(m, n, l), args.epilogue.dD);

  // can_implement looks at shapes alone.
  const int64_t d_row = std::max<int64_t>(stride<0>(d), stride<1>(d));
  if (!aligned_for_tma(a.data(), stride<0>(a))) return "A is misaligned";
  if (!aligned_for_tma(b.data(), stride<0>(b))) return "B is misaligned";
  if (!aligned_for_tma(d.data(), d_row * sizeof(*d.data()))) return "D is misaligned";
  if (Mainloop::IsTmaLoadSFA && !aligned_for_tma(in.ptr_SFA, 4 * stride<1, 1>(in.layout_SFA))) {
    return "A's scales are misaligned";
  }
  if (Mainloop::IsTmaLoadSFB && !aligned_for_tma(in.ptr_SFB, 4 * stride<1, 1>(in.layout_SFB))) {
    return "B's scales are misaligned";
  }
  // The kernel may read any scale within these layouts, whatever the problem's shape.
  if (cosize(in.layout_SFA) + cosize(in.layout_SFB) != scale_count) {
    return "the scale layouts do not cover the scale tensors exactly";
  }

  constexpr int kDepthPerScale = Mainloop::ScaleGranularityK;
  for (int row = 0; row < m; ++row) {
    for (int column = 0; column < n; ++column) {
      float total = 0;
      for (int first = 0; first < k; first += kDepthPerScale) {
        float sum = 0;
        for (int i = first; i < std::min(k, first + kDepthPerScale); ++i) {
          sum += float(a(row, i, 0)) * float(b(column, i, 0));
        }
        total += sum * (a_scales(row, first, 0) * b_scales(column, first, 0));
      }
      d(row, column, 0) = typename Kernel::ElementD(total * args.epilogue.thread.alpha);
    }
  }
  return nullptr;
}

template <int kIndex>
const char* dry_run(const GemmProblem& problem, int64_t scale_count) {
  using Gemm = GemmSm90<kIndex>;
  return evaluate<typename Gemm::Kernel>(Gemm::arguments(problem), scale_count);
}

template <int... kIndex>
constexpr auto dry_runs(std::integer_sequence<int, kIndex...>) {
  return std::array{&dry_run<kIndex>...};
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* gemm_name(int index) { return index < kGemmCount ? kGemms[index].name : nullptr; }

const char* chosen_gemm(int tokens, int features, int sm_count) {
  return kGemms[choose_gemm(tokens, features, sm_count)].name;
}

const char* dry_run_gemm(int index, const GemmProblem* problem, int64_t scale_count) {
  return dry_runs(std::make_integer_sequence<int, kGemmCount>{})[index](*problem, scale_count);
}
}
#pragma GCC visibility pop

}  // namespace blockfp8::cuda
