// Instantiates and launches the dense kernel of row BLOCKFP8_GEMM_INDEX of the table.
#include "cuda/builder/dense.cuh"

#include <cutlass/gemm/device/gemm_universal_adapter.h>

namespace blockfp8::cuda::builder {

template <int kIndex>
void launch_dense(const DenseProblem& problem, const Device& device, const Allocate& allocate) {
  using Gemm = DenseGemm<kIndex>;
  using Adapter = gemm::device::GemmUniversalAdapter<typename Gemm::Kernel>;
#if !defined(CUTLASS_ENABLE_GDC_FOR_SM90) && !defined(CUTLASS_ENABLE_GDC_FOR_SM100)
  static_assert(!Gemm::may_start_early(), "the kernel would not wait for the quantizer");
#endif
  const auto args = Gemm::arguments(problem, device);
  check_status(Adapter::can_implement(args));
  const size_t workspace_bytes = Adapter::get_workspace_size(args);
  void* workspace = workspace_bytes ? allocate(workspace_bytes) : nullptr;
  const bool early =
      problem.follows_quantizer && Gemm::may_start_early() && uses_dependent_launch();
  check_status(Adapter().run(args, workspace, device.stream, nullptr, early));
}

template void launch_dense<BLOCKFP8_GEMM_INDEX>(const DenseProblem&, const Device&,
                                                const Allocate&);

}  // namespace blockfp8::cuda::builder
