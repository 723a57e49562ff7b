// Instantiates and launches the dense kernel of row BLOCKFP8_GEMM_INDEX of the table.
#include "cuda/gemm_sm90.cuh"

#include <cutlass/gemm/device/gemm_universal_adapter.h>

namespace blockfp8::cuda {

template <int kIndex>
void launch_gemm(const GemmProblem& problem, const Device& device, bool follows_quantizer) {
  using Gemm = GemmSm90<kIndex>;
  using Adapter = gemm::device::GemmUniversalAdapter<typename Gemm::Kernel>;
  auto args = Gemm::arguments(problem);
  args.hw_info = {device.index, device.sm_count};
  check_launch(kIndex, Adapter::can_implement(args));
  const bool start_early = follows_quantizer && Gemm::kMayStartEarly;
  check_launch(kIndex,
               Adapter().run(args, /*workspace=*/nullptr, device.stream, nullptr, start_early));
}

template void launch_gemm<BLOCKFP8_GEMM_INDEX>(const GemmProblem&, const Device&, bool);

}  // namespace blockfp8::cuda
