// The GEMM for few tokens, which is bound by reading the weights.
//
// The weights go on the tensor cores' long side, so a tile needs only 8 or 16 tokens. Where tiles
// are fewer than SMs, the blocks of a cluster split the depth, and add their parts in rank order
// through distributed shared memory. A gated tile makes two passes: the gate's rows, then up's.
#include "cuda/gemm/arch.cuh"
#include "cuda/gemm/gated.cuh"
#include "cuda/gemm/gather.cuh"
#include "cuda/gemm/launch.cuh"

namespace blockfp8::cuda::gemm {
namespace {

template <int kTokens, Scaling kScaling>
class Narrow {
 public:
  // A tile may have fewer features, so that more SMs get one. The rest of its stage is then
  // multiplied as it lies, and never stored.
  static constexpr int kFeatures = kTileRows;
  // With two, the next kernel can start beside this one, and fetch its weights.
  static constexpr int kBlocksPerSm = kTokens <= 32 && Arch::kSharedBytes > 200 << 10 ? 2 : 1;
  using Engine = Arch::Engine<kTokens, 8, kScaling>;
  using Stages = Ring<kTokens, kFeatures, 8, kScaling, Engine>;
  // One pass's sums, turned to have a row for each token. The padding spreads them over the banks.
  using Sums = float[kTokens][kFeatures + 4];

  __device__ Narrow(const Plan& plan, uint8_t* shared)
      : plan_(plan),
        p_(plan.problem),
        schedule_(plan, shared),
        ring_(*reinterpret_cast<Stages*>(shared)),
        sums_(reinterpret_cast<Sums*>(shared + plan.epilogue_offset)),
        rank_(cute::block_rank_in_cluster()),
        first_group_(rank_ * p_.weights.groups / splits()),
        end_group_((rank_ + 1) * p_.weights.groups / splits()) {}

