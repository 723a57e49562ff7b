// One thread's part in quantizing rows.
#pragma once

#include "cuda/quantize_rows.h"
#include "cuda/slices.cuh"

namespace blockfp8::cuda {

class RowThread {
 public:
  BLOCKFP8_HOST_DEVICE RowThread(const RowsProblem& problem, int64_t block, int thread)
      : p_(problem), row_(block / p_.shares), share_(block % p_.shares), thread_(thread) {}

  BLOCKFP8_HOST_DEVICE int32_t amax_of_columns() const {
    int32_t amax = 0;
    for (int64_t column = first_column(); column < p_.columns; column += step()) {
      amax = max(amax, load(column).amax_bits());
    }
    return amax;
  }

  BLOCKFP8_HOST_DEVICE int32_t amax_of_shares() const {
    int32_t amax = 0;
    for (int64_t share = thread_; share < p_.shares; share += kRowThreads) {
      amax = max(amax, p_.maxima[row_ * p_.shares + share]);
    }
    return amax;
  }

  BLOCKFP8_HOST_DEVICE void convert(int32_t row_amax) const {
    const float scale = scale_for(row_amax, p_.pow2);
    if (first_column() == 0) p_.scales[row_] = scale;
    for (int64_t column = first_column(); column < p_.columns; column += step()) {
      store(column, load(column).encode(scale));
    }
  }

 private:
  BLOCKFP8_HOST_DEVICE int64_t first_column() const {
    return (share_ * kRowThreads + thread_) * kSliceColumns;
  }
  BLOCKFP8_HOST_DEVICE int64_t step() const { return p_.shares * kRowThreads * kSliceColumns; }

  BLOCKFP8_HOST_DEVICE Slice load(int64_t column) const {
    Slice slice;
    slice.load(p_.x + row_ * p_.columns, column, p_.columns, /*stride=*/1);
    return slice;
  }

  BLOCKFP8_HOST_DEVICE void store(int64_t column, uint4 codes) const {
    uint8_t* target = p_.codes + row_ * p_.columns + column;
    if (column + kSliceColumns <= p_.columns && reinterpret_cast<uintptr_t>(target) % 16 == 0) {
      *reinterpret_cast<uint4*>(target) = codes;
      return;
    }
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    for (int i = 0; i < kSliceColumns; ++i) {
      if (column + i < p_.columns) target[i] = words[i / 4] >> i % 4 * 8;
    }
  }

  const RowsProblem& p_;
  const int64_t row_, share_;
  const int thread_;
};

}  // namespace blockfp8::cuda
