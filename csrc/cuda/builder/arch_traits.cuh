// All that differs between the architectures: above all, which of CUTLASS's tags a row takes.
#pragma once

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <tuple>

#include "cuda/builder/table.h"

namespace blockfp8::cuda::builder {

namespace epilogue = cutlass::epilogue;
namespace gemm = cutlass::gemm;

// Of four tags: two for dense kernels and two for grouped ones, each pair for two schedules.
template <Work kWork, bool kSecond, class... Tags>
using Pick = std::tuple_element_t<2 * kWork + kSecond, std::tuple<Tags...>>;

template <Arch, Work, Schedule>
struct ArchTraits;

template <Work kWork, Schedule kSchedule>
struct ArchTraits<kSm90, kWork, kSchedule> {
  using Tag = cutlass::arch::Sm90;
  static constexpr int kSharedBytes = 227 << 10;
  using Mainloop = Pick<kWork, kSchedule == kPingpong,  //
                        gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise,
                        gemm::KernelTmaWarpSpecializedPingpongFP8Blockwise,
                        gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8Blockwise,
                        gemm::KernelPtrArrayTmaWarpSpecializedPingpongFP8Blockwise>;
  using Epilogue = Pick<kWork, kSchedule == kPingpong,  //
                        epilogue::TmaWarpSpecializedCooperative, epilogue::TmaWarpSpecialized,
                        epilogue::PtrArrayTmaWarpSpecializedCooperative,
                        epilogue::PtrArrayTmaWarpSpecializedPingpong>;
};

template <Work kWork, Schedule kSchedule>
struct ArchTraits<kSm100, kWork, kSchedule> {
  using Tag = cutlass::arch::Sm100;
  static constexpr int kSharedBytes = 227 << 10;
  using Mainloop = Pick<kWork, kSchedule == kTwoSms,  //
                        gemm::KernelTmaWarpSpecializedBlockwise1SmSm100,
                        gemm::KernelTmaWarpSpecializedBlockwise2SmSm100,
                        gemm::KernelPtrArrayTmaWarpSpecializedBlockwise1SmSm100,
                        gemm::KernelPtrArrayTmaWarpSpecializedBlockwise2SmSm100>;
  using Epilogue =
      Pick<kWork, kSchedule == kTwoSms,  //
           epilogue::TmaWarpSpecialized1Sm, epilogue::TmaWarpSpecialized2Sm,
           epilogue::PtrArrayTmaWarpSpecialized1Sm, epilogue::PtrArrayTmaWarpSpecialized2Sm>;
};

// Its builders tell a grouped kernel by the layouts being pointers.
template <Work kWork>
struct ArchTraits<kSm120, kWork, kCooperative> {
  using Tag = cutlass::arch::Sm120;
  static constexpr int kSharedBytes = 99 << 10;
  using Mainloop = gemm::KernelScheduleSm120Blockwise;
  using Epilogue = epilogue::collective::EpilogueScheduleAuto;
};

// CUTLASS 4.2's grouped mainloop for sm120 moves its TMA descriptors on to the next expert while
// loads may still be using them. Its other mainloops wait first, and so does this one in 4.8.
template <class Mainloop>
struct WaitsForLoads : Mainloop {
  using Mainloop::Mainloop;

  template <class... Arguments>
  CUTLASS_DEVICE void tensormaps_cp_fence_release(Arguments&&... arguments) {
    if (cute::elect_one_sync()) {
      cute::tma_desc_commit_group();
      cute::tma_desc_wait_group();
    }
    Mainloop::tensormaps_cp_fence_release(arguments...);
  }
};

}  // namespace blockfp8::cuda::builder
