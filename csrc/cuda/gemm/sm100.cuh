// How B200's tensor cores multiply a tile. One warp issues the products, whose sums lie in tensor
// memory until the math warps take them, in the arrangement that wgmma gives.
//
// Promoted, each group is a product of its own, which the math warps scale and add. Natively, the
// tensor cores scale and add the whole depth, while the math warps store the tile before.
#pragma once

#include <algorithm>
#include <cute/arch/copy_sm100.hpp>
#include <cute/arch/mma_sm100_desc.hpp>
#include <cute/arch/tmem_allocator_sm100.hpp>

#include "cuda/gemm/pipeline.cuh"

namespace blockfp8::cuda::gemm {

struct Sm100 {
  static constexpr int kSharedBytes = 228 << 10, kTokenWarps = 2;
  static constexpr int kLoaderRegisters = 72, kMathRegisters = 216;
  static constexpr bool kMulticasts = true, kStagesResults = false;
  static constexpr int kGatedFeatures = 256;

  template <int kColumns, int kStages, Scaling kScaling>
  class Engine;

  // A warp reaches only its own quarter of tensor memory's 128 lanes.
  __device__ static int first_row(int warp) { return warp % 4 * 32 + warp / 4 * 16; }
};

template <int kColumns, int kStages, Scaling kScaling>
class Sm100::Engine {
  static constexpr bool kIsNative = kScaling != Scaling::kPromoted;
  // The columns of one product. Promotion has no registers for over 192 beside their totals.
  static constexpr int kPart = kColumns > 192 && !kIsNative ? kColumns / 2 : kColumns;
  // A set of scales is a word for each of 128 rows, and takes four columns of tensor memory.
  static constexpr int kScaleSets = kIsNative ? 1 + ceil_div(kColumns, 128) : 0;
  static constexpr int kBuffers = std::min(kIsNative ? 2 : 4, (512 - 4 * kScaleSets) / kPart);
  static constexpr int kUsed = kBuffers * kPart + 4 * kScaleSets;
  static constexpr int kAllocated = kUsed <= 64    ? 64
                                    : kUsed <= 128 ? 128
                                    : kUsed <= 256 ? 256
                                                   : 512;

 public:
  static constexpr bool kHasIssuer = true;
  static constexpr int kReleasers = kIsNative ? 1 : kMathWarps;

  struct Shared {
    alignas(128) uint32_t exponents[kIsNative ? kStages : 1][kIsNative ? 128 * kScaleSets : 1];
    Barrier sums_full[kBuffers], sums_empty[kBuffers];
    uint32_t tensor_memory;

    __device__ void init() {
      for (int buffer = 0; buffer < kBuffers; ++buffer) {
        sums_full[buffer].init(1);
        sums_empty[buffer].init(kMathWarps);
      }
    }
  };

  // By the math warps and the issuing warp, as is `finish`.
  __device__ Engine(Shared& shared, int warp) : shared_(shared) {
    if (warp == kLastWarp) {
      cute::TMEM::Allocator1Sm allocator;
      allocator.allocate(kAllocated, &shared.tensor_memory);
      allocator.release_allocation_lock();
    }
    meet();
    memory_ = shared.tensor_memory;
  }

  __device__ void finish(int warp) {
    meet();
    if (warp == kLastWarp) cute::TMEM::Allocator1Sm().free(memory_, kAllocated);
  }

  template <class Stages, class Sides>
  __device__ void issue(Stages& stages, const Sides& sides, int groups) {
#pragma unroll 1
    for (int group = 0; group < groups; ++group, stages.advance()) {
      const Matrix stage(stages.codes());
      stages.wait();
      if constexpr (kIsNative) write_exponents(sides, stages.index());
#pragma unroll
      for (int part = 0; part < kColumns; part += kPart) {
        const bool begins = !kIsNative || group == 0, ends = !kIsNative || group == groups - 1;
        if (begins) shared_.sums_empty[buffer_.stage].wait(buffer_.parity ^ 1);
        fence_after_wait();
        if (cute::elect_one_sync()) {
          if constexpr (kIsNative) copy_exponents(stages.index());
          multiply(stage.from_row(Sides::kRows), stage.from_row(Sides::kColumns + part), !begins);
          if constexpr (kIsNative) commit(stages.empty(), stages.sharers());
          if (ends) commit(shared_.sums_full[buffer_.stage], 1);
        }
        __syncwarp();
        if (ends) buffer_.advance(kBuffers);
      }
    }
  }

  template <class Stages, class Sides>
  __device__ void accumulate(float (&totals)[kColumns / 2], Stages& stages, const Sides& sides,
                             int groups, int warp) {
    if constexpr (kIsNative) {
      take_sums(totals, warp);
    } else {
#pragma unroll 1
      for (int group = 0; group < groups; ++group, stages.advance()) {
        stages.wait();
        const auto scale = sides.scales(stages.index(), first_row(warp) + lane_index() / 4);
#pragma unroll
        for (int part = 0; part < kColumns / 2; part += kPart / 2) {
          float sums[kPart / 2];
          take_sums(sums, warp);
          if (part + kPart / 2 == kColumns / 2) stages.release();
#pragma unroll
          for (int i = 0; i < kPart / 2; ++i) totals[part + i] += sums[i] * scale(part + i);
        }
      }
    }
  }

 private:
  __device__ static void fence_before_signal() {
    asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
  }
  __device__ static void fence_after_wait() {
    asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
  }

