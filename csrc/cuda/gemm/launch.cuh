// The host's part: tensor maps, the layout of shared memory, and the size of the grid.
#pragma once

#include <cudaTypedefs.h>

#include <algorithm>
#include <limits>
#include <map>
#include <tuple>

#include "cuda/gemm/schedule.cuh"

namespace blockfp8::cuda::gemm {

inline void require(bool holds, const char* message) {
  if (!holds) throw std::runtime_error(message);
}

// Of codes [stack, rows, groups * kGroup], in boxes of one group. Rows past the end read as zeros.
inline CUtensorMap tensor_map(const void* codes, int stack, int rows, int groups, int box_rows) {
  // Through the runtime, so that the library loads on a machine with no driver.
  static const auto encode = [] {
    void* function = nullptr;
    check_launch("GEMM", cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function,
                                                          12000, cudaEnableDefault));
    require(function, "the driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t depth = cuuint64_t(groups) * kGroup;
  const cuuint64_t extents[] = {depth, cuuint64_t(rows), cuuint64_t(stack)};
  const cuuint64_t strides[] = {depth, depth * rows};
  const cuuint32_t box[] = {kGroup, cuuint32_t(box_rows), 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(codes), extents, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "the driver refused a tensor map");
  return map;
}

using Kernel = void (*)(Plan);

// How many clusters the GPU holds at once. Asking takes longer than a launch, so answers are kept.
inline int resident_clusters(Kernel kernel, const Device& device, int cluster, int shared_bytes,
                             int most_shared_bytes) {
  thread_local std::map<std::tuple<Kernel, int, int, int>, int> known;
  int& clusters = known[{kernel, device.index, cluster, shared_bytes}];
  if (clusters) return clusters;
  check_launch("GEMM", cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            most_shared_bytes));
  if (cluster > kPortableCluster) {
    check_launch("GEMM",
                 cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  }
  if (cluster == 1) {
    check_launch("GEMM", cudaOccupancyMaxActiveBlocksPerMultiprocessor(&clusters, kernel, kThreads,
                                                                       shared_bytes));
    clusters *= device.sm_count;
  } else {
    const DependentLaunch one(cluster, kThreads, device.stream, shared_bytes, cluster);
    cudaLaunchConfig_t only_cluster = one.config;
    only_cluster.attrs += 1, only_cluster.numAttrs = 1;
    check_launch("GEMM", cudaOccupancyMaxActiveClusters(&clusters, kernel, &only_cluster));
  }
  return clusters = std::max(clusters, 1);
}

// What a kernel asks of a launch.
struct Needs {
  int cluster_tokens, columns;          // of the result, in a cluster's tile
  int weight_box_rows, token_box_rows;  // the second is 0 where tokens are gathered
  int epilogue_bytes, blocks_per_sm;
};

template <class Arch, class Ring>
void launch(Kernel kernel, const Problem& p, const Tiling& tiling, const Needs& needs,
            const Device& device) {
  // An SM keeps 1 KB of its shared memory for each block.
  const int most_bytes = Arch::kSharedBytes / needs.blocks_per_sm - (1 << 10);
  const int schedule_bytes = Schedule::shared_bytes(p);
  const int free_bytes = most_bytes - sizeof(Ring) - needs.epilogue_bytes - schedule_bytes;
  Plan plan{{}, {}, p, tiling, needs.cluster_tokens, int(ceil_div(p.out_columns(), needs.columns))};
  plan.stages = std::min(free_bytes / Ring::kStageBytes, Ring::kMost);
  // With fewer, a token warp that skips stages could mistake one phase of a barrier for another.
  require(plan.stages >= Arch::kTokenWarps, "too few stages fit in shared memory");
  plan.epilogue_offset = sizeof(Ring) + plan.stages * Ring::kStageBytes;
  plan.schedule_offset = plan.epilogue_offset + needs.epilogue_bytes;
  const int shared_bytes = round_up(plan.schedule_offset + schedule_bytes, 1 << 10);

  // For the worst routing, in which each expert's last tile has a single row.
  const int64_t begun = std::min(p.weights.experts, p.out.routes);
  const int64_t tiles =
      (begun + (p.out.routes - begun) / needs.cluster_tokens) * plan.feature_tiles;
  require(tiles < std::numeric_limits<int>::max() / 2, "the problem has too many tiles");
  const int64_t clusters = std::min<int64_t>(
      tiles, resident_clusters(kernel, device, tiling.cluster, shared_bytes, most_bytes));

  const Weights& w = p.weights;
  plan.weight_map = tensor_map(w.codes, w.experts, w.features, w.groups, needs.weight_box_rows);
  if (needs.token_box_rows) {
    plan.token_map = tensor_map(p.tokens.x, 1, p.tokens.rows, w.groups, needs.token_box_rows);
  }
  DependentLaunch(clusters * tiling.cluster, kThreads, device.stream, shared_bytes, tiling.cluster)
      .run("GEMM", kernel, plan);
}

// Calls `launch(size, scaling)` with both as constants. The size must be one of kSizes.
template <bool kHasNative, int... kSizes, class Launch>
void with_constants(int size, Scaling scaling, Launch launch) {
  const auto try_size = [&](auto constant) {
    if (size != constant) return false;
    if (scaling == Scaling::kPromoted) {
      launch(constant, std::integral_constant<Scaling, Scaling::kPromoted>{});
    } else if constexpr (kHasNative) {
      scaling == Scaling::kMx
          ? launch(constant, std::integral_constant<Scaling, Scaling::kMx>{})
          : launch(constant, std::integral_constant<Scaling, Scaling::kNative>{});
    }
    return kHasNative || scaling == Scaling::kPromoted;
  };
  require((try_size(std::integral_constant<int, kSizes>{}) || ...),
          "this GPU has no kernel with that tile");
}

}  // namespace blockfp8::cuda::gemm
