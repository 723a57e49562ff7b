// The GEMM for many tokens, which is bound by the tensor cores.
//
// A tile's weights come in two halves. In a cluster of two, the blocks have different tokens, and
// each loads one half for both. A gated tile has the gate's rows in one half and up's in the other,
// or where shared memory holds only 128 features, makes a pass for each.
#include "cuda/gemm/arch.cuh"
#include "cuda/gemm/gather.cuh"
#include "cuda/gemm/launch.cuh"
#include "cuda/gemm/wide_epilogue.cuh"

namespace blockfp8::cuda::gemm {
namespace {

constexpr int kTokens = kTileRows;

template <int kFeatures, Scaling kScaling>
class Wide {
 public:
  static constexpr int kHalf = kFeatures / 2;
  static constexpr bool kCanGate = kFeatures == Arch::kGatedFeatures;
  static constexpr int kMostStages =
      std::min<int>(8, Arch::kSharedBytes / sizeof(Stage<kTokens, kFeatures>));
  using Engine = Arch::Engine<kFeatures, kMostStages, kScaling>;
  using Stages = Ring<kTokens, kFeatures, kMostStages, kScaling, Engine>;
  using Epilogue = std::conditional_t<Arch::kStagesResults, StagedEpilogue<kFeatures>,
                                      DirectEpilogue<kSpanOf<kScaling>>>;

  __device__ Wide(const Plan& plan, uint8_t* shared)
      : plan_(plan),
        p_(plan.problem),
        schedule_(plan, shared),
        ring_(*reinterpret_cast<Stages*>(shared)) {}

