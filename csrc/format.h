// The constants and scale rule of plugin/blockfp8/formats/fp8.py, for host and device code.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define BLOCKFP8_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define BLOCKFP8_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace blockfp8 {

constexpr int kGroup = 128;   // columns that share a scale
constexpr int kMxGroup = 32;  // in MXFP8, whose four e8m0 scales for a group make one word
constexpr float kMaxValue = 448.0f;
constexpr float kMinAmax = 1e-10f;

BLOCKFP8_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
BLOCKFP8_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Activation scales are stored [groups, scale_pitch(tokens)]: TMA wants rows of 16 bytes.
BLOCKFP8_HOST_DEVICE constexpr int64_t scale_pitch(int64_t tokens) { return round_up(tokens, 4); }

template <class To, class From>
BLOCKFP8_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// |x| as an integer. These order as the magnitudes do and put NaN on top, so that their maximum
// keeps a NaN which fmax would drop.
BLOCKFP8_HOST_DEVICE int32_t magnitude_bits(float x) { return bit_cast<int32_t>(x) & 0x7fffffff; }

BLOCKFP8_HOST_DEVICE float scale_for(int32_t amax_bits, bool pow2) {
  const float amax = bit_cast<float>(amax_bits);
  const float scale = (amax < kMinAmax ? kMinAmax : amax) / kMaxValue;
  if (!pow2 || scale != scale) return scale;
  return bit_cast<float>((bit_cast<uint32_t>(scale) + 0x007fffffu) & 0x7f800000u);
}

// x / scale, for a GPU, where a division is slow. The remainder is negated to keep a zero's sign.
BLOCKFP8_HOST_DEVICE float quotient(float x, float scale, float reciprocal) {
  const float estimate = x * reciprocal;
  return fmaf(-fmaf(estimate, scale, -x), reciprocal, estimate);
}

// What a quantizer is asked to do. Column c of `x` becomes column `lead + c` of `codes`; the
// columns around it, and the rows up to the scales' pitch, count as zeros.
struct QuantizeProblem {
  const void* x;  // [tokens, columns], strided
  int64_t tokens, columns, row_stride, column_stride;
  int64_t lead;
  int64_t groups;
  bool pow2;
  uint8_t* codes;  // [tokens, groups * kGroup]
  float* scales;   // [groups, scale_pitch(tokens)]
};

}  // namespace blockfp8