  __device__ void run() {
    const int warp = warp_index();
    if (warp == kWeightWarp) {
      ring_.init(/*token_arrivals=*/32, /*sharers=*/1);
      if (lane_index() == 0) {
        cute::prefetch_tma_descriptor(&plan_.weight_map);
        ring_.sums_written.init(kMathWarps * splits());
        ring_.sums_read.init(kMathWarps * splits());
      }
    }
    schedule_.build();
    publish_barriers(splits());

    if (warp == kWeightWarp) {
      // No kernel that may still run writes the weights, so these loads need not wait for one.
      if (cute::elect_one_sync()) load_weights();
    } else {
      cudaGridDependencySynchronize();
      if (warp < kMathWarps) {
        multiply(warp);
      } else if (Engine::kHasIssuer && warp == kLastWarp) {
        issue_products();
      } else if (warp < kFirstTokenWarp + Arch::kTokenWarps) {
        p_.tokens.scales ? gather_tokens(warp - kFirstTokenWarp)
                         : quantize_tokens(warp - kFirstTokenWarp);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    sync_cluster(splits());
  }

 private:
  using Scale = ScaleOf<kScaling>;
  static constexpr bool kIsMx = kScaling == Scaling::kMx;
  static constexpr int kSpan = kSpanOf<kScaling>;

  __device__ int splits() const { return plan_.tiling.cluster; }
  __device__ int passes() const { return 1 + p_.is_gated(); }
  __device__ int first_feature(const Tile& tile, int pass) const {
    return tile.feature_tile * plan_.tiling.features + pass * p_.out_columns();
  }

  __device__ void load_weights() {
    constexpr auto kReadOnce = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);
    Position at;
    schedule_.for_each_tile([&](const Tile& tile) {
      for (int pass = 0; pass < passes(); ++pass) {
        const int feature = first_feature(tile, pass);
        [[maybe_unused]] const float* scales = block_scales(p_.weights, tile.expert, feature);
        for (int group = first_group_; group < end_group_; ++group, at.advance(plan_.stages)) {
          Barrier& full = ring_.full[at.stage];
          ring_.empty[at.stage].wait(at.parity ^ 1);
          full.arrive_expecting(plan_.tiling.features * kGroup);
          cute::SM90_TMA_LOAD_3D::copy(&plan_.weight_map, full.for_tma(), kReadOnce,
                                       ring_[at.stage].weights, group * kGroup, feature,
                                       tile.expert);
          if constexpr (kIsMx) {
            full.arrive_expecting(copy_exponents(p_.weights, tile.expert, group, feature,
                                                 plan_.tiling.features,
                                                 ring_.weight_scales[at.stage], full));
          } else {
            if (!p_.weights.is_per_channel)
              copy_async(ring_.weight_scales[at.stage], scales + group);
            full.arrive_after_copies();
          }
        }
      }
    });
  }

  // The token warps take the stages in turns, so that the latencies of their loads overlap.
  struct Turns {
    Position at;
    int stages_to_skip;
  };

  // Calls `fill(group, stage)` on this warp's stages of one tile, each once it is empty.
  template <class Fill>
  __device__ void take_turns(Turns& turns, Fill fill) {
    for (int pass = 0; pass < passes(); ++pass) {
      for (int group = first_group_; group < end_group_; ++group, turns.at.advance(plan_.stages)) {
        if (turns.stages_to_skip--) continue;
        turns.stages_to_skip = Arch::kTokenWarps - 1;
        ring_.empty[turns.at.stage].wait(turns.at.parity ^ 1);
        fill(group, turns.at.stage);
      }
    }
  }

  __device__ void gather_tokens(int token_warp) {
    Turns turns{{}, token_warp};
    schedule_.for_each_tile([&](const Tile& tile) {
      const GatherCodes<kTokens, 32> codes(schedule_, tile, lane_index());
      const GatherScales<kTokens, 32> scales(schedule_, tile, lane_index());
      take_turns(turns, [&](int group, int stage) {
        codes.copy(p_.tokens, group, ring_[stage].tokens);
        scales.copy(p_.tokens, group, ring_.token_scales[stage]);
        ring_.full[stage].arrive_after_copies();
      });
    });
  }

  // Each tile quantizes its tokens again. For a few, that costs less than a launch.
  __device__ void quantize_tokens(int token_warp) {
    const Tokens& tokens = p_.tokens;
    const int chunk = lane_index() % kChunksPerRow;
    Turns turns{{}, token_warp};
    schedule_.for_each_tile([&](const Tile& tile) {
      take_turns(turns, [&](int group, int stage) {
#pragma unroll 1
        for (int row = lane_index() / kChunksPerRow; row < tile.rows; row += 32 / kChunksPerRow) {
          Slice<kChunk> slice;
          slice.load(static_cast<const uint16_t*>(tokens.x) +
                         schedule_.source(tile, row) * tokens.row_stride,
                     group * kGroup + chunk * kChunk - tokens.lead, tokens.columns,
                     tokens.column_stride, p_.real);
          const float scale = slice.group_scale<kSpan>(p_.pow2);
          *swizzled<Slice<kChunk>::Codes>(ring_[stage].tokens, row, chunk) = slice.encode(scale);
          store_scale<kSpan>(ring_.token_scales[stage] + row, chunk * kChunk, scale);
        }
        fence_async_proxy();
        ring_.full[stage].arrive();
      });
    });
  }

  // The weights are the tile's rows, and the tokens its columns.
  struct Sides {
    static constexpr int kRows = 0, kColumns = kFeatures;  // where they begin in a stage

    const Stages& ring;

    __device__ Scale row_scale(int stage, int row) const {
      return ring.weight_scales[stage][kIsMx ? row : 0];
    }
    __device__ Scale column_scale(int stage, int first, int offset) const {
      return ring.token_scales[stage][first + offset];
    }

    // Gives the scale of each of a thread's totals, also once the stage has been released.
    __device__ auto scales(int stage, int row) const {
      struct {
        float at[kTokens / 4];
      } own;
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        own.at[i] =
            column_scale(stage, i / 2 * 8 + i % 2, lane_index() % 4 * 2) * row_scale(stage, row);
      }
      return [own](int i) { return own.at[i / 4 * 2 + i % 2]; };
    }
  };

  __device__ void issue_products() {
    if constexpr (Engine::kHasIssuer) {
      Engine engine(ring_.engine, kLastWarp);
      FullStages stages(ring_, plan_.stages, /*sharers=*/1);
      schedule_.for_each_tile([&](const Tile&) {
        for (int pass = 0; pass < passes(); ++pass)
          engine.issue(stages, Sides{ring_}, end_group_ - first_group_);
      });
      engine.finish(kLastWarp);
    }
  }

  __device__ void multiply(int warp) {
    const int feature = Arch::first_row(warp) + lane_index() / 4, token = lane_index() % 4 * 2;
    Engine engine(ring_.engine, warp);
    // Not before the engine has its tensor memory, which the next kernel could take and wait with.
    cudaTriggerProgrammaticLaunchCompletion();
    FullStages stages(ring_, plan_.stages, /*sharers=*/1);
    uint32_t tile_parity = 0;
    schedule_.for_each_tile([&](const Tile& tile) {
      for (int pass = 0; pass < passes(); ++pass) {
        float totals[kTokens / 2] = {};
        engine.accumulate(totals, stages, Sides{ring_}, end_group_ - first_group_, warp);
        ring_.sums_read.wait(tile_parity ^ 1);
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) {
          sums_[pass][i / 4 * 8 + token + i % 2][feature + i / 2 % 2 * 8] = totals[i];
        }
      }
      exchange_sums(tile_parity);
      store(tile, warp);
      __syncwarp();
      if (lane_index() < splits()) ring_.sums_read.arrive_at(lane_index());
      tile_parity ^= 1;
    });
    engine.finish(warp);
  }

