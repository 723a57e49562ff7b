// Instantiates the grouped kernel of row BLOCKFP8_GEMM_INDEX of the table, and launches a layer of
// experts on it: six kernels, and nothing that the host waits for.
#include "cuda/builder/grouped.cuh"

#include <cutlass/gemm/device/gemm_universal_adapter.h>

namespace blockfp8::cuda::builder {
namespace {

constexpr int kRouteThreads = 1024;

// A counting sort by one block, which also describes each expert's GEMMs. The order within an
// expert differs from run to run, but no row's result depends on its place.
template <int kIndex>
__global__ void __launch_bounds__(kRouteThreads, 1)
    route(const Routes routes, const GroupedLayer<kIndex> layer) {
  extern __shared__ int32_t counts[];
  int32_t *slots = layer.scratch.slots, *first_slots = layer.scratch.first_slots;
  for (int expert = threadIdx.x; expert < routes.experts; expert += kRouteThreads)
    counts[expert] = 0;
  __syncthreads();

  for (int64_t route = threadIdx.x; route < routes.count; route += kRouteThreads) {
    const int expert = routes.expert_of(route);
    slots[route] = routes.is_here(expert) ? atomicAdd(counts + expert, 1) : kSkipped;
  }
  __syncthreads();

  for (int expert = threadIdx.x; expert <= routes.experts; expert += kRouteThreads) {
    int32_t first = 0;
    for (int earlier = 0; earlier < expert; ++earlier) first += counts[earlier];
    first_slots[expert] = first;
    if (expert == routes.experts) break;
    layer.gate_up.describe(expert, first, counts[expert]);
    layer.down.describe(expert, first, counts[expert]);
  }
  __syncthreads();

  for (int64_t route = threadIdx.x; route < routes.count; route += kRouteThreads) {
    const int expert = routes.expert_of(route);
    if (routes.is_here(expert)) slots[route] += first_slots[expert];
  }
}

}  // namespace

template <int kIndex>
void launch_experts(const ExpertsProblem& problem, const Routes& routes, const Device& device,
                    const Allocate& allocate) {
  using Adapter = gemm::device::GemmUniversalAdapter<typename GroupedGemm<kIndex>::Kernel>;
  Arena counter(nullptr);
  const GroupedLayer<kIndex> unplaced(counter, problem);
  const int64_t workspace_bytes = Adapter::get_workspace_size(unplaced.down.arguments(device));
  Arena arena(allocate(counter.used() + 2 * round_up(workspace_bytes, Arena::kAlignment)));
  const GroupedLayer<kIndex> layer(arena, problem);
  const auto multiply = [&](const GroupedGemm<kIndex>& grouped) {
    void* workspace = arena.take<uint8_t>(workspace_bytes);  // each SM's TMA descriptors
    // Never started early: the grouped kernels do not wait for the kernel before them.
    check_status(Adapter().run(grouped.arguments(device), workspace, device.stream));
  };

  const size_t counts_bytes = problem.experts * sizeof(int32_t);
  route<<<1, kRouteThreads, counts_bytes, device.stream>>>(routes, layer);
  check_launch("routing", cudaGetLastError());
  launch_scatter(problem, layer.scratch, device.stream);
  multiply(layer.gate_up);
  launch_activate(problem, layer.scratch, device.stream);
  multiply(layer.down);
  launch_combine({layer.scratch.down.products, layer.scratch.slots, routes, problem.weights,
                  problem.down.features, Real::kBFloat16, static_cast<uint16_t*>(problem.out)},
                 device.stream);
}

template void launch_experts<BLOCKFP8_GEMM_INDEX>(const ExpertsProblem&, const Routes&,
                                                  const Device&, const Allocate&);

}  // namespace blockfp8::cuda::builder
