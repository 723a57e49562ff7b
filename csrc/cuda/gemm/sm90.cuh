// How Hopper's tensor cores multiply a tile: each warp group its 64 rows, a group at a time. While
// one scales and adds its product, the tensor cores work on the other's.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <cute/arch/util.hpp>
#include <utility>

#include "cuda/gemm/pipeline.cuh"

namespace blockfp8::cuda::gemm {

namespace gmma = cute::SM90::GMMA;

template <int kColumns>
struct Instruction;
// clang-format off
template <> struct Instruction<8> : gmma::MMA_64x8x32_F32E4M3E4M3_SS_TN<> {};
template <> struct Instruction<16> : gmma::MMA_64x16x32_F32E4M3E4M3_SS_TN<> {};
template <> struct Instruction<32> : gmma::MMA_64x32x32_F32E4M3E4M3_SS_TN<> {};
template <> struct Instruction<64> : gmma::MMA_64x64x32_F32E4M3E4M3_SS_TN<> {};
template <> struct Instruction<96> : gmma::MMA_64x96x32_F32E4M3E4M3_SS_TN<> {};
template <> struct Instruction<128> : gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<> {};
template <> struct Instruction<160> : gmma::MMA_64x160x32_F32E4M3E4M3_SS_TN<> {};
template <> struct Instruction<192> : gmma::MMA_64x192x32_F32E4M3E4M3_SS_TN<> {};
// clang-format on

template <int kColumns>
struct Product {
  static constexpr int kSums = kColumns / 2;

  float sums[kSums];

  // Returns once the tensor cores have finished with both operands.
  __device__ void multiply(Matrix rows, Matrix columns) {
    pin_registers();
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kGroup; k += kInstructionDepth) {
      issue(descriptor(rows, k), descriptor(columns, k),
            k ? gmma::ScaleOut::One : gmma::ScaleOut::Zero, std::make_index_sequence<kSums>{});
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    pin_registers();
  }

 private:
  __device__ static uint64_t descriptor(Matrix matrix, int column) {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.stride_byte_offset_ = Matrix::kStride;
    descriptor.bitfield.layout_type_ = uint8_t(gmma::LayoutType::B128);
    descriptor.reg32_[0] = matrix.start(column);
    return descriptor;
  }

  template <size_t... kIndex>
  __device__ void issue(uint64_t a, uint64_t b, gmma::ScaleOut keeps_sums,
                        std::index_sequence<kIndex...>) {
    Instruction<kColumns>::fma(a, b, sums[kIndex]..., keeps_sums);
  }

  // Keeps the compiler from moving a use of the sums to where the tensor cores have them.
  __device__ void pin_registers() {
#pragma unroll
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
  }
};

struct Sm90 {
  static constexpr int kSharedBytes = 228 << 10, kTokenWarps = 3;
  static constexpr int kLoaderRegisters = 56, kMathRegisters = 224;
  static constexpr bool kMulticasts = true, kStagesResults = true;
  static constexpr int kGatedFeatures = 256;

  __device__ static int first_row(int warp) { return 16 * warp; }

  template <int kColumns, int kStages, Scaling kScaling>
  struct Engine : SelfIssuing {
    static_assert(kScaling == Scaling::kPromoted);
    // The totals of 256 columns leave too few registers for their product in one piece.
    static constexpr int kPart = kColumns == 256 ? 128 : kColumns;

    using SelfIssuing::SelfIssuing;

    template <class Stages, class Sides>
    __device__ void accumulate(float (&totals)[kColumns / 2], Stages& stages, const Sides& sides,
                               int groups, int warp) {
#pragma unroll 1
      for (int group = 0; group < groups; ++group, stages.advance()) {
        const Matrix stage(stages.codes());
        stages.wait();
        const auto scale = sides.scales(stages.index(), first_row(warp) + lane_index() / 4);
#pragma unroll
        for (int part = 0; part < kColumns; part += kPart) {
          Product<kPart> product;
          product.multiply(stage.from_row(Sides::kRows + warp / 4 * 64),
                           stage.from_row(Sides::kColumns + part));
          if (part + kPart == kColumns) stages.release();
#pragma unroll
          for (int i = 0; i < kPart / 2; ++i)
            totals[part / 2 + i] += product.sums[i] * scale(part / 2 + i);
        }
      }
    }
  };
};

using Arch = Sm90;

}  // namespace blockfp8::cuda::gemm
