// The GEMM for many tokens, which is bound by the tensor cores.
//
// Each warp group takes 64 of a tile's 128 tokens. While one scales and adds its product, the
// tensor cores work on the other's. A tile's weights come in two halves. A gated tile has the
// gate's rows in one and up's in the other. In a cluster of two, the blocks have different tokens,
// and each loads one half of the weights for both.
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90.hpp>

#include "cuda/hopper/gated.cuh"
#include "cuda/hopper/gather.cuh"
#include "cuda/hopper/launch.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace blockfp8::cuda::hopper {
namespace {

constexpr int kTokens = 128;

template <int kFeatures>
class Wide {
 public:
  static constexpr int kHalf = kFeatures / 2;
  static constexpr bool kCanGate = kHalf == kGroup;
  using Stages = Ring<kTokens, kFeatures, 6>;
  // The tile's result, on its way out. The padding spreads its rows over the banks.
  using Results = uint16_t[kTokens][kFeatures + 8];

  __device__ Wide(const Plan& plan, uint8_t* shared)
      : plan_(plan),
        p_(plan.problem),
        schedule_(plan, shared),
        ring_(*reinterpret_cast<Stages*>(shared)),
        results_(*reinterpret_cast<Results*>(shared + plan.epilogue_offset)) {}

  __device__ void run() {
    const int warp = warp_index();
    if (warp == kWeightWarp) {
      ring_.init(kLoaders + !gathers(), kMathWarps * blocks());
      if (lane_index() == 0) cute::prefetch_tma_descriptor(&plan_.weight_map);
    }
    schedule_.build();
    publish_barriers(blocks());

    if (warp >= kMathWarps) {
      cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
      if (warp == kWeightWarp) {
        // No kernel that may still run writes the weights, so these loads need not wait for one.
        if (cute::elect_one_sync()) load_weights();
      } else {
        wait_for_previous_kernel();
        load_tokens(threadIdx.x - 32 * kFirstTokenWarp);
      }
      asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
      cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
      wait_for_previous_kernel();
      multiply(warp);
      cute::tma_store_wait<0>();
    }
    sync_cluster(blocks());
  }

 private:
  static constexpr int kLoaders = 32 * kTokenWarps;
  static constexpr int kLoaderRegisters = 56, kMathRegisters = 224;
  // The sums of 256 features leave too few registers for their product in one piece.
  static constexpr int kPart = kFeatures == 256 ? kHalf : kFeatures;
  // Tiles begin at multiples of this, so no run of so many features lies in two blocks.
  static constexpr int kRun = 32;
  static constexpr auto kShared = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

  __device__ int blocks() const { return plan_.tiling.cluster; }
  __device__ bool is_gated() const { return kCanGate && p_.is_gated(); }
  // A linear layer's tokens lie together, and so TMA can bring their codes.
  __device__ bool gathers() const { return kCanGate && p_.routing.kind != Routing::kDense; }

  // The weight's row for a column of the tile.
  __device__ int feature(const Tile& tile, int column) const {
    if (!is_gated()) return tile.feature_tile * kFeatures + column;
    return tile.feature_tile * kHalf + column % kHalf + column / kHalf * p_.out_columns();
  }

  // Calls `visit` on this block's rows of each tile. There may be none.
  template <class Visit>
  __device__ void for_each_tile(Visit visit) const {
    schedule_.for_each_tile([&](Tile tile) {
      const int above = cute::block_rank_in_cluster() * kTokens;
      tile.first_row += above;
      tile.rows = min(tile.rows - above, kTokens);
      visit(tile);
    });
  }