  __device__ void run() {
    const int warp = warp_index();
    if (warp == kWeightWarp) {
      ring_.init(kLoaders + !gathers(), blocks());
      if (lane_index() == 0) cute::prefetch_tma_descriptor(&plan_.weight_map);
    }
    schedule_.build();
    publish_barriers(blocks());

    if (warp >= kMathWarps) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Arch::kLoaderRegisters));
      if (warp == kWeightWarp) {
        // No kernel that may still run writes the weights, so these loads need not wait for one.
        if (cute::elect_one_sync()) load_weights();
      } else {
        cudaGridDependencySynchronize();
        if (warp < kFirstTokenWarp + Arch::kTokenWarps) {
          load_tokens(threadIdx.x - 32 * kFirstTokenWarp);
        } else {
          issue_products();
        }
      }
      asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Arch::kMathRegisters));
      cudaGridDependencySynchronize();
      multiply(warp);
    }
    sync_cluster(blocks());
  }

 private:
  using Scale = ScaleOf<kScaling>;
  static constexpr bool kIsMx = kScaling == Scaling::kMx;
  static constexpr int kLoaders = 32 * Arch::kTokenWarps, kBlocks = Stages::kBlocks;
  static constexpr auto kShared = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

  __device__ int blocks() const { return Arch::kMulticasts ? plan_.tiling.cluster : 1; }
  __device__ bool is_gated() const { return kCanGate && p_.is_gated(); }
  __device__ int passes() const { return 1 + (is_gated() && kFeatures == kGroup); }
  // A linear layer's tokens lie together, and so TMA can bring their codes.
  __device__ bool gathers() const { return kCanGate && p_.routing.kind != Routing::kDense; }

  // The weight's row for a column of the tile. A second pass's columns follow the first one's.
  __device__ int feature(const Tile& tile, int column) const {
    if (!is_gated()) return tile.feature_tile * kFeatures + column;
    return tile.feature_tile * kGroup + column % kGroup + column / kGroup * p_.out_columns();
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
      for (int first = 0; first < passes() * kFeatures; first += kFeatures) {
        const int halves[] = {feature(tile, first), feature(tile, first + kHalf)};
        const float* of_blocks[kBlocks];
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          of_blocks[i] = block_scales(p_.weights, tile.expert, feature(tile, first + i * kGroup));
        }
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
              cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&plan_.weight_map, full.for_tma(), 0b11,
                                                     kShared, rows, group * kGroup, halves[half],
                                                     tile.expert);
            }
          }
          Scale* scales = ring_.weight_scales[at.stage];
          if constexpr (kIsMx) {
            const auto copy = [&](int half) {
              return copy_exponents(p_.weights, tile.expert, group, halves[half], kHalf,
                                    scales + half * kHalf, full);
            };
            full.arrive_expecting(copy(0) + copy(1));
          } else {
#pragma unroll
            for (int i = 0; i < kBlocks; ++i) {
              if (!p_.weights.is_per_channel) copy_async(scales + i, of_blocks[i] + group);
            }
            full.arrive_after_copies();
          }
        }
      }
    });
    // The other block's last releases may still be on their way, and must find this one alive.
    for (int i = 0; i < plan_.stages && blocks() > 1; ++i, at.advance(plan_.stages)) {
      ring_.empty[at.stage].wait(at.parity ^ 1);
    }
  }

  __device__ void load_tokens(int thread) {
    Position at;
    for_each_tile([&](const Tile& tile) {
      const GatherCodes<kTokens, kLoaders> codes(schedule_, gathers() ? tile : Tile{}, thread);
      const GatherScales<kTokens, kLoaders> scales(schedule_, tile, thread);
#pragma unroll 1
      for (int pass = 0; pass < passes(); ++pass) {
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
      }
    });
  }

  // The tokens are the tile's rows, and the weights its columns.
  struct Sides {
    static constexpr int kRows = kFeatures, kColumns = 0;  // where they begin in a stage

    const Stages& ring;
    int lead;  // the features of the tile's first block of weights that come before the tile

    __device__ bool reaches(int column, int block) const {
      // Tiles begin at multiples of this, so no run of so many columns lies in two blocks.
      constexpr int kRun = (kFeatures | kGroup) & -(kFeatures | kGroup);
      return column / kRun * kRun + lead >= block * kGroup;
    }
    __device__ Scale row_scale(int stage, int row) const { return ring.token_scales[stage][row]; }
    __device__ Scale column_scale(int stage, int first, int offset) const {
      return ring.weight_scales[stage][kIsMx ? first + offset : (lead + first + offset) / kGroup];
    }

    // Gives the scale of each of a thread's totals, also once the stage has been released.
    __device__ auto scales(int stage, int row) const {
      const float upper = row_scale(stage, row), lower = row_scale(stage, row + 8);
      struct {
        float2 at[kBlocks];
      } own;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        own.at[i] = {upper * ring.weight_scales[stage][i], lower * ring.weight_scales[stage][i]};
      }
      return [=](int i) {
        // A column lies in one of two blocks, whatever the lead.
        const int block = 2 * i / kGroup, next = min(block + 1, kBlocks - 1);
        const float2 scale = reaches(2 * i, next) ? own.at[next] : own.at[block];
        return i / 2 % 2 ? scale.y : scale.x;
      };
    }
  };

  __device__ Sides sides(const Tile& tile) const {
    return {ring_, kFeatures % kGroup ? feature(tile, 0) % kGroup : 0};
  }

  __device__ void issue_products() {
    if constexpr (Engine::kHasIssuer) {
      Engine engine(ring_.engine, kLastWarp);
      FullStages stages(ring_, plan_.stages, blocks());
      for_each_tile(
          [&](const Tile& tile) { engine.issue(stages, sides(tile), p_.weights.groups); });
      engine.finish(kLastWarp);
    }
  }

  __device__ void multiply(int warp) {
    Engine engine(ring_.engine, warp);
    // Not before the engine has its tensor memory, which the next kernel could take and wait with.
    cudaTriggerProgrammaticLaunchCompletion();
    FullStages stages(ring_, plan_.stages, blocks());
    uint8_t* results = reinterpret_cast<uint8_t*>(&ring_) + plan_.epilogue_offset;
    const Epilogue epilogue(p_, schedule_, results, Arch::first_row(warp));
    for_each_tile([&](const Tile& tile) {
      [[maybe_unused]] Slice<32>::Reals gate[2];
#pragma unroll 1
      for (int pass = 0; pass < passes(); ++pass) {
        float totals[kFeatures / 2] = {};
        engine.accumulate(totals, stages, sides(tile), p_.weights.groups, warp);
        if (p_.weights.is_per_channel) scale_channels(tile, pass * kFeatures, totals);
        if (passes() == 1) {
          epilogue.store(tile, feature(tile, 0), totals);
        } else if constexpr (kCanGate && kFeatures == kGroup) {
          if (pass == 0) {
            gate[0] = epilogue.round(totals, 0), gate[1] = epilogue.round(totals, 1);
          } else {
            epilogue.store_gated(tile, feature(tile, 0), gate, totals);
          }
        }
      }
    });
    epilogue.finish();
    engine.finish(warp);
  }

  __device__ void scale_channels(const Tile& tile, int first_column,
                                 float (&totals)[kFeatures / 2]) const {
    const float* scales = channel_scales(p_.weights, tile.expert) + lane_index() % 4 * 2;
    const int halves[] = {feature(tile, first_column), feature(tile, first_column + kHalf)};
#pragma unroll
    for (int i = 0; i < kFeatures / 2; i += 4) {
      const int first = min(halves[2 * i / kHalf] + 2 * i % kHalf, p_.weights.features - 8);
      const float2 scale = *reinterpret_cast<const float2*>(scales + first);
      totals[i] *= scale.x, totals[i + 1] *= scale.y, totals[i + 2] *= scale.x,
          totals[i + 3] *= scale.y;
    }
  }

  const Plan& plan_;
  const Problem& p_;
  const Schedule schedule_;
  Stages& ring_;
};

