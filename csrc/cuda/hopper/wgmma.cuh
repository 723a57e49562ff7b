// A warp group's product of one group: 64 rows by kColumns rows, each of 128 codes.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <cute/arch/util.hpp>
#include <utility>

#include "format.h"

namespace blockfp8::cuda::hopper {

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

// Rows of 128 codes in shared memory, in the 128-byte swizzle.
class Matrix {
 public:
  // By a whole warp. The shuffle shows the compiler that every lane has the same address, so that
  // it keeps the descriptors in the uniform registers from which wgmma reads them.
  __device__ explicit Matrix(const void* first_row)
      : start_(__shfl_sync(~0u, (cute::cast_smem_ptr_to_uint(first_row) & kOwnBlock) / kUnit, 0)) {}

  __device__ Matrix from_row(int row) const { return Matrix(start_ + row * (kGroup / kUnit)); }

  __device__ uint64_t descriptor(int column) const {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.stride_byte_offset_ = 8 * kGroup / kUnit;
    descriptor.bitfield.layout_type_ = uint8_t(gmma::LayoutType::B128);
    descriptor.reg32_[0] = start_ + column / kUnit;
    return descriptor;
  }

 private:
  static constexpr uint32_t kUnit = 16;  // bytes, of a descriptor's addresses and strides
  static constexpr uint32_t kOwnBlock = (1 << 18) - 1;  // higher bits hold the rank in the cluster

  __device__ explicit Matrix(uint32_t start) : start_(start) {}

  uint32_t start_;
};

// Of every eight columns, a thread holds two neighbours, at 2 * (lane % 4), in two rows: lane / 4
// of its warp's 16, and eight below that. Sum i is in row i / 2 % 2 and in column i % 2 of those.
template <int kColumns>
struct Product {
  static constexpr int kSums = kColumns / 2;

  float sums[kSums];

  // Returns once the tensor cores have finished with both operands.
  __device__ void multiply(Matrix rows, Matrix columns) {
    constexpr int kDepth = 32;  // of one instruction
    pin_registers();
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kGroup; k += kDepth) {
      issue(rows.descriptor(k), columns.descriptor(k),
            k ? gmma::ScaleOut::One : gmma::ScaleOut::Zero, std::make_index_sequence<kSums>{});
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    pin_registers();
  }

 private:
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

}  // namespace blockfp8::cuda::hopper