  __device__ void load_weights() {
    Position at;
    for_each_tile([&](const Tile& tile) {
      const int halves[] = {feature(tile, 0), feature(tile, kHalf)};
      const float* first_scales = block_scales(p_.weights, tile.expert, halves[0]);
      const float* last_scales =
          block_scales(p_.weights, tile.expert, feature(tile, kFeatures - 1));
#pragma unroll 1
      for (int group = 0; group < p_.weights.groups; ++group, at.advance(plan_.stages)) {
        Barrier& full = ring_.full[at.stage];
        ring_.empty[at.stage].wait(at.parity ^ 1);
        full.arrive_expecting(kFeatures * kGroup);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          uint8_t* rows = ring_[at.stage].weights[half * kHalf];
          if (blocks() == 1) {
            cute::SM90_TMA_LOAD_3D::copy(&plan_.weight_map, full.for_tma(), kShared, rows,
                                         group * kGroup, halves[half], tile.expert);
          } else if (half == cute::block_rank_in_cluster()) {
            cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&plan_.weight_map, full.for_tma(), 0b11, kShared,
                                                   rows, group * kGroup, halves[half], tile.expert);
          }
        }
        if (!p_.weights.is_per_channel) {
          copy_async(ring_.weight_scales[at.stage], first_scales + group);
          copy_async(ring_.weight_scales[at.stage] + 1, last_scales + group);
        }
        full.arrive_after_copies();
      }
    });
  }

  __device__ void load_tokens(int thread) {
    Position at;
    for_each_tile([&](const Tile& tile) {
      const GatherCodes<kTokens, kLoaders> codes(schedule_, gathers() ? tile : Tile{}, thread);
      const GatherScales<kTokens, kLoaders> scales(schedule_, tile, thread);
#pragma unroll 1
      for (int group = 0; group < p_.weights.groups; ++group, at.advance(plan_.stages)) {
        Barrier& full = ring_.full[at.stage];
        ring_.empty[at.stage].wait(at.parity ^ 1);
        if (gathers()) {
          codes.copy(p_.tokens, group, ring_[at.stage].tokens);
        } else if (thread == 0) {
          full.arrive_expecting(kTokens * kGroup);
          cute::SM90_TMA_LOAD_3D::copy(&plan_.token_map, full.for_tma(), kShared,
                                       ring_[at.stage].tokens, group * kGroup, tile.first_row, 0);
        }
        scales.copy(p_.tokens, group, ring_.token_scales[at.stage]);
        full.arrive_after_copies();
      }
    });
  }

  __device__ void multiply(int warp) {
    const int row = warp * 16 + lane_index() / 4;
    Position at;
    for_each_tile([&](const Tile& tile) {
      // The columns before this one lie in the tile's first block of weights.
      const int boundary = kFeatures % kGroup ? kGroup - feature(tile, 0) % kGroup : kGroup;
      float totals[kFeatures / 2] = {};
#pragma unroll 1
      for (int group = 0; group < p_.weights.groups; ++group, at.advance(plan_.stages)) {
        const Matrix weights(&ring_[at.stage]),
            tokens = weights.from_row(kFeatures + warp / 4 * 64);
        ring_.full[at.stage].wait(at.parity);
        const float* token_scales = ring_.token_scales[at.stage];
        const float* weight_scales = ring_.weight_scales[at.stage];
        const float2 first{token_scales[row] * weight_scales[0],
                           token_scales[row + 8] * weight_scales[0]};
        const float2 last{token_scales[row] * weight_scales[1],
                          token_scales[row + 8] * weight_scales[1]};
#pragma unroll
        for (int part = 0; part < kFeatures; part += kPart) {
          Product<kPart> product;
          product.multiply(tokens, weights.from_row(part));
          if (part + kPart == kFeatures) {
            __syncwarp();
            if (lane_index() < blocks()) ring_.empty[at.stage].arrive_at(lane_index());
          }
#pragma unroll
          for (int i = 0; i < kPart / 2; ++i) {
            const float2 scale = (part + 2 * i) / kRun * kRun < boundary ? first : last;
            totals[part / 2 + i] += product.sums[i] * (i / 2 % 2 ? scale.y : scale.x);
          }
        }
      }
      if (p_.weights.is_per_channel) scale_channels(tile, totals);
      stage_results(warp, totals);
      if (is_gated()) {
        store_gated_rows(tile, warp);
      } else {
        store_rows(tile, warp);
      }
    });
  }

  __device__ void scale_channels(const Tile& tile, float (&totals)[kFeatures / 2]) const {
    const float* scales = channel_scales(p_.weights, tile.expert) + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kFeatures / 2; i += 4) {
      const int first = min(feature(tile, 2 * i), p_.weights.features - 8);
      const float2 scale = *reinterpret_cast<const float2*>(scales + first);
      totals[i] *= scale.x, totals[i + 1] *= scale.y, totals[i + 2] *= scale.x,
          totals[i + 3] *= scale.y;
    }
  }

  // From here on, each warp has its own 16 rows and waits for no other.
  __device__ void stage_results(int warp, const float (&totals)[kFeatures / 2]) const {
    uint16_t* row = results_[warp * 16 + lane_index() % 16] + lane_index() / 16 * 8;
    const auto write = [&](Real real) {
#pragma unroll
      for (int i = 0; i < kFeatures / 2; i += 8) {
        const auto pair = [&](int j) { return pack(totals[i + j], totals[i + j + 1], real); };
        cute::SM90_U32x4_STSM_N::copy(pair(0), pair(2), pair(4), pair(6),
                                      *reinterpret_cast<cute::uint128_t*>(row + 2 * i));
      }
    };
    cute::tma_store_wait<0>();  // until the last tile's rows have been read
    __syncwarp();
    p_.real == Real::kFloat16 ? write(Real::kFloat16) : write(Real::kBFloat16);
    fence_for_async_readers();
    __syncwarp();
  }

  // A bulk copy takes each row to its route's place, while the next tile is multiplied.
  __device__ void store_rows(const Tile& tile, int warp) const {
    const int row = warp * 16 + lane_index(), first = feature(tile, 0);
    if (lane_index() >= 16 || row >= tile.rows) return;
    const int64_t place = int64_t{schedule_.route(tile, row)} * p_.weights.features + first;
    cute::SM90_BULK_COPY_S2G::copy(results_[row], static_cast<uint16_t*>(p_.out.rows) + place,
                                   sizeof(uint16_t) * min(kFeatures, p_.weights.features - first));
    cute::tma_store_arrive();
  }

  __device__ void store_gated_rows(const Tile& tile, int warp) const {
    const int column = lane_index() % WideSlice::kPerGroup * kSliceColumns;
    const int end = min(warp * 16 + 16, tile.rows);
#pragma unroll 1
    for (int row = warp * 16 + lane_index() / WideSlice::kPerGroup; row < end;
         row += 32 / WideSlice::kPerGroup) {
      const auto* gate = reinterpret_cast<const WideSlice::Reals*>(results_[row] + column);
      store_gated<kSliceColumns>(p_, schedule_.route(tile, row), feature(tile, column), gate[0],
                                 gate[kHalf / kSliceColumns]);
    }
  }

  const Plan& plan_;
  const Problem& p_;
  const Schedule schedule_;
  Stages& ring_;
  Results& results_;
};

