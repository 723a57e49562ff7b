// The ring of stages in shared memory, which loading warps fill and multiplying warps empty. A
// stage holds one group: 128 columns of a tile's weights and tokens, and their scales.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "format.h"

namespace blockfp8::cuda::hopper {

// Every kernel has three warp groups. Two multiply. Of the third, one warp loads the weights and
// three load the tokens.
constexpr int kWarpGroup = 128, kThreads = 3 * kWarpGroup;
constexpr int kMathWarps = 8, kWeightWarp = 8, kFirstTokenWarp = 9, kTokenWarps = 3;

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

  __device__ uint64_t* for_tma() { return &state_; }

 private:
  __device__ uint32_t address() const { return cute::cast_smem_ptr_to_uint(&state_); }
  __device__ uint32_t address_in(int rank) const { return cute::set_block_rank(address(), rank); }

  uint64_t state_;
};

template <int kTokens, int kFeatures>
struct alignas(1024) Stage {  // rows are in the 128-byte swizzle, which repeats every eight
  uint8_t weights[kFeatures][kGroup];
  uint8_t tokens[kTokens][kGroup];  // right after them, as further rows
};

// The start of a kernel's shared memory. The stages follow it, as many as fit.
template <int kTokens, int kFeatures, int kMostStages>
struct alignas(1024) Ring {
  static constexpr int kMost = kMostStages;
  static constexpr int kStageBytes = sizeof(Stage<kTokens, kFeatures>);

  alignas(16) float token_scales[kMostStages][kTokens];
  float weight_scales[kMostStages][2];  // a tile lies in two blocks at most
  Barrier full[kMostStages], empty[kMostStages];
  Barrier sums_written, sums_read;  // of a narrow kernel's epilogue

  __device__ Stage<kTokens, kFeatures>& operator[](int stage) {
    return reinterpret_cast<Stage<kTokens, kFeatures>*>(this + 1)[stage];
  }

  // By one warp. The thread that loads weights arrives twice: for their codes and their scales.
  __device__ void init(int token_arrivals, int releasing_warps) {
    if (const int stage = lane_index(); stage < kMostStages) {
      full[stage].init(2 + token_arrivals);
      empty[stage].init(releasing_warps);
      // Per-channel weights leave these as they are, and are scaled in the epilogue.
      weight_scales[stage][0] = weight_scales[stage][1] = 1.0f;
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

// What TMA or a tensor core reads next, after ordinary stores have written it.
__device__ __forceinline__ void fence_for_async_readers() {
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
  fence_for_async_readers();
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

}  // namespace blockfp8::cuda::hopper
