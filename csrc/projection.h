// A packed FP8 weight for each expert. A linear layer has one expert.
#pragma once

#include "format.h"

namespace blockfp8 {

struct Projection {
  const uint8_t* weight;  // [experts, features, groups * kGroup]
  // [experts, scale_rows, scale_columns]. MXFP8's are words of exponents, [experts, groups,
  // features].
  const float* scales;
  int64_t features, groups, scale_rows, scale_columns;

  BLOCKFP8_HOST_DEVICE int64_t depth() const { return groups * kGroup; }
  BLOCKFP8_HOST_DEVICE const uint8_t* weight_of(int64_t expert) const {
    return weight + expert * features * depth();
  }
  BLOCKFP8_HOST_DEVICE const float* scales_of(int64_t expert) const {
    return scales + expert * scale_rows * scale_columns;
  }
};

}  // namespace blockfp8
