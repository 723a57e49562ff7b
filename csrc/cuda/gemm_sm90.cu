// Instantiates and launches row BLOCKFP8_GEMM_INDEX of the table.
#include "cuda/gemm_sm90.cuh"

#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <stdexcept>
#include <string>

namespace blockfp8::cuda {

template <int kIndex>
void launch_gemm(const GemmProblem& problem, const GemmLaunch& launch) {
  using Gemm = GemmSm90<kIndex>;
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<typename Gemm::Kernel>;
  const auto check = [](cutlass::Status status) {
    if (status == cutlass::Status::kSuccess) return;
    throw std::runtime_error(std::string("CUTLASS kernel ") + kGemms[kIndex].name +
                             " did not launch: " + cutlassGetStatusString(status));
  };

  auto args = Gemm::arguments(problem);
  args.hw_info.device_id = launch.device;
  args.hw_info.sm_count = launch.sm_count;
  check(Adapter::can_implement(args));
  const bool start_early = launch.follows_quantizer && Gemm::kMayStartEarly;
  check(Adapter().run(args, /*workspace=*/nullptr, launch.stream, nullptr, start_early));
}

template void launch_gemm<BLOCKFP8_GEMM_INDEX>(const GemmProblem&, const GemmLaunch&);

}  // namespace blockfp8::cuda
