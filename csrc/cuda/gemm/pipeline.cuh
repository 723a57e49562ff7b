// The ring of stages in shared memory, which loading warps fill and multiplying warps empty. A
// stage holds one group: 128 columns of a tile's weights and tokens, and their scales.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <numeric>

#include "cuda/gemm/problem.h"
#include "cuda/slices.cuh"

namespace blockfp8::cuda::gemm {

// Every kernel has three warp groups. Two are the math warps. Of the third, one warp loads the
// weights, two or three load the tokens, and on sm100 the last issues the products.
constexpr int kThreads = 3 * 128;
constexpr int kMathWarps = 8, kWeightWarp = 8, kFirstTokenWarp = 9, kLastWarp = 11;
constexpr int kTileRows = 16 * kMathWarps;  // a narrow tile's features, or a wide one's tokens
constexpr int kInstructionDepth = 32;

// Through a shuffle, so that the compiler knows it to be the same in every lane.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// An mbarrier. Unlike CUTLASS's, it also keeps the compiler from moving plain accesses past it.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ void wait(uint32_t parity) const {
    uint32_t is_done;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, "
          "0, p; }"
          : "=r"(is_done)
          : "r"(address()), "r"(parity)
          : "memory");
    } while (!is_done);
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // At the same barrier of another block. This publishes no writes to that block.
  __device__ void arrive_at(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank)) : "memory");
  }

  // After these two, the waiter sees what the other blocks wrote before they arrived.
  __device__ void publish_to(int rank) {
    asm volatile(
        "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank))
        : "memory");
  }
  __device__ void wait_for_published(uint32_t parity) const {
    uint32_t is_done;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
          "selp.b32 %0, 1, 0, p; }"
          : "=r"(is_done)
          : "r"(address()), "r"(parity)
          : "memory");
    } while (!is_done);
  }

  // The phase then also lasts until TMA has brought so many bytes.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's cp.async copies have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  __device__ uint32_t address() const { return cute::cast_smem_ptr_to_uint(&state_); }
  __device__ uint64_t* for_tma() { return &state_; }

 private:
  __device__ uint32_t address_in(int rank) const { return cute::set_block_rank(address(), rank); }

  uint64_t state_;
};

template <int kTokens, int kFeatures>
struct alignas(1024) Stage {  // rows are in the 128-byte swizzle, which repeats every eight
  uint8_t weights[kFeatures][kGroup];
  uint8_t tokens[kTokens][kGroup];  // right after them, as further rows
};

// The most blocks of scales that a tile of so many features lies in. Tiles lie side by side.
constexpr int blocks_under(int features) {
  return ceil_div(kGroup - std::gcd(features, kGroup) + features, kGroup);
}

// The start of a kernel's shared memory. The stages follow it, as many as fit.
template <int kTokens, int kFeatures, int kMostStages, Scaling kScaling, class Engine>
struct alignas(1024) Ring {
  static constexpr int kMost = kMostStages, kBlocks = blocks_under(kFeatures);
  static constexpr int kStageBytes = sizeof(Stage<kTokens, kFeatures>);

  alignas(16) ScaleOf<kScaling> token_scales[kMostStages][kTokens];
  // MXFP8 has a word for each row.
  ScaleOf<kScaling> weight_scales[kMostStages][kScaling == Scaling::kMx ? kFeatures : kBlocks];
  Barrier full[kMostStages], empty[kMostStages];
  Barrier sums_written, sums_read;  // of a narrow kernel's epilogue
  typename Engine::Shared engine;

  __device__ Stage<kTokens, kFeatures>& operator[](int stage) {
    return reinterpret_cast<Stage<kTokens, kFeatures>*>(this + 1)[stage];
  }

  // By one warp. The thread that loads weights arrives twice: for their codes and their scales.
  __device__ void init(int token_arrivals, int sharers) {
    if (lane_index() == 0) engine.init();
    if (const int stage = lane_index(); stage < kMostStages) {
      full[stage].init(2 + token_arrivals);
      empty[stage].init(Engine::kReleasers * sharers);
      // Per-channel weights leave these as they are, and are scaled in the epilogue.
      for (int block = 0; block < kBlocks; ++block) weight_scales[stage][block] = 1;
    }
  }
};

