// A block of x @ weight^T for an unquantized weight as torch stores it. Nothing here knows torch.
#pragma once

#include "host/element.h"

namespace blockfp8::host {

constexpr int kBlockTokens = 130;
constexpr int kBlockFeatures = 48;
constexpr int kDepthMultiple = 16;

struct LinearBlock {
  Element element;
  int64_t tokens, features, depth;
  const float* x;      // [tokens, depth], with column stored_index(element, i) at i
  const void* weight;  // [features, depth]
  float (*sums)[kBlockFeatures];
};

// linear_kernel.cpp is compiled once for each of these.
void multiply_portable(const LinearBlock& block);
void multiply_avx2(const LinearBlock& block);
void multiply_avx512(const LinearBlock& block);

}  // namespace blockfp8::host
