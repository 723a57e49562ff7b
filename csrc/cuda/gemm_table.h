// Every CUTLASS kernel that is built, and the choice among them. Each row of the table gives a
// dense kernel and a grouped one, and CMake compiles each of those on its own.
#pragma once

#include <iterator>

#include "format.h"

namespace blockfp8::cuda {

// WGMMA takes 64 rows of its left operand at a time, so a few tokens are better on the right.
enum class Operands { kPlain, kSwapped };
// Two warp groups either share a tile, or take turns at tiles of their own.
enum class Schedule { kCooperative, kPingpong };

struct GemmConfig {
  const char* name;
  Operands operands;
  int tile_tokens, tile_features;
  int cluster_tokens, cluster_features;
  Schedule schedule;

  constexpr int64_t tiles(int64_t tokens, int64_t features) const {
    return ceil_div(tokens, tile_tokens) * ceil_div(features, tile_features);
  }
};

enum GemmIndex { kNarrow, kMedium, kWide };

// clang-format off
constexpr GemmConfig kGemms[] = {
    {"narrow", Operands::kSwapped,  16, 128, 1, 1, Schedule::kPingpong},
    {"medium", Operands::kPlain,    64, 128, 1, 1, Schedule::kPingpong},
    {"wide",   Operands::kPlain,   128, 128, 1, 2, Schedule::kCooperative},
};
// clang-format on

constexpr int kGemmCount = std::size(kGemms);

// The smallest tile that holds every token or needs only one wave, since it keeps most SMs reading.
constexpr int choose_gemm(int64_t tokens, int64_t features, int sm_count) {
  for (const int index : {kNarrow, kMedium}) {
    const GemmConfig& gemm = kGemms[index];
    if (tokens <= gemm.tile_tokens || gemm.tiles(tokens, features) <= sm_count) return index;
  }
  return kWide;
}

// The smallest tile that holds an average expert's tokens, with room for routing that is uneven.
constexpr int choose_grouped_gemm(int64_t routes, int64_t experts) {
  for (const int index : {kNarrow, kMedium}) {
    if (4 * routes <= 3 * kGemms[index].tile_tokens * experts) return index;
  }
  return kWide;
}

}  // namespace blockfp8::cuda
