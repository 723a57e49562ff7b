// CUTLASS's own MXFP8 GEMM for the architecture ARCH, whose tensor cores apply the scales.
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
using TensorOp = cutlass::arch::OpClassBlockScaledTensorOp;
using Code = cutlass::float_e4m3_t;
using Scale = cutlass::float_ue8m0_t;
using Scaled = cutlass::mx_float8_t<Code>;
using Cluster = Shape<_1, _1, _1>;
using TileShape = Shape<_128, Int<Arch::kMinComputeCapability == 120 ? 128 : 256>, _128>;

using Epilogue =
    epilogues::CollectiveBuilder<Arch, TensorOp, TileShape, Cluster, epilogues::EpilogueTileAuto,
                                 float, float, void, RowMajor, 4, float, RowMajor, 4,
                                 epilogues::EpilogueScheduleAuto>::CollectiveOp;
using Mainloop =
    mainloops::CollectiveBuilder<Arch, TensorOp, Scaled, RowMajor, 16, Scaled, ColumnMajor, 16,
                                 float, TileShape, Cluster,
                                 mainloops::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
                                 mainloops::KernelScheduleAuto>::CollectiveOp;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
    cutlass::gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue>>;

// Gives each run of 32 values a scale, where `layout` says, and multiplies the values by it.
template <class Layout>
Scale* apply_scales(std::vector<__nv_fp8_e4m3>& values, int depth, Layout layout) {
  std::vector<Scale> scales(cosize(layout), Scale(1.0f));
  for (size_t first = 0; first < values.size(); first += 32) {
    const float scale = (1 << rand() % 5) / 4.0f;
    scales[layout(first / depth, first % depth, 0)] = Scale(scale);
    for (size_t i = first; i < first + 32; ++i) values[i] = __nv_fp8_e4m3(float(values[i]) * scale);
  }
  return on_device(scales);
}

int main() {
  Operands operands{.m = 200, .n = 300, .k = 1312};
  const auto shape = make_shape(operands.m, operands.n, operands.k, 1);
  const auto a_layout = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFA(shape);
  const auto b_layout = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFB(shape);
  const auto *a = reinterpret_cast<Code*>(on_device(operands.a)),
             *b = reinterpret_cast<Code*>(on_device(operands.b));
  const auto rows_of = [](int64_t length) { return make_stride(length, _1{}, int64_t{0}); };
  const Gemm::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm,
      shape,
      {a, rows_of(operands.k), b, rows_of(operands.k),
       apply_scales(operands.a, operands.k, a_layout), a_layout,
       apply_scales(operands.b, operands.k, b_layout), b_layout},
      {{1.0f, 0.0f}, nullptr, rows_of(operands.n), operands.out, rows_of(operands.n)}};
  if (Gemm().run(arguments) != cutlass::Status::kSuccess) return 1;
  return operands.judge();
}