template <int kFeatures>
__global__ void __launch_bounds__(kThreads, 1) wide_gemm(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) uint8_t shared[];
  Wide<kFeatures>(plan, shared).run();
}

template <int kFeatures>
void launch_with(const Problem& p, const Tiling& tiling, const Device& device) {
  using Kernel = Wide<kFeatures>;
  const bool is_dense = p.routing.kind == Routing::kDense;
  require(is_dense || (Kernel::kCanGate && tiling.cluster == 1),
          "that tiling is for linear layers only");
  const Needs needs{
      kTokens * tiling.cluster, kFeatures >> p.is_gated(),        Kernel::kHalf,
      is_dense ? kTokens : 0,   sizeof(typename Kernel::Results), /*blocks_per_sm=*/1};
  launch<typename Kernel::Stages>(wide_gemm<kFeatures>, p, tiling, needs, device);
}

}  // namespace

void launch_wide(const Problem& p, const Tiling& tiling, const Device& device) {
  require(p.tokens.scales, "a wide kernel takes quantized tokens");
  require(tiling.cluster == 1 || tiling.cluster == 2, "wide kernels run alone or in pairs");
  switch (tiling.tokens == kTokens ? tiling.features : 0) {
    case 64:
      return launch_with<64>(p, tiling, device);
    case 96:
      return launch_with<96>(p, tiling, device);
    case 128:
      return launch_with<128>(p, tiling, device);
    case 160:
      return launch_with<160>(p, tiling, device);
    case 192:
      return launch_with<192>(p, tiling, device);
    case 256:
      return launch_with<256>(p, tiling, device);
  }
  require(false, "no wide kernel has that tile");
}

}  // namespace blockfp8::cuda::hopper
