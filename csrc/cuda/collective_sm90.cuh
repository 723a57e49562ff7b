// A row of the table as a CUTLASS kernel for Hopper, either dense or with a group for each expert.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cuda/gemm_table.h"
#include "cuda/launch.h"

namespace blockfp8::cuda {

namespace epilogue = cutlass::epilogue;
namespace gemm = cutlass::gemm;

using Code = cutlass::float_e4m3_t;
using Output = cutlass::bfloat16_t;

template <Schedule>
struct DenseSm90Tags;
template <>
struct DenseSm90Tags<Schedule::kPingpong> {
  using Mainloop = gemm::KernelTmaWarpSpecializedPingpongFP8Blockwise;
  using Epilogue = epilogue::TmaWarpSpecialized;
};
template <>
struct DenseSm90Tags<Schedule::kCooperative> {
  using Mainloop = gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise;
  using Epilogue = epilogue::TmaWarpSpecializedCooperative;
};

template <Schedule>
struct GroupedSm90Tags;
template <>
struct GroupedSm90Tags<Schedule::kPingpong> {
  using Mainloop = gemm::KernelPtrArrayTmaWarpSpecializedPingpongFP8Blockwise;
  using Epilogue = epilogue::PtrArrayTmaWarpSpecializedPingpong;
};
template <>
struct GroupedSm90Tags<Schedule::kCooperative> {
  using Mainloop = gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8Blockwise;
  using Epilogue = epilogue::PtrArrayTmaWarpSpecializedCooperative;
};

struct Dense {
  using ProblemShape = cute::Shape<int, int, int, int>;
  template <Schedule kSchedule>
  using Tags = DenseSm90Tags<kSchedule>;
  template <class Layout>
  using PerProblem = Layout;
  static constexpr bool kClusters = true;
  static constexpr auto kTokenScales = cute::GMMA::Major::MN;  // so that TMA can load them
};

struct Grouped {
  using ProblemShape = gemm::GroupProblemShape<cute::Shape<int, int, int>>;
  template <Schedule kSchedule>
  using Tags = GroupedSm90Tags<kSchedule>;
  template <class Layout>
  using PerProblem = Layout*;
  static constexpr bool kClusters = false;
  // This mainloop derives the scales' strides from each group's shape, whatever layout it is given.
  // Only a row for each token lets the groups be parts of one matrix.
  static constexpr auto kTokenScales = cute::GMMA::Major::K;
};

template <int kIndex, class Work>
struct CollectiveSm90 {
  static constexpr GemmConfig kConfig = kGemms[kIndex];
  static constexpr bool kSwapped = kConfig.operands == Operands::kSwapped;

  // CUTLASS computes D = A @ B^T. Of a thing that tokens and weights both have, A's and B's.
  template <class OfTokens, class OfWeight>
  using ForA = std::conditional_t<kSwapped, OfWeight, OfTokens>;
  template <class OfTokens, class OfWeight>
  using ForB = std::conditional_t<kSwapped, OfTokens, OfWeight>;
  template <class T>
  BLOCKFP8_HOST_DEVICE static cute::tuple<T, T> as_a_and_b(T of_tokens, T of_weight) {
    return {kSwapped ? of_weight : of_tokens, kSwapped ? of_tokens : of_weight};
  }

  template <int kTokens, int kFeatures, int kDepth>
  using ShapeMNK = cute::Shape<ForA<cute::Int<kTokens>, cute::Int<kFeatures>>,
                               ForB<cute::Int<kTokens>, cute::Int<kFeatures>>, cute::Int<kDepth>>;
  using Tile = ShapeMNK<kConfig.tile_tokens, kConfig.tile_features, kGroup>;
  using Cluster = std::conditional_t<Work::kClusters,
                                     ShapeMNK<kConfig.cluster_tokens, kConfig.cluster_features, 1>,
                                     ShapeMNK<1, 1, 1>>;

  static constexpr auto kWeightScales = cute::GMMA::Major::K;
  using ScaleConfig =
      ForA<cutlass::detail::Sm90BlockwiseScaleConfig<1, kGroup, kGroup, Work::kTokenScales,
                                                     kWeightScales>,
           cutlass::detail::Sm90BlockwiseScaleConfig<kGroup, 1, kGroup, kWeightScales,
                                                     Work::kTokenScales>>;

  template <class Layout>
  using Each = typename Work::template PerProblem<Layout>;
  using RowMajor = Each<cutlass::layout::RowMajor>;
  using ColumnMajor = Each<cutlass::layout::ColumnMajor>;
  using LayoutD = ForA<RowMajor, ColumnMajor>;  // the output is [tokens, features] either way
  using Tags = typename Work::template Tags<kConfig.schedule>;
  static constexpr int kCodeAlignment = 16 / sizeof(Code);
  static constexpr int kOutputAlignment = 16 / sizeof(Output);

  using Epilogue = typename epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      epilogue::collective::EpilogueTileAuto, float, float, void, LayoutD, kOutputAlignment, Output,
      LayoutD, kOutputAlignment, typename Tags::Epilogue>::CollectiveOp;

  using Mainloop = typename gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Code,
      cute::tuple<RowMajor, Each<typename ScaleConfig::LayoutSFA>>, kCodeAlignment, Code,
      cute::tuple<ColumnMajor, Each<typename ScaleConfig::LayoutSFB>>, kCodeAlignment, float, Tile,
      Cluster, gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Tags::Mainloop>::CollectiveOp;

  using Kernel = gemm::kernel::GemmUniversal<typename Work::ProblemShape, Mainloop, Epilogue>;
};

inline void check_launch(int index, cutlass::Status status) {
  if (status == cutlass::Status::kSuccess) return;
  throw std::runtime_error(std::string("the CUTLASS kernel ") + kGemms[index].name +
                           " did not launch: " + cutlassGetStatusString(status));
}

}  // namespace blockfp8::cuda
