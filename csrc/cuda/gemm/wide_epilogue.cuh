// How a math warp's 16 rows of a wide tile leave it. No warp waits for another.
//
// `store` takes the totals of `first` and the features after it. Gated totals have the gate's 128
// and then up's, and `first` counts in the result.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/gemm/gated.cuh"
#include "cuda/gemm/schedule.cuh"

namespace blockfp8::cuda::gemm {

// Through shared memory, from which a bulk copy takes each row during the next tile. That spares
// Hopper's math warps, which the tensor cores wait for.
template <int kFeatures>
class StagedEpilogue {
 public:
  using Results = uint16_t[kTileRows][kFeatures + 8];  // the padding spreads rows over the banks
  static constexpr int kSharedBytes = sizeof(Results);

  __device__ StagedEpilogue(const Problem& p, const Schedule& schedule, uint8_t* shared, int top)
      : p_(p), schedule_(schedule), results_(*reinterpret_cast<Results*>(shared)), top_(top) {}

  __device__ void store(const Tile& tile, int first, const float (&totals)[kFeatures / 2]) const {
    stage(totals);
    if (kFeatures == 2 * kGroup && p_.is_gated()) return store_gated(tile, first);
    const int row = top_ + lane_index();
    if (lane_index() >= 16 || row >= tile.rows) return;
    const int64_t place = int64_t{schedule_.route(tile, row)} * p_.weights.features + first;
    cute::SM90_BULK_COPY_S2G::copy(results_[row], static_cast<uint16_t*>(p_.out.rows) + place,
                                   sizeof(uint16_t) * min(kFeatures, p_.weights.features - first));
    cute::tma_store_arrive();
  }

  // Until the copies have read their rows.
  __device__ void finish() const { cute::tma_store_wait<0>(); }

 private:
  __device__ void stage(const float (&totals)[kFeatures / 2]) const {
    uint16_t* row = results_[top_ + lane_index() % 16] + lane_index() / 16 * 8;
    const auto write = [&](Real real) {
#pragma unroll
      for (int i = 0; i < kFeatures / 2; i += 8) {
        const auto pair = [&](int j) { return pack(totals[i + j], totals[i + j + 1], real); };
        cute::SM90_U32x4_STSM_N::copy(pair(0), pair(2), pair(4), pair(6),
                                      *reinterpret_cast<cute::uint128_t*>(row + 2 * i));
      }
    };
    finish();
    __syncwarp();
    p_.real == Real::kFloat16 ? write(Real::kFloat16) : write(Real::kBFloat16);
    fence_async_proxy();
    __syncwarp();
  }

  __device__ void store_gated(const Tile& tile, int first) const {
    constexpr int kLanes = WideSlice::kPerGroup;
    const int column = lane_index() % kLanes * kSliceColumns, end = min(top_ + 16, tile.rows);
#pragma unroll 1
    for (int row = top_ + lane_index() / kLanes; row < end; row += 32 / kLanes) {
      const auto* gate = reinterpret_cast<const WideSlice::Reals*>(results_[row] + column);
      Gated<kSliceColumns, kGroup>(p_, gate[0], gate[kLanes])
          .store(p_, schedule_.route(tile, row), first + column);
    }
  }

  const Problem& p_;
  const Schedule& schedule_;
  Results& results_;
  const int top_;
};

// Straight from the registers, which leaves Blackwell's shared memory to the stages.
template <int kSpan>
class DirectEpilogue {
 public:
  static constexpr int kSharedBytes = 0;
  // A thread's 32 columns of one row of a group.
  using Reals = Slice<32>::Reals;

  __device__ DirectEpilogue(const Problem& p, const Schedule& schedule, uint8_t*, int top)
      : p_(p), schedule_(schedule), row_(top + lane_index() / 4) {}

  template <int kCount>
  __device__ void store(const Tile& tile, int first, const float (&totals)[kCount]) const {
    if constexpr (kCount == kGroup) {
      if (p_.is_gated()) {
        const Reals gate[] = {round(totals, 0), round(totals, 1)};
        return store_gated(tile, first, gate, totals + kGroup / 2);
      }
    }
    p_.real == Real::kFloat16 ? store_reals(tile, first, totals, Real::kFloat16)
                              : store_reals(tile, first, totals, Real::kBFloat16);
  }

  // Of one of the thread's two rows.
  __device__ Reals round(const float* totals, int half) const {
    Reals reals;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      reals.at[i] = pack(totals[4 * i + 2 * half], totals[4 * i + 2 * half + 1], p_.real);
    return reals;
  }

  __device__ void store_gated(const Tile& tile, int first, const Reals (&gate)[2],
                              const float* up_totals) const {
    Reals gates = gate[0], ups = round(up_totals, 0);
    const Reals lower_ups = round(up_totals, 1);
#pragma unroll 1
    for (int row = row_; row <= row_ + 8 && row < tile.rows;
         row += 8, gates = gate[1], ups = lower_ups) {
      const int route = schedule_.route(tile, row);
#pragma unroll
      for (int span = 0; span < kGroup / kSpan; ++span) {
        const Gated<kSpan / 4, kSpan> gated(p_, of_span(gates, span), of_span(ups, span));
        uint8_t* codes = gated.store_scale(p_, route, first + span * kSpan + lane_index() % 4 * 2);
#pragma unroll
        for (int i = 0; i < kSpan / 8; ++i)
          *reinterpret_cast<uint16_t*>(codes + 8 * i) = gated.codes.at[i / 2] >> i % 2 * 16;
      }
    }
    __syncwarp();
  }

  __device__ void finish() const {}

 private:
  __device__ static auto of_span(const Reals& reals, int span) {
    Words<kSpan / 8> part;
#pragma unroll
    for (int i = 0; i < kSpan / 8; ++i) part.at[i] = reals.at[span * kSpan / 8 + i];
    return part;
  }

  // Neighbouring lanes trade a pair, so that four of them write a whole sector of 32 bytes.
  template <int kCount>
  __device__ void store_reals(const Tile& tile, int first, const float (&totals)[kCount],
                              Real real) const {
    const bool is_odd = lane_index() % 2;
    first += 8 * is_odd + lane_index() % 4 / 2 * 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool is_used = row_ + 8 * half < tile.rows;
      const int64_t route = is_used ? schedule_.route(tile, row_ + 8 * half) : 0;
      uint16_t* row = static_cast<uint16_t*>(p_.out.rows) + route * p_.weights.features + first;
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 8) {
        const uint32_t left = pack(totals[i], totals[i + 1], real),
                       right = pack(totals[i + 4], totals[i + 5], real);
        const uint32_t other = __shfl_xor_sync(~0u, is_odd ? left : right, 1);
        const int column = i / 8 * 16;
        if (is_used && first + column < p_.weights.features) {
          *reinterpret_cast<uint2*>(row + column) =
              is_odd ? uint2{other, right} : uint2{left, other};
        }
      }
    }
  }

  const Problem& p_;
  const Schedule& schedule_;
  const int row_;
};

}  // namespace blockfp8::cuda::gemm
