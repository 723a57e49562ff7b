// A row of the table as a CUTLASS kernel.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cuda/builder/arch_traits.cuh"

namespace blockfp8::cuda::builder {

using Code = cutlass::float_e4m3_t;
using Output = cutlass::bfloat16_t;

template <int kIndex>
struct Collective {
  static constexpr GemmConfig kConfig = kGemms[kIndex];
  static constexpr bool kIsGrouped = kConfig.work == kGrouped;
  using Traits = ArchTraits<kConfig.arch, kConfig.work, kConfig.schedule>;

  // CUTLASS computes D = A @ B^T. The tokens are A, and the weight is B.
  template <int kTokens, int kFeatures, int kDepth>
  using ShapeMNK = cute::Shape<cute::Int<kTokens>, cute::Int<kFeatures>, cute::Int<kDepth>>;
  using Tile = ShapeMNK<kConfig.tile_tokens, kConfig.tile_features, kGroup>;
  using Cluster = ShapeMNK<kConfig.cluster_tokens, kConfig.cluster_features, 1>;

  // Dense kernels load the tokens' scales in whole vectors, by TMA on sm90. Its grouped mainloop
  // derives their strides from each group's shape, whatever layout it is given, so only a row for
  // each token lets the groups be parts of one matrix.
  static constexpr auto kTokenScales = kIsGrouped ? cute::UMMA::Major::K : cute::UMMA::Major::MN;
  static constexpr auto kWeightScales = cute::UMMA::Major::K;
  using ScaleConfig =
      cutlass::detail::Sm1xxBlockwiseScaleConfig<1, kGroup, kGroup, kTokenScales, kWeightScales>;

  template <class Layout>
  using Each = std::conditional_t<kIsGrouped, Layout*, Layout>;
  using RowMajor = Each<cutlass::layout::RowMajor>;
  using ColumnMajor = Each<cutlass::layout::ColumnMajor>;
  static constexpr int kCodeAlignment = 16 / sizeof(Code);
  static constexpr int kOutputAlignment = 16 / sizeof(Output);

  using Epilogue = typename epilogue::collective::CollectiveBuilder<
      typename Traits::Tag, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      epilogue::collective::EpilogueTileAuto, float, float, void, RowMajor, kOutputAlignment,
      Output, RowMajor, kOutputAlignment, typename Traits::Epilogue>::CollectiveOp;

  using Built = typename gemm::collective::CollectiveBuilder<
      typename Traits::Tag, cutlass::arch::OpClassTensorOp, Code,
      cute::tuple<RowMajor, Each<typename ScaleConfig::LayoutSFA>>, kCodeAlignment, Code,
      cute::tuple<ColumnMajor, Each<typename ScaleConfig::LayoutSFB>>, kCodeAlignment, float, Tile,
      Cluster, gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Traits::Mainloop>::CollectiveOp;
  using Mainloop =
      std::conditional_t<kConfig.arch == kSm120 && kIsGrouped, WaitsForLoads<Built>, Built>;

  using ProblemShape =
      std::conditional_t<kIsGrouped, gemm::GroupProblemShape<cute::Shape<int, int, int>>,
                         cute::Shape<int, int, int, int>>;
  using Kernel = gemm::kernel::GemmUniversal<ProblemShape, Mainloop, Epilogue>;
  static_assert(Kernel::SharedStorageSize <= Traits::kSharedBytes);
};

inline void check_status(cutlass::Status status) {
  if (status == cutlass::Status::kSuccess) return;
  throw std::runtime_error(std::string("a CUTLASS kernel did not launch: ") +
                           cutlassGetStatusString(status));
}

}  // namespace blockfp8::cuda::builder
