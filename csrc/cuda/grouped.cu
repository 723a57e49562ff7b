// Instantiates the grouped kernel of row BLOCKFP8_GEMM_INDEX of the table, and launches a layer of
// experts on it: six kernels, and nothing that the host waits for.
#include "cuda/grouped.cuh"

#include <cutlass/gemm/device/gemm_universal_adapter.h>

namespace blockfp8::cuda {
namespace {

constexpr int kRouteThreads = 1024;

template <int kIndex>
__global__ void __launch_bounds__(kRouteThreads)
    route(const Routing routing, const GroupedLayer<kIndex> layer) {
  extern __shared__ int32_t counts[];
  routing.clear(counts, threadIdx.x, kRouteThreads);
  __syncthreads();
  routing.count(counts, threadIdx.x, kRouteThreads);
  __syncthreads();
  routing.lay_out(counts, threadIdx.x, kRouteThreads, layer);
  __syncthreads();
  routing.place(threadIdx.x, kRouteThreads);
}

}  // namespace

template <int kIndex>
void launch_experts(const ExpertsProblem& problem, const Device& device, const Allocate& allocate) {
  using Adapter = gemm::device::GemmUniversalAdapter<typename GroupedGemm<kIndex>::Kernel>;
  Arena counter(nullptr);
  const GroupedLayer<kIndex> unplaced(counter, problem);
  const int64_t workspace_bytes = Adapter::get_workspace_size(unplaced.down.arguments(device));
  Arena arena(allocate(counter.used() + 2 * round_up(workspace_bytes, Arena::kAlignment)));
  const GroupedLayer<kIndex> layer(arena, problem);
  const auto multiply = [&](const GroupedGemm<kIndex>& grouped) {
    void* workspace = arena.take<uint8_t>(workspace_bytes);  // each SM's TMA descriptors
    // Never started early: the grouped kernels do not wait for the kernel before them.
    check_launch(kIndex, Adapter().run(grouped.arguments(device), workspace, device.stream));
  };

  const size_t counts_bytes = problem.experts * sizeof(int32_t);
  route<<<1, kRouteThreads, counts_bytes, device.stream>>>(Routing{problem, layer.scratch}, layer);
  check_launch("routing", cudaGetLastError());
  launch_step(ScatterJob{problem, layer.scratch}, device.stream);
  multiply(layer.gate_up);
  launch_step(ActivateJob{problem, layer.scratch}, device.stream);
  multiply(layer.down);
  launch_step(Combine{problem, layer.scratch}, device.stream);
}

template void launch_experts<BLOCKFP8_GEMM_INDEX>(const ExpertsProblem&, const Device&,
                                                  const Allocate&);

}  // namespace blockfp8::cuda