  __device__ static void meet() {
    fence_before_signal();
    __syncwarp();
    asm volatile("bar.sync 1, %0;" ::"n"(32 * (kMathWarps + 1)) : "memory");
    fence_after_wait();
  }

  __device__ uint32_t sums_address() const { return memory_ + buffer_.stage * kPart; }
  __device__ uint32_t scales_address(int set) const { return memory_ + kBuffers * kPart + 4 * set; }

  // Rows 32 apart lie side by side.
  template <class Sides>
  __device__ void write_exponents(const Sides& sides, int stage) {
#pragma unroll
    for (int set = 0; set < kScaleSets; ++set) {
      const auto word = [&](int run) -> uint32_t {
        if (set == 0) return exponents_of(sides.row_scale(stage, 32 * run + lane_index()));
        const int first = 128 * (set - 1) + 32 * run;
        const bool is_used = first + lane_index() < kColumns;
        return is_used ? exponents_of(sides.column_scale(stage, first, lane_index())) : 0;
      };
      reinterpret_cast<uint4*>(shared_.exponents[stage] + 128 * set)[lane_index()] = {
          word(0), word(1), word(2), word(3)};
    }
    fence_async_proxy();
    __syncwarp();
  }

  // The tensor cores run copies and products in the order of their issue.
  __device__ void copy_exponents(int stage) const {
#pragma unroll
    for (int set = 0; set < kScaleSets; ++set) {
      cute::UMMA::SmemDescriptor source;
      source.start_address_ =
          cute::cast_smem_ptr_to_uint(shared_.exponents[stage] + 128 * set) >> 4;
      source.stride_byte_offset_ = 8;  // eight rows of 16 bytes, with no swizzle
      source.version_ = 1;
      cute::SM100::TMEM::UTCCP::SM100_UTCCP_4x32dp128bit_1cta::copy(source, scales_address(set));
    }
  }

  __device__ static uint64_t descriptor(Matrix matrix, int column) {
    cute::UMMA::SmemDescriptor descriptor;
    descriptor.stride_byte_offset_ = Matrix::kStride;
    descriptor.version_ = 1;
    descriptor.layout_type_ = uint8_t(cute::UMMA::LayoutType::SWIZZLE_128B);
    descriptor.lo = matrix.start(column);
    return descriptor;
  }

  // Fields that stay zero say that both operands are e4m3, in rows along the depth.
  __device__ void multiply(Matrix rows, Matrix columns, bool adds) const {
    std::conditional_t<kIsNative, cute::UMMA::InstrDescriptorBlockScaled,
                       cute::UMMA::InstrDescriptor>
        format{};
    format.m_dim_ = 128 / 16;
    format.n_dim_ = kPart / 8;
#pragma unroll
    for (int k = 0; k < kGroup; k += kInstructionDepth, adds = true) {
      const uint64_t a = descriptor(rows, k), b = descriptor(columns, k);
      if constexpr (kIsNative) {
        format.a_sf_id_ = format.b_sf_id_ = exponent_byte<kScaling>(k);
        format.scale_format_ = uint8_t(cute::UMMA::ScaleFormat::UE8M0);
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %4, 0;"
            "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [%0], %1, %2, %3, [%5], [%6], p; "
            "}" ::"r"(sums_address()),
            "l"(a), "l"(b), "r"(format.desc_), "r"(int(adds)), "r"(scales_address(0)),
            "r"(scales_address(1)));
      } else {
        format.c_format_ = uint8_t(cute::UMMA::CFormat::F32);
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %4, 0;"
            "tcgen05.mma.cta_group::1.kind::f8f6f4 [%0], %1, %2, %3, p; }" ::"r"(sums_address()),
            "l"(a), "l"(b), "r"(format.desc_), "r"(int(adds)));
      }
    }
  }

  // The barrier gets an arrival, in each of the blocks, once the products so far have finished.
  __device__ static void commit(Barrier& barrier, int blocks) {
    if (blocks == 1) {
      asm volatile(
          "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
              barrier.address())
          : "memory");
    } else {
      asm volatile(
          "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.multicast::cluster."
          "b64 [%0], %1;" ::"r"(barrier.address()),
          "h"(uint16_t(0b11))
          : "memory");
    }
  }

  __device__ void take_sums(float (&sums)[kPart / 2], int warp) {
    shared_.sums_full[buffer_.stage].wait(buffer_.parity);
    fence_after_wait();
    __syncwarp();
    uint32_t bits[kPart / 2];
#pragma unroll
    for (int i = 0; i < kPart / 2; i += 8) {
      cute::SM100::TMEM::LOAD::SM100_TMEM_LOAD_16dp256b2x::copy(
          sums_address() + (first_row(warp) << 16) + 2 * i, bits[i], bits[i + 1], bits[i + 2],
          bits[i + 3], bits[i + 4], bits[i + 5], bits[i + 6], bits[i + 7]);
    }
    asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < kPart / 2; ++i) {
      asm volatile("" : "+r"(bits[i]));  // so that no use moves above the wait
      sums[i] = bit_cast<float>(bits[i]);
    }
    fence_before_signal();
    if (lane_index() == 0) shared_.sums_empty[buffer_.stage].arrive();
    buffer_.advance(kBuffers);
  }

  Shared& shared_;
  uint32_t memory_;
  Position buffer_;
};

using Arch = Sm100;

}  // namespace blockfp8::cuda::gemm
