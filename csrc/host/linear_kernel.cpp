// Dot products in register tiles. The weight is read where it lies, since an output head shares it
// with the embedding. Every tile adds in the same order, so no result depends on its batch.
#include "host/linear_kernel.h"

#include "host/simd.h"

namespace blockfp8::host {
namespace {

constexpr int kTileTokens = 5, kTileFeatures = kLanes == 16 ? 4 : 2;
constexpr int kRowsAhead = 4;
constexpr int kCacheLine = 64;
constexpr int kSpan = 1024;  // of the depth: a tile's tokens then stay in L1

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

float sum_by_halves(Floats x) {
  using Four = float __attribute__((vector_size(16)));
  Four four = load<Four>(&x);
#pragma GCC unroll 4
  for (int i = 4; i < kLanes; i += 4) four += load<Four>(reinterpret_cast<const float*>(&x) + i);
  four += __builtin_shufflevector(four, four, 2, 3, 2, 3);
  return four[0] + four[1];
}

template <typename T, int kTokens, int kFeatures>
void add_tile(const LinearBlock& block, int64_t token, int64_t feature, int64_t start) {
  const int64_t depth = block.depth, end = min(start + kSpan, depth);
  const float* x = block.x + token * depth;
  const T* weight = static_cast<const T*>(block.weight) + feature * depth;
  Floats sums[kTokens][kFeatures] = {};
  for (int64_t k = start; k < end; k += kDepthMultiple) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectorsPer16; ++v) {
      Floats weights[kFeatures];
#pragma GCC unroll 8
      for (int f = 0; f < kFeatures; ++f) weights[f] = widen(weight + f * depth + k, v);
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) {
        const Floats inputs = load(x + t * depth + k + v * kLanes);
#pragma GCC unroll 8
        for (int f = 0; f < kFeatures; ++f) sums[t][f] += inputs * weights[f];
      }
    }
    // The rows of a later tile are fetched in the order in which they lie.
    const char* ahead = reinterpret_cast<const char*>(weight + kRowsAhead * depth + k * kFeatures);
#pragma GCC unroll 8
    for (size_t i = 0; i < kFeatures * kDepthMultiple * sizeof(T); i += kCacheLine) {
      __builtin_prefetch(ahead + i);
    }
  }
#pragma GCC unroll 8
  for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 8
    for (int f = 0; f < kFeatures; ++f)
      block.sums[token + t][feature + f] += sum_by_halves(sums[t][f]);
  }
}

template <typename T, int kTokens = kTileTokens>
void add_tiles(const LinearBlock& block, int64_t token, int64_t first, int64_t end, int64_t start) {
  if constexpr (kTokens > 1) {
    if (token + kTokens > block.tokens) {
      return add_tiles<T, kTokens - 1>(block, token, first, end, start);
    }
  }
  for (; first + kTileFeatures <= end; first += kTileFeatures) {
    add_tile<T, kTokens, kTileFeatures>(block, token, first, start);
  }
  for (; first < end; ++first) add_tile<T, kTokens, 1>(block, token, first, start);
}

template <typename T>
void multiply(const LinearBlock& block) {
  std::memset(block.sums, 0, block.tokens * sizeof(*block.sums));
  // A weight that is used only once is best read straight through.
  const int64_t step = block.tokens <= kTileTokens ? kTileFeatures : kBlockFeatures;
  for (int64_t first = 0; first < block.features; first += step) {
    for (int64_t start = 0; start < block.depth; start += kSpan) {
      for (int64_t token = 0; token < block.tokens; token += kTileTokens) {
        add_tiles<T>(block, token, first, min(first + step, block.features), start);
      }
    }
  }
}

}  // namespace

#if defined(BLOCKFP8_AVX512)
void multiply_avx512(const LinearBlock& block) {
#elif defined(BLOCKFP8_AVX2)
void multiply_avx2(const LinearBlock& block) {
#else
void multiply_portable(const LinearBlock& block) {
#endif
  switch (block.element) {
    case Element::kBFloat16:
      return multiply<BFloat16Bits>(block);
    case Element::kFloat16:
      return multiply<Float16Bits>(block);
    case Element::kFloat32:
      return multiply<float>(block);
  }
}

}  // namespace blockfp8::host
