// Every CUTLASS kernel. CMake reads this table too, and compiles each row on its own.
#pragma once

#include <iterator>

#include "format.h"

namespace blockfp8::cuda {

// A family of GPUs, by the major number of its compute capability.
enum Arch { kSm90 = 9, kSm100 = 10, kSm120 = 12 };
enum Work { kDense, kGrouped };  // grouped kernels have a problem for each expert
enum Role { kNarrow, kMedium, kWide, kStreamK };
// Tensor cores take many rows of their left operand at a time, so few tokens go on the right.
enum Operands { kPlain, kSwapped };
// Two warp groups share a tile or take turns; on sm100, one SM or a pair of them has a tile.
enum Schedule { kCooperative, kPingpong, kOneSm, kTwoSms };

struct GemmConfig {
  Arch arch;
  Work work;
  Role role;
  Operands operands;
  int tile_tokens, tile_features;
  int cluster_tokens, cluster_features;
  Schedule schedule;

  constexpr const char* name() const {
    constexpr const char* kNames[] = {"narrow", "medium", "wide", "stream-k"};
    return kNames[role];
  }
  constexpr int64_t tiles(int64_t tokens, int64_t features) const {
    return ceil_div(tokens, tile_tokens) * ceil_div(features, tile_features);
  }
};

// clang-format off
constexpr GemmConfig kGemms[] = {
    {kSm90,  kDense,   kNarrow,  kSwapped,  16, 128, 1, 1, kPingpong},
    {kSm90,  kDense,   kMedium,  kPlain,    64, 128, 1, 1, kPingpong},
    {kSm90,  kDense,   kWide,    kPlain,   128, 128, 1, 2, kCooperative},
    {kSm90,  kDense,   kStreamK, kSwapped,  32, 128, 1, 1, kCooperative},
    {kSm90,  kGrouped, kNarrow,  kSwapped,  16, 128, 1, 1, kPingpong},
    {kSm90,  kGrouped, kMedium,  kPlain,    64, 128, 1, 1, kPingpong},
    {kSm90,  kGrouped, kWide,    kPlain,   128, 128, 1, 1, kCooperative},
    {kSm100, kDense,   kNarrow,  kSwapped,  16, 128, 1, 1, kOneSm},
    {kSm100, kDense,   kWide,    kPlain,   256, 128, 2, 1, kTwoSms},
    {kSm100, kGrouped, kWide,    kPlain,   128, 128, 1, 1, kOneSm},
    {kSm120, kDense,   kNarrow,  kSwapped,  32, 128, 1, 1, kCooperative},
    {kSm120, kDense,   kWide,    kPlain,   128, 128, 1, 1, kCooperative},
    {kSm120, kGrouped, kWide,    kPlain,   128, 128, 1, 1, kCooperative},
};
// clang-format on

constexpr int kGemmCount = std::size(kGemms);
constexpr int kNoGemm = -1;

constexpr int find_gemm(Arch arch, Work work, Role role) {
  for (int index = 0; index < kGemmCount; ++index) {
    const GemmConfig& gemm = kGemms[index];
    if (gemm.arch == arch && gemm.work == work && gemm.role == role) return index;
  }
  return kNoGemm;
}

// TMA writes output rows that are multiples of 16 bytes, and sm120 takes only whole blocks.
constexpr int feature_multiple(Arch arch) { return arch == kSm120 ? kGroup : 8; }

}  // namespace blockfp8::cuda