  // A block on its own spares itself the cluster's memory fence.
  __device__ void exchange_sums(uint32_t parity) {
    __syncwarp();
    if (splits() == 1) {
      if (lane_index() == 0) ring_.sums_written.arrive();
      ring_.sums_written.wait(parity);
    } else {
      if (lane_index() < splits()) ring_.sums_written.publish_to(lane_index());
      ring_.sums_written.wait_for_published(parity);
    }
  }

  // A warp finishes one token at a time, four features to a lane. The cluster shares the tokens.
  __device__ void store(const Tile& tile, int warp) const {
    const int column = first_feature(tile, 0) + lane_index() * 4;
    if (lane_index() * 4 >= plan_.tiling.features || column >= p_.out_columns()) return;
#pragma unroll 1
    for (int row = warp * splits() + rank_; row < tile.rows; row += kMathWarps * splits()) {
      const int route = schedule_.route(tile, row);
      const Slice<4>::Reals result = add_parts(tile, 0, row);
      if (p_.is_gated()) {
        Gated<4, kSpan>(p_, result, add_parts(tile, 1, row)).store(p_, route, column);
      } else {
        uint16_t* target =
            static_cast<uint16_t*>(p_.out.rows) + int64_t{route} * p_.out_columns() + column;
        *reinterpret_cast<Slice<4>::Reals*>(target) = result;
      }
    }
  }

  __device__ Slice<4>::Reals add_parts(const Tile& tile, int pass, int row) const {
    const uint32_t place = cute::cast_smem_ptr_to_uint(&sums_[pass][row][lane_index() * 4]);
    float4 sum{};
#pragma unroll 1
    for (int first = 0; first < splits(); first += kPortableCluster) {
      float4 parts[kPortableCluster] = {};  // whose loads are in flight together
#pragma unroll
      for (int i = 0; i < kPortableCluster; ++i) {
        if (first + i == splits()) break;
        asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(parts[i].x), "=f"(parts[i].y), "=f"(parts[i].z), "=f"(parts[i].w)
                     : "r"(cute::set_block_rank(place, first + i))
                     : "memory");
      }
#pragma unroll
      for (const float4& part : parts)
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    if (p_.weights.is_per_channel) {
      const float* scales = channel_scales(p_.weights, tile.expert) + first_feature(tile, pass);
      const float4 scale = reinterpret_cast<const float4*>(scales)[lane_index()];
      sum = {sum.x * scale.x, sum.y * scale.y, sum.z * scale.z, sum.w * scale.w};
    }
    return {pack(sum.x, sum.y, p_.real), pack(sum.z, sum.w, p_.real)};
  }

  const Plan& plan_;
  const Problem& p_;
  const Schedule schedule_;
  Stages& ring_;
  Sums* const sums_;
  const int rank_, first_group_, end_group_;
};

template <int kTokens, Scaling kScaling>
__global__ void __launch_bounds__(kThreads, Narrow<kTokens, kScaling>::kBlocksPerSm)
    narrow_gemm(const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) uint8_t shared[];
  Narrow<kTokens, kScaling>(plan, shared).run();
}

template <int kTokens, Scaling kScaling>
void launch_with(const Problem& p, const Tiling& tiling, const Device& device) {
  using Kernel = Narrow<kTokens, kScaling>;
  const int sums_bytes = (1 + p.is_gated()) * sizeof(typename Kernel::Sums);
  const Needs needs{kTokens, tiling.features, tiling.features, 0, sums_bytes, Kernel::kBlocksPerSm};
  launch<Arch, typename Kernel::Stages>(narrow_gemm<kTokens, kScaling>, p, tiling, needs, device);
}

}  // namespace

template <>
void launch_narrow<BLOCKFP8_SM>(const Problem& p, const Tiling& tiling, const Device& device) {
  require(tiling.features >= 8 && kGroup % tiling.features == 0 &&
              (tiling.features == kGroup || !p.is_gated()),
          "a narrow tile must divide a block of features, and a gated one must be a whole block");
  require(1 <= tiling.cluster && tiling.cluster <= std::min(kLargestCluster, p.weights.groups),
          "the depth cannot be split so many ways");
  const auto launch = [&](auto tokens, auto scaling) {
    launch_with<tokens(), scaling()>(p, tiling, device);
  };
#if BLOCKFP8_SM == 100
  with_constants<true, 16, 32, 64>(tiling.tokens, tiling.scaling, launch);
#else
  with_constants<BLOCKFP8_SM != 90, 8, 16, 32, 64>(tiling.tokens, tiling.scaling, launch);
#endif
}

}  // namespace blockfp8::cuda::gemm
