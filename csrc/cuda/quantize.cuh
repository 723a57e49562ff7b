// One thread's share of the 1x128 quantizer. It also runs on the host, which is how it is tested.
#pragma once

#include <cuda_fp8.h>

#include "format.h"

namespace blockfp8::cuda {

constexpr int kSliceColumns = 16;  // two 16-byte loads and one 16-byte store
constexpr int kSlicesPerGroup = kGroup / kSliceColumns;

BLOCKFP8_HOST_DEVICE int64_t slice_count(const QuantizeProblem& problem) {
  return scale_pitch(problem.tokens) * problem.groups * kSlicesPerGroup;
}

// Sixteen neighbouring columns of one token. Slices are numbered along the rows.
class Slice {
 public:
  BLOCKFP8_HOST_DEVICE Slice(const QuantizeProblem& problem, int64_t index) : problem_(problem) {
    const int64_t slices_per_row = problem.groups * kSlicesPerGroup;
    token_ = index / slices_per_row;
    column_ = (index - token_ * slices_per_row) * kSliceColumns;
  }

  // Reads the slice from bfloat16 and returns its magnitude_bits maximum.
  BLOCKFP8_HOST_DEVICE int32_t load() {
    const QuantizeProblem& p = problem_;
    const int64_t first = column_ - p.lead;
    const uint16_t* source =
        static_cast<const uint16_t*>(p.x) + token_ * p.row_stride + first * p.column_stride;
    const bool whole = token_ < p.tokens && first >= 0 && first + kSliceColumns <= p.columns;
    if (whole && p.column_stride == 1 && reinterpret_cast<uintptr_t>(source) % 16 == 0) {
      const uint4 low = reinterpret_cast<const uint4*>(source)[0];
      const uint4 high = reinterpret_cast<const uint4*>(source)[1];
      const uint32_t pairs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      for (int i = 0; i < kSliceColumns / 2; ++i) {
        values_[2 * i] = bit_cast<float>(pairs[i] << 16);
        values_[2 * i + 1] = bit_cast<float>(pairs[i] & 0xffff0000u);
      }
    } else {
      for (int i = 0; i < kSliceColumns; ++i) {
        const bool inside = token_ < p.tokens && first + i >= 0 && first + i < p.columns;
        values_[i] = inside ? bit_cast<float>(uint32_t{source[i * p.column_stride]} << 16) : 0.0f;
      }
    }
    int32_t amax = 0;
    for (const float value : values_) amax = max(amax, magnitude_bits(value));
    return amax;
  }

  // `group_amax` is the maximum of load() over the slices of this slice's group.
  BLOCKFP8_HOST_DEVICE void store(int32_t group_amax) const {
    const QuantizeProblem& p = problem_;
    const float scale = scale_for(group_amax, p.pow2);
    if (column_ % kGroup == 0) p.scales[column_ / kGroup * scale_pitch(p.tokens) + token_] = scale;
    if (token_ >= p.tokens) return;
    const auto encode_pair = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({values_[i] / scale, values_[i + 1] / scale}, __NV_SATFINITE,
                                      __NV_E4M3);
    };
    const auto encode_four = [&](int i) { return encode_pair(i) | encode_pair(i + 2) << 16; };
    *reinterpret_cast<uint4*>(p.codes + token_ * p.groups * kGroup + column_) = {
        encode_four(0), encode_four(4), encode_four(8), encode_four(12)};
  }

 private:
  const QuantizeProblem& problem_;
  int64_t token_, column_;
  float values_[kSliceColumns];
};

}  // namespace blockfp8::cuda
