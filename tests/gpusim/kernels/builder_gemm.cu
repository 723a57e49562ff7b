// A plain FP8 GEMM, with every choice left to CUTLASS's builders, for the architecture ARCH.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "operands.cuh"

using namespace cute;
using namespace cutlass::layout;
namespace epilogues = cutlass::epilogue::collective;
namespace mainloops = cutlass::gemm::collective;

using Arch = cutlass::arch::ARCH;
using TensorOp = cutlass::arch::OpClassTensorOp;
using Code = cutlass::float_e4m3_t;
// Clusters bring in multicast, and on sm100, products by pairs of SMs.
using Cluster = Shape<Int<Arch::kMinComputeCapability == 120 ? 1 : 2>, _1, _1>;
using TileShape = Shape<_128, _64, _128>;

using Epilogue =
    epilogues::CollectiveBuilder<Arch, TensorOp, TileShape, Cluster, epilogues::EpilogueTileAuto,
                                 float, float, void, RowMajor, 4, float, RowMajor, 4,
                                 epilogues::EpilogueScheduleAuto>::CollectiveOp;
using Mainloop =
    mainloops::CollectiveBuilder<Arch, TensorOp, Code, RowMajor, 16, Code, ColumnMajor, 16, float,
                                 TileShape, Cluster,
                                 mainloops::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
                                 mainloops::KernelScheduleAuto>::CollectiveOp;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
    cutlass::gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue>>;

int main() {
  // No extent is whole tiles, and the depth takes each stage several times.
  const Operands operands{.m = 300, .n = 200, .k = 2576};
  const auto rows_of = [](int64_t length) { return make_stride(length, _1{}, int64_t{0}); };
  const Gemm::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm,
      {operands.m, operands.n, operands.k, 1},
      {reinterpret_cast<Code*>(on_device(operands.a)), rows_of(operands.k),
       reinterpret_cast<Code*>(on_device(operands.b)), rows_of(operands.k)},
      {{1.0f, 0.0f}, nullptr, rows_of(operands.n), operands.out, rows_of(operands.n)}};
  if (Gemm().run(arguments) != cutlass::Status::kSuccess) return 1;
  return operands.judge();
}
