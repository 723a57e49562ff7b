// What our own GEMM kernels are asked to do. One GEMM serves a linear layer and either projection
// of a layer of experts: out[route] = x[route / routes_per_row] @ weight[its expert]^T.
#pragma once

#include <type_traits>

#include "cuda/launch.h"

namespace blockfp8::cuda::gemm {

constexpr int kMostExperts = 1024;        // on one rank
constexpr int kMostUnsortedRoutes = 512;  // that each thread block sorts for itself
// Every GPU takes a cluster of the first size. One with whole GPCs takes the second.
constexpr int kPortableCluster = 8, kLargestCluster = 16;

// Either codes with their scales, or real values, which the narrow kernels quantize as they load.
struct Tokens {
  const void* x;       // [rows, columns]; codes are contiguous, and whole groups
  const void* scales;  // null for real values
  int64_t group_stride, scale_row_stride;
  int64_t row_stride, column_stride;
  int rows, columns;
  int lead;  // zeros before the first column of real values
};

struct Weights {
  const uint8_t* codes;  // [experts, features, groups * kGroup]
  // [experts, blocks of features, groups]; per channel, [experts, features]; for MXFP8, [experts,
  // groups, features].
  const float* scales;
  int experts, features, groups;
  bool is_per_channel;
};

// Which rows each expert multiplies.
struct Routing {
  enum Kind {
    kDense,     // one expert has them all
    kUnsorted,  // `routes` says, and they are few
    kSorted,    // `sorted` lists them by expert, and each expert has `counts` of them
    kMasked,    // each expert has `capacity` rows, of which the first `counts` are in use
  } kind;
  Routes routes;
  const int32_t *sorted, *counts;
  int capacity, routes_per_row;
  bool is_settled;  // the kernel before this one has waited for whichever wrote these
};

struct Output {
  void* rows;  // real [routes, features], or if gated, codes [routes, features / 2]
  // If not null, the weight has the gate's rows and then up's, and the result is their activated
  // product, quantized. These are its scales, [routes, features / 2 / kGroup].
  float* gated_scales;
  Activation activation;
  int routes;
};

struct Problem {
  Tokens tokens;
  Weights weights;
  Routing routing;
  Output out;
  Real real;
  bool pow2;

  BLOCKFP8_HOST_DEVICE bool is_gated() const { return out.gated_scales != nullptr; }
  BLOCKFP8_HOST_DEVICE int out_columns() const { return weights.features >> is_gated(); }
};

// How a product gets its scales. Promoted, each group's sum is multiplied by them on the CUDA
// cores. Natively, Blackwell's tensor cores apply them, which must all be powers of two. They do so
// for MXFP8 too, where each group has a word of four exponents in place of a float.
enum class Scaling { kPromoted, kNative, kMx };

template <Scaling kScaling>
using ScaleOf = std::conditional_t<kScaling == Scaling::kMx, uint32_t, float>;
template <Scaling kScaling>
constexpr int kSpanOf = kScaling == Scaling::kMx ? kMxGroup : kGroup;  // columns under one scale

struct Tiling {
  int tokens, features;
  // Thread blocks that work together: narrow ones split the depth, and wide ones share weights.
  int cluster;
  Scaling scaling;
};

// These throw if a launch fails, or if no kernel has that tiling.
template <int kSm>
void launch_narrow(const Problem& problem, const Tiling& tiling, const Device& device);
template <int kSm>
void launch_wide(const Problem& problem, const Tiling& tiling, const Device& device);
void launch_sort(const Routes& routes, int32_t* sorted, int32_t* counts, cudaStream_t stream);

}  // namespace blockfp8::cuda::gemm
