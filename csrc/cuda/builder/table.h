// The kernels from CUTLASS's collective builders. CMake reads this table too, and compiles each row
// on its own.
#pragma once

#include <functional>
#include <iterator>

#include "cuda/launch.h"

namespace blockfp8::cuda::builder {

// A family of GPUs, by the major number of its compute capability.
enum Arch { kSm90 = 9, kSm100 = 10, kSm120 = 12 };
enum Work { kDense, kGrouped };  // grouped kernels have a problem for each expert
// Two warp groups share a tile or take turns; on sm100, one SM or a pair of them has a tile.
enum Schedule { kCooperative, kPingpong, kOneSm, kTwoSms };

struct GemmConfig {
  Arch arch;
  Work work;
  int tile_tokens, tile_features;
  int cluster_tokens, cluster_features;
  Schedule schedule;
};

// These are candidates beside the kernels of gemm/, for many tokens, where those may not be faster.
// clang-format off
constexpr GemmConfig kGemms[] = {
    {kSm90,  kDense,    64, 128, 1, 1, kPingpong},
    {kSm90,  kDense,   128, 128, 1, 2, kCooperative},
    {kSm90,  kGrouped, 128, 128, 1, 1, kCooperative},
    {kSm100, kDense,   256, 128, 2, 1, kTwoSms},
    {kSm100, kGrouped, 128, 128, 1, 1, kOneSm},
    {kSm120, kDense,   128, 128, 1, 1, kCooperative},
    {kSm120, kGrouped, 128, 128, 1, 1, kCooperative},
};
// clang-format on

constexpr int kGemmCount = std::size(kGemms);

// TMA writes output rows that are multiples of 16 bytes, and sm120 takes only whole blocks.
constexpr int feature_multiple(Arch arch) { return arch == kSm120 ? kGroup : 8; }

// out = activations @ weight^T. CUTLASS's extents are 32-bit and its offsets 64-bit.
struct DenseProblem {
  const uint8_t* codes;        // [tokens, depth]
  const float* scales;         // [depth / kGroup, scale_pitch(tokens)]
  const uint8_t* weight;       // [features, depth]
  const float* weight_scales;  // [ceil(features / kGroup), depth / kGroup]
  void* out;                   // [tokens, features], bfloat16
  int tokens, features, depth;
  int swizzle;             // how many rows of tiles run side by side, to share operands in L2
  bool follows_quantizer;  // ours, on the stream; then the GEMM may start while that runs
};

// Gives scratch memory that lasts until the launched kernels have run.
using Allocate = std::function<void*(int64_t bytes)>;

// `kIndex` is a row of the table. These throw if a launch fails.
template <int kIndex>
void launch_dense(const DenseProblem& problem, const Device& device, const Allocate& allocate);
template <int kIndex>
void launch_experts(const ExpertsProblem& problem, const Routes& routes, const Device& device,
                    const Allocate& allocate);

}  // namespace blockfp8::cuda::builder
