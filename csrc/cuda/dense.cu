// Instantiates and launches the dense kernel of row BLOCKFP8_GEMM_INDEX of the table.
#include "cuda/dense.cuh"

#include <cutlass/gemm/device/gemm_universal_adapter.h>

namespace blockfp8::cuda {

template <int kIndex>
void launch_gemm(const GemmProblem& problem, const Device& device, const Allocate& allocate,
                 bool follows_quantizer) {
  using Gemm = DenseGemm<kIndex>;
  using Adapter = gemm::device::GemmUniversalAdapter<typename Gemm::Kernel>;
#ifndef CUTLASS_ENABLE_GDC_FOR_SM90
  static_assert(!Gemm::may_start_early(), "the kernel would not wait for the quantizer");
#endif
  const auto args = Gemm::arguments(problem, device);
  check_launch(kIndex, Adapter::can_implement(args));
  // Stream-K's partial sums and barriers. `run` clears the barriers, on the stream.
  const size_t workspace_bytes = Adapter::get_workspace_size(args);
  void* workspace = workspace_bytes ? allocate(workspace_bytes) : nullptr;
  const bool start_early = follows_quantizer && Gemm::may_start_early();
  check_launch(kIndex, Adapter().run(args, workspace, device.stream, nullptr, start_early));
}

template void launch_gemm<BLOCKFP8_GEMM_INDEX>(const GemmProblem&, const Device&, const Allocate&,
                                               bool);

}  // namespace blockfp8::cuda
