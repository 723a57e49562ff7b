// Copies a tile's quantized tokens into a stage, from wherever their rows lie. Rows past the end of
// a tile keep what they held: no other row's result depends on them.
#pragma once

#include "cuda/gemm/schedule.cuh"

namespace blockfp8::cuda::gemm {

// The input's rows that one of kCopiers threads copies: `first`, and every kCopiers after it.
template <int kTokens, int kCopiers>
class SourceRows {
 public:
  __device__ SourceRows(const Schedule& schedule, const Tile& tile, int first) : first_(first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = first + i * kCopiers;
      sources_[i] = row < tile.rows ? schedule.source(tile, row) : -1;
    }
  }

  // Calls `visit(row of the tile, row of the input)`.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (sources_[i] >= 0) visit(first_ + i * kCopiers, sources_[i]);
    }
  }

 private:
  static constexpr int kCount = ceil_div(kTokens, kCopiers);

  int first_, sources_[kCount];
};

template <int kTokens, int kLoaders>
class GatherCodes {
 public:
  __device__ GatherCodes(const Schedule& schedule, const Tile& tile, int thread)
      : chunk_(thread % kChunksPerRow), rows_(schedule, tile, thread / kChunksPerRow) {}

  __device__ void copy(const Tokens& tokens, int group, uint8_t (*stage)[kGroup]) const {
    const uint8_t* column =
        static_cast<const uint8_t*>(tokens.x) + group * kGroup + chunk_ * kChunk;
    rows_.for_each([&](int row, int source) {
      copy_async(swizzled<uint4>(stage, row, chunk_),
                 reinterpret_cast<const uint4*>(column + uint64_t(uint32_t(source)) *
                                                             uint32_t(tokens.columns)));
    });
  }

 private:
  int chunk_;
  SourceRows<kTokens, kLoaders / kChunksPerRow> rows_;
};

template <int kTokens, int kLoaders>
struct GatherScales : SourceRows<kTokens, kLoaders> {
  using SourceRows<kTokens, kLoaders>::SourceRows;

  template <class Scale>
  __device__ void copy(const Tokens& tokens, int group, Scale* stage) const {
    const Scale* column = static_cast<const Scale*>(tokens.scales) + group * tokens.group_stride;
    this->for_each([&](int row, int source) {
      copy_async(stage + row, column + source * tokens.scale_row_stride);
    });
  }
};

// The scales of the block that holds a weight's row, one for each group. Rows past the end of the
// weight take the last block's.
__device__ __forceinline__ const float* block_scales(const Weights& weights, int expert, int row) {
  const int blocks = (weights.features + kGroup - 1) / kGroup;
  return weights.scales +
         (int64_t{expert} * blocks + min(row / kGroup, blocks - 1)) * weights.groups;
}

// Brings one group's MXFP8 words for up to `rows` rows of a weight. Returns the bytes to expect.
__device__ __forceinline__ int copy_exponents(const Weights& weights, int expert, int group,
                                              int first_row, int rows, uint32_t* stage,
                                              Barrier& full) {
  const int bytes = sizeof(uint32_t) * min(rows, weights.features - first_row);
  if (bytes <= 0) return 0;
  const float* words =
      weights.scales + (int64_t{expert} * weights.groups + group) * weights.features + first_row;
  // CuTe's own addresses the cluster's memory, which on sm120 takes a call and so bars setmaxnreg.
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          cute::cast_smem_ptr_to_uint(stage)),
      "l"(words), "r"(bytes), "r"(full.address())
      : "memory");
  return bytes;
}

__device__ __forceinline__ const float* channel_scales(const Weights& weights, int expert) {
  return weights.scales + int64_t{expert} * weights.features;
}

}  // namespace blockfp8::cuda::gemm
