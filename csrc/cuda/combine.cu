// The last stage of a layer of experts. A thread adds up eight columns of one token's routes.
#include "cuda/dependent_launch.cuh"
#include "cuda/slices.cuh"

namespace blockfp8::cuda {
namespace {

constexpr int kThreads = 128, kColumns = 8;
constexpr int kBatch = 8;  // routes whose loads are in flight together

__global__ void __launch_bounds__(kThreads) combine_routes(const CombineProblem p) {
  using Reals = Slice<kColumns>::Reals;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t per_row = p.features / kColumns, token = index / per_row;
  const Reals* products = reinterpret_cast<const Reals*>(p.products) + index % per_row;
  const int64_t end = (token + 1) * p.routes.top_k;
  wait_for_previous_kernel();
  if (end > p.routes.count) return;

  Slice<kColumns> total{};
  for (int64_t first = end - p.routes.top_k; first < end; first += kBatch) {
    int experts[kBatch];
    float weights[kBatch];
    Reals rows[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      experts[i] = first + i < end ? p.routes.expert_of(first + i) : kSkipped;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      // A GPU cannot raise an error, so a bad id spoils its token.
      weights[i] = experts[i] == kSkipped ? 0.0f : NAN;
      if (p.routes.is_here(experts[i])) {
        weights[i] = p.weights[first + i];
        rows[i] = products[(p.rows ? p.rows[first + i] : first + i) * per_row];
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      Slice<kColumns> row;
      row.widen(rows[i], p.real);
#pragma unroll
      for (int j = 0; j < kColumns; ++j) total.values[j] += weights[i] * row.values[j];
    }
  }
  reinterpret_cast<Reals*>(p.out)[index] = total.narrow(p.real);
}

}  // namespace

void launch_combine(const CombineProblem& problem, cudaStream_t stream) {
  const int64_t tokens = problem.routes.count / problem.routes.top_k;
  const int64_t blocks = ceil_div(tokens * problem.features / kColumns, kThreads);
  DependentLaunch(blocks, kThreads, stream).run("combine", combine_routes, problem);
}

}  // namespace blockfp8::cuda
