// Chooses a row of the table from a problem's shape and the number of SMs, and from nothing else.
#pragma once

#include <initializer_list>

#include "cuda/gemm_table.h"

namespace blockfp8::cuda {

struct Gpu {
  Arch arch;
  int sm_count;
  bool batch_invariant;  // then one kernel serves every batch, so that sums keep their order
};

// The smallest tile that holds `tokens`, or else the widest.
constexpr int holding(Arch arch, Work work, int64_t tokens) {
  for (const Role role : {kNarrow, kMedium}) {
    const int index = find_gemm(arch, work, role);
    if (index != kNoGemm && tokens <= kGemms[index].tile_tokens) return index;
  }
  return find_gemm(arch, work, kWide);
}

constexpr int choose_dense(const Gpu& gpu, int64_t tokens, int64_t features, int64_t groups) {
  if (gpu.batch_invariant) return find_gemm(gpu.arch, kDense, kWide);
  const auto is_one_wave = [&](int index) {
    return index != kNoGemm && kGemms[index].tiles(tokens, features) <= gpu.sm_count;
  };
  const int whole = holding(gpu.arch, kDense, tokens);

  constexpr int kLeastGroupsToSplit = 16;  // CUTLASS gives an SM no fewer than eight
  const int stream_k = find_gemm(gpu.arch, kDense, kStreamK);
  const bool idles = 2 * kGemms[whole].tiles(tokens, features) < gpu.sm_count;
  if (idles && groups >= kLeastGroupsToSplit && is_one_wave(stream_k)) return stream_k;

  // While they fit in one wave, smaller tiles keep more SMs reading.
  for (const Role role : {kNarrow, kMedium}) {
    const int index = find_gemm(gpu.arch, kDense, role);
    if (index == whole || is_one_wave(index)) return index;
  }
  // Where no tile lies between the two, a wide one would be mostly padding.
  constexpr int kMostNarrowTokens = 64;
  const bool is_small = tokens <= kMostNarrowTokens;
  return find_gemm(gpu.arch, kDense, is_small ? kNarrow : kWide);
}

// For an average expert's tokens, with a third more for routing that is uneven.
constexpr int choose_grouped(const Gpu& gpu, int64_t routes, int64_t experts) {
  if (gpu.batch_invariant) return find_gemm(gpu.arch, kGrouped, kWide);
  return holding(gpu.arch, kGrouped, ceil_div(4 * routes, 3 * experts));
}

}  // namespace blockfp8::cuda
