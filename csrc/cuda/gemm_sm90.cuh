// A row of the table as a CUTLASS kernel for Hopper, and the arguments that it is launched with.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cuda/gemm_table.h"
#include "cuda/launch.h"

namespace blockfp8::cuda {

template <int kIndex>
struct GemmSm90 {
  static constexpr GemmConfig kConfig = kGemms[kIndex];
  static constexpr bool kSwapped = kConfig.operands == Operands::kSwapped;
  static constexpr bool kPingpong = kConfig.schedule == Schedule::kPingpong;

  // CUTLASS computes D = A @ B^T. Of a thing that tokens and weights both have, A's and B's.
  template <class OfTokens, class OfWeight>
  using ForA = std::conditional_t<kSwapped, OfWeight, OfTokens>;
  template <class OfTokens, class OfWeight>
  using ForB = std::conditional_t<kSwapped, OfTokens, OfWeight>;
  template <int kTokens, int kFeatures, int kDepth>
  using ShapeMNK = cute::Shape<ForA<cute::Int<kTokens>, cute::Int<kFeatures>>,
                               ForB<cute::Int<kTokens>, cute::Int<kFeatures>>, cute::Int<kDepth>>;

  using Code = cutlass::float_e4m3_t;
  using Output = cutlass::bfloat16_t;
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  using LayoutD = ForA<RowMajor, ColumnMajor>;  // the output is [tokens, features] either way
  using Tile = ShapeMNK<kConfig.tile_tokens, kConfig.tile_features, kGroup>;
  using Cluster = ShapeMNK<kConfig.cluster_tokens, kConfig.cluster_features, 1>;

  using Major = cute::GMMA::Major;
  using ScaleConfig =
      ForA<cutlass::detail::Sm90BlockwiseScaleConfig<1, kGroup, kGroup, Major::MN, Major::K>,
           cutlass::detail::Sm90BlockwiseScaleConfig<kGroup, 1, kGroup, Major::K, Major::MN>>;

  static constexpr int kCodeAlignment = 16 / sizeof(Code);
  static constexpr int kOutputAlignment = 16 / sizeof(Output);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, LayoutD,
      kOutputAlignment, Output, LayoutD, kOutputAlignment,
      std::conditional_t<kPingpong, cutlass::epilogue::TmaWarpSpecialized,
                         cutlass::epilogue::TmaWarpSpecializedCooperative>,
      cutlass::epilogue::fusion::ScaledAcc<Output, float>>::CollectiveOp;

  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Code,
      cute::tuple<RowMajor, typename ScaleConfig::LayoutSFA>, kCodeAlignment, Code,
      cute::tuple<ColumnMajor, typename ScaleConfig::LayoutSFB>, kCodeAlignment, float, Tile,
      Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      std::conditional_t<kPingpong, cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8Blockwise,
                         cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise>>::
      CollectiveOp;

  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;

  // The cooperative kernel's cp.async warp does not wait for the kernel before it, as its TMA warp
  // does. It may start early only if that warp loads nothing that the quantizer writes.
  static constexpr bool kMayStartEarly =
      kPingpong || (kSwapped ? Mainloop::IsTmaLoadSFB : Mainloop::IsTmaLoadSFA);

  template <class T>
  BLOCKFP8_HOST_DEVICE static cute::tuple<T, T> as_a_and_b(T of_tokens, T of_weight) {
    return {kSwapped ? of_weight : of_tokens, kSwapped ? of_tokens : of_weight};
  }

  BLOCKFP8_HOST_DEVICE static typename Kernel::Arguments arguments(const GemmProblem& problem) {
    using cute::_1;
    const auto [m, n] = as_a_and_b(problem.tokens, problem.features);
    const auto [a, b] = as_a_and_b(problem.codes, problem.weight);
    const auto [a_scales, b_scales] = as_a_and_b(problem.scales, problem.weight_scales);
    // Scale layouts are made for the padded token count, so any real one is aligned for TMA.
    const auto [scale_m, scale_n] = as_a_and_b<int>(scale_pitch(problem.tokens), problem.features);
    const auto scale_shape = cute::make_shape(scale_m, scale_n, problem.depth, 1);
    const auto code_stride = cute::make_stride(int64_t{problem.depth}, _1{}, int64_t{0});

    typename Kernel::Arguments args{};
    args.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    args.problem_shape = {m, n, problem.depth, 1};
    args.mainloop = {reinterpret_cast<const Code*>(a),
                     code_stride,
                     reinterpret_cast<const Code*>(b),
                     code_stride,
                     a_scales,
                     ScaleConfig::tile_atom_to_shape_SFA(scale_shape),
                     b_scales,
                     ScaleConfig::tile_atom_to_shape_SFB(scale_shape)};
    args.epilogue.ptr_D = static_cast<Output*>(problem.out);
    cute::get<kSwapped ? 1 : 0>(args.epilogue.dD) = problem.features;
    return args;
  }
};

}  // namespace blockfp8::cuda
