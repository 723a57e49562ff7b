// %tid and its like, and the addresses of shared variables.
#include <algorithm>

#include "machine/launch.h"

namespace gpusim {
namespace {

// Empty for a register that differs from lane to lane.
std::optional<u64> of_warp(std::string_view name, int axis, const Warp& warp, const Launch& launch,
                           const Triple& first_block) {
  const LaunchShape& shape = launch.shape;
  const u32 rank = warp.block->rank, in_cluster = unravel(rank, shape.cluster)[axis];
  if (name == "static") return (rank << kRankShift) + kReservedShared;
  if (name == "dynamic") return (rank << kRankShift) + launch.dynamic_shared_start;
  if (name == "%ntid") return shape.block[axis];
  if (name == "%ctaid") return first_block[axis] + in_cluster;
  if (name == "%nctaid") return shape.grid[axis];
  if (name == "%clusterid") return first_block[axis] / shape.cluster[axis];
  if (name == "%nclusterid") return shape.grid[axis] / shape.cluster[axis];
  if (name == "%cluster_ctaid") return in_cluster;
  if (name == "%cluster_nctaid") return shape.cluster[axis];
  if (name == "%cluster_ctarank") return rank;
  if (name == "%cluster_nctarank") return volume(shape.cluster);
  if (name == "%warpid") return warp.index;
  if (name == "%nsmid") return card().sms;
  if (name == "%dynamic_smem_size") return shape.dynamic_shared;
  return std::nullopt;
}

u64 of_lane(std::string_view name, int axis, const Warp& warp, const Launch& launch, u32 lane) {
  const Mask own = 1u << lane, below = own - 1;
  if (name == "%tid") return unravel(kWarpSize * warp.index + lane, launch.shape.block)[axis];
  if (name == "%laneid") return lane;
  if (name == "%lanemask_eq") return own;
  if (name == "%lanemask_lt") return below;
  if (name == "%lanemask_le") return below | own;
  if (name == "%lanemask_ge") return ~below;
  if (name == "%lanemask_gt") return ~(below | own);
  throw Fault("the simulator lacks " + std::string(name));
}

}  // namespace

void fill_special_registers(Warp& warp, const Launch& launch, const Triple& first_block) {
  for (const Kernel::Special& special : launch.kernel.specials) {
    const std::string_view whole = special.name, name = whole.substr(0, whole.find('.'));
    const int axis = name == whole ? 0 : whole.back() - 'x';
    const std::optional<u64> shared = of_warp(name, axis, warp, launch, first_block);
    for (u32 lane = 0; lane < kWarpSize; ++lane) {
      warp[special.reg][lane] =
          shared ? *shared + special.offset : of_lane(name, axis, warp, launch, lane);
    }
  }
}

}  // namespace gpusim