template <int kFeatures, Scaling kScaling>
__global__ void __launch_bounds__(kThreads, 1) wide_gemm(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) uint8_t shared[];
  Wide<kFeatures, kScaling>(plan, shared).run();
}

template <int kFeatures, Scaling kScaling>
void launch_with(const Problem& p, const Tiling& tiling, const Device& device) {
  using Kernel = Wide<kFeatures, kScaling>;
  const bool is_dense = p.routing.kind == Routing::kDense;
  require(is_dense || (Kernel::kCanGate && tiling.cluster == 1),
          "that tiling is for linear layers only");
  const Needs needs{
      kTokens * tiling.cluster, p.is_gated() ? kGroup : kFeatures, Kernel::kHalf,
      is_dense ? kTokens : 0,   Kernel::Epilogue::kSharedBytes,    /*blocks_per_sm=*/1};
  launch<Arch, typename Kernel::Stages>(wide_gemm<kFeatures, kScaling>, p, tiling, needs, device);
}

}  // namespace

template <>
void launch_wide<BLOCKFP8_SM>(const Problem& p, const Tiling& tiling, const Device& device) {
  require(p.tokens.scales && tiling.tokens == kTokens, "a wide tile has 128 quantized tokens");
  require(tiling.cluster == 1 || (tiling.cluster == 2 && Arch::kMulticasts),
          "wide kernels run alone, or in pairs where there is multicast");
  const auto launch = [&](auto features, auto scaling) {
    launch_with<features(), scaling()>(p, tiling, device);
  };
#if BLOCKFP8_SM == 120
  with_constants<true, 64, 80, 96, 112, 128>(tiling.features, tiling.scaling, launch);
#elif BLOCKFP8_SM == 100
  with_constants<true, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256>(tiling.features,
                                                                           tiling.scaling, launch);
#else
  with_constants<false, 64, 96, 128, 160, 192, 256>(tiling.features, tiling.scaling, launch);
#endif
}

}  // namespace blockfp8::cuda::gemm