// A warp's place in the ring.
struct Position {
  int stage = 0;
  uint32_t parity = 0;  // of the phase in which the stage becomes full

  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// The stages as the warps that multiply take them. `sharers` are the blocks that load into each
// other's, and so must all have released one before it is filled again.
template <class Ring>
class FullStages {
 public:
  __device__ FullStages(Ring& ring, int count, int sharers)
      : ring_(ring), count_(count), sharers_(sharers) {}

  __device__ int index() const { return at_.stage; }
  __device__ int sharers() const { return sharers_; }
  __device__ auto codes() const { return &ring_[at_.stage].weights[0]; }
  __device__ Barrier& empty() const { return ring_.empty[at_.stage]; }

  __device__ void wait() const { ring_.full[at_.stage].wait(at_.parity); }
  __device__ void advance() { at_.advance(count_); }
  __device__ void release() const {
    __syncwarp();
    if (sharers_ == 1) {
      if (lane_index() == 0) empty().arrive();
    } else if (lane_index() < sharers_) {
      empty().arrive_at(lane_index());
    }
  }

 private:
  Ring& ring_;
  const int count_, sharers_;
  Position at_;
};

// An engine whose math warps issue their own products, and so need nothing more.
struct SelfIssuing {
  static constexpr bool kHasIssuer = false;
  static constexpr int kReleasers = kMathWarps;
  struct Shared {
    __device__ void init() {}
  };

  __device__ SelfIssuing(Shared&, int /*warp*/) {}
  __device__ void finish(int /*warp*/) {}
};

constexpr int kChunk = 16, kChunksPerRow = kGroup / kChunk;  // bytes that move together

// Where the 128-byte swizzle puts a chunk.
template <class Chunk>
__device__ __forceinline__ Chunk* swizzled(uint8_t (*rows)[kGroup], int row, int chunk) {
  return reinterpret_cast<Chunk*>(rows + row) + (chunk ^ (row & 7));
}

// Rows of a stage, as the descriptors of wgmma and tcgen05 count them: in chunks.
class Matrix {
 public:
  static constexpr int kStride = 8 * kChunksPerRow;  // from eight rows to the next eight

  // By a whole warp. The shuffle shows the compiler that every lane has the same address, so that
  // it keeps the descriptors in the uniform registers from which the tensor cores read them.
  __device__ explicit Matrix(const void* first_row)
      : start_(__shfl_sync(~0u, (cute::cast_smem_ptr_to_uint(first_row) & kOwnBlock) / kChunk, 0)) {
  }

  __device__ Matrix from_row(int row) const { return Matrix(start_ + row * kChunksPerRow); }
  __device__ uint32_t start(int column) const { return start_ + column / kChunk; }

 private:
  static constexpr uint32_t kOwnBlock = (1 << 18) - 1;  // higher bits hold the rank in the cluster

  __device__ explicit Matrix(uint32_t start) : start_(start) {}

  uint32_t start_;
};

// The word from which the tensor cores take a group's scales, and the byte for each instruction.
__device__ __forceinline__ uint32_t exponents_of(float scale) { return exponent_of(scale); }
__device__ __forceinline__ uint32_t exponents_of(uint32_t word) { return word; }
template <Scaling kScaling>
__device__ constexpr int exponent_byte(int column) {
  return column / kSpanOf<kScaling>;
}

// Orders ordinary loads and stores before what TMA or a tensor core does next.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// For every thread of the cluster. At the start it publishes the barriers. At the end it keeps a
// block's shared memory alive while the others may reach into it.
__device__ __forceinline__ void sync_cluster(int blocks) {
  __syncwarp();
  if (blocks == 1) return;
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

__device__ __forceinline__ void publish_barriers(int blocks) {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_async_proxy();
  __syncthreads();
  sync_cluster(blocks);
}

template <class T>
__device__ __forceinline__ void copy_async(T* to_shared, const T* from_global) {
  if constexpr (sizeof(T) == 16) {
    cute::SM80_CP_ASYNC_CACHEGLOBAL<T>::copy(*from_global, *to_shared);
  } else {
    cute::SM80_CP_ASYNC_CACHEALWAYS<T>::copy(*from_global, *to_shared);
  }
}

}  // namespace blockfp8::cuda::gemm
