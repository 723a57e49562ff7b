// How the tensor cores of the RTX 50 and PRO series multiply a tile: each warp its 16 rows, from
// registers. Promoted products take the block-scaled instruction too, with scales of one, since
// GeForce cards run the plain one at half the rate.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "cuda/gemm/pipeline.cuh"

namespace blockfp8::cuda::gemm {

struct Sm120 {
  static constexpr int kSharedBytes = 100 << 10, kTokenWarps = 2;
  static constexpr int kLoaderRegisters = 88, kMathRegisters = 208;
  static constexpr bool kMulticasts = false, kStagesResults = false;
  static constexpr int kGatedFeatures = 128;

  template <int kColumns, int kStages, Scaling kScaling>
  class Engine;

  __device__ static int first_row(int warp) { return 16 * warp; }
};

template <int kColumns, int kStages, Scaling kScaling>
class Sm120::Engine : public SelfIssuing {
  static constexpr bool kIsNative = kScaling != Scaling::kPromoted;
  static constexpr int kSteps = kGroup / kInstructionDepth;
  static constexpr uint32_t kOne = 127;  // as an exponent

 public:
  using SelfIssuing::SelfIssuing;

  template <class Stages, class Sides>
  __device__ void accumulate(float (&totals)[kColumns / 2], Stages& stages, const Sides& sides,
                             int groups, int warp) {
    const int lane = lane_index(), row = first_row(warp) + lane / 4;
#pragma unroll 1
    for (int group = 0; group < groups; ++group, stages.advance()) {
      stages.wait();
      uint4 rows[kSteps];
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        rows[k] =
            load(stages.codes(), Sides::kRows + first_row(warp) + lane % 16, 2 * k + lane / 16);
      }
      // Of each four lanes, the first gives the scale of `row`, the second that of the row eight
      // below, and the first that of a column.
      const uint32_t row_exponent =
          kIsNative ? exponents_of(sides.row_scale(stages.index(), row + lane % 2 * 8)) : kOne;
      const auto scale = sides.scales(stages.index(), row);
#pragma unroll
      for (int column = 0; column < kColumns; column += 8) {
        const uint32_t column_exponent =
            kIsNative ? exponents_of(sides.column_scale(stages.index(), column, lane / 4)) : kOne;
        float product[4] = {};
        float* sums = kIsNative ? totals + column / 2 : product;
#pragma unroll
        for (int k = 0; k < kSteps; k += 2) {
          const uint4 b =
              load(stages.codes(), Sides::kColumns + column + lane % 8, 2 * k + lane / 8);
          multiply(sums, rows[k], b.x, b.y, row_exponent, column_exponent, k);
          multiply(sums, rows[k + 1], b.z, b.w, row_exponent, column_exponent, k + 1);
        }
#pragma unroll
        for (int i = 0; i < 4 && !kIsNative; ++i)
          totals[column / 2 + i] += product[i] * scale(column / 2 + i);
      }
      fence_async_proxy();  // else TMA could overwrite the stage before the last loads
      stages.release();
    }
  }

 private:
  // Each lane names one row's chunk of four matrices, each of eight rows.
  __device__ static uint4 load(uint8_t (*codes)[kGroup], int row, int chunk) {
    uint4 words;
    cute::SM75_U32x4_LDSM_N::copy(*swizzled<cute::uint128_t>(codes, row, chunk), words.x, words.y,
                                  words.z, words.w);
    return words;
  }

  __device__ static void multiply(float* sums, uint4 a, uint32_t b0, uint32_t b1,
                                  uint32_t row_exponent, uint32_t column_exponent, int step) {
    const uint16_t byte = exponent_byte<kScaling>(step * kInstructionDepth);
    asm volatile(
        "mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.e4m3.e4m3."
        "f32.ue8m0 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, {%10}, {%12, 0}, {%11}, "
        "{%12, 0};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1), "r"(row_exponent),
          "r"(column_exponent), "h"(byte));
  }
};

using Arch = Sm120;

}  // namespace blockfp8::cuda::gemm
