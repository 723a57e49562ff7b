// The arguments that a dense GEMM is launched with.
#pragma once

#include "cuda/collective_sm90.cuh"

namespace blockfp8::cuda {

template <int kIndex>
struct GemmSm90 {
  using Collective = CollectiveSm90<kIndex, Dense>;
  using Kernel = typename Collective::Kernel;
  using Mainloop = typename Collective::Mainloop;
  using ScaleConfig = typename Collective::ScaleConfig;

  // The cooperative kernel's cp.async warp does not wait for the kernel before it, as its TMA warp
  // does. It may start early only if that warp loads nothing that the quantizer writes.
  static constexpr bool kMayStartEarly =
      kGemms[kIndex].schedule == Schedule::kPingpong ||
      (Collective::kSwapped ? Mainloop::IsTmaLoadSFB : Mainloop::IsTmaLoadSFA);

  BLOCKFP8_HOST_DEVICE static typename Kernel::Arguments arguments(const GemmProblem& p) {
    const auto [m, n] = Collective::as_a_and_b(p.tokens, p.features);
    const auto [a, b] = Collective::as_a_and_b(p.codes, p.weight);
    const auto [a_scales, b_scales] = Collective::as_a_and_b(p.scales, p.weight_scales);
    // Scale layouts are made for the padded token count, so any real one is aligned for TMA.
    const auto [scale_m, scale_n] = Collective::as_a_and_b(int(scale_pitch(p.tokens)), p.features);
    const auto scale_shape = cute::make_shape(scale_m, scale_n, p.depth, 1);
    const auto code_stride = cute::make_stride(int64_t{p.depth}, cute::_1{}, int64_t{0});

    typename Kernel::Arguments args{};
    args.mode = gemm::GemmUniversalMode::kGemm;
    args.problem_shape = {m, n, p.depth, 1};
    args.mainloop = {reinterpret_cast<const Code*>(a),
                     code_stride,
                     reinterpret_cast<const Code*>(b),
                     code_stride,
                     a_scales,
                     ScaleConfig::tile_atom_to_shape_SFA(scale_shape),
                     b_scales,
                     ScaleConfig::tile_atom_to_shape_SFB(scale_shape)};
    args.epilogue.ptr_D = static_cast<Output*>(p.out);
    cute::get<Collective::kSwapped ? 1 : 0>(args.epilogue.dD) = p.features;
    return args;
  }
};

}  // namespace blockfp8::cuda
