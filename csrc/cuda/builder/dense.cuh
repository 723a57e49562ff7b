// The arguments that a dense GEMM is launched with.
#pragma once

#include "cuda/builder/collective.cuh"

namespace blockfp8::cuda::builder {

template <int kIndex>
struct DenseGemm {
  using Parts = Collective<kIndex>;
  using Kernel = typename Parts::Kernel;
  using ScaleConfig = typename Parts::ScaleConfig;

  // That is, while the quantizer still runs. On sm90, the cooperative kernel's cp.async warp does
  // not wait for the kernel before it, so it must load nothing that that one writes.
  static constexpr bool may_start_early() {
    constexpr GemmConfig kConfig = kGemms[kIndex];
    if constexpr (kConfig.arch == kSm90) {
      using Mainloop = typename Parts::Mainloop;
      return kConfig.schedule == kPingpong || Mainloop::IsTmaLoadSFA;
    }
    return kConfig.arch == kSm100;
  }

  static typename Kernel::Arguments arguments(const DenseProblem& p, const Device& device) {
    // Scale layouts are made for the padded token count, so any real one is aligned for TMA.
    const auto scale_shape = cute::make_shape(int(scale_pitch(p.tokens)), p.features, p.depth, 1);
    const auto code_stride = cute::make_stride(int64_t{p.depth}, cute::_1{}, int64_t{0});

    typename Kernel::Arguments args{};
    args.mode = gemm::GemmUniversalMode::kGemm;
    args.problem_shape = {p.tokens, p.features, p.depth, 1};
    args.mainloop = {reinterpret_cast<const Code*>(p.codes),
                     code_stride,
                     reinterpret_cast<const Code*>(p.weight),
                     code_stride,
                     p.scales,
                     ScaleConfig::tile_atom_to_shape_SFA(scale_shape),
                     p.weight_scales,
                     ScaleConfig::tile_atom_to_shape_SFB(scale_shape)};
    args.epilogue.ptr_D = static_cast<Output*>(p.out);
    cute::get<0>(args.epilogue.dD) = p.features;
    args.hw_info = {device.index, device.sm_count};
    args.scheduler.max_swizzle_size = p.swizzle;
    return args;
  }
};

}  // namespace blockfp8::cuda::builder
