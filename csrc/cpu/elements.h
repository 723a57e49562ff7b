// Conversions of one element, written without branches so that loops over them vectorise.
#pragma once

#include <torch/headeronly/util/Half.h>

#include <cmath>

#include "cpu/kernels.h"

namespace blockfp8::cpu {
namespace {  // each instruction set's file compiles its own copy

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const uint32_t wide = bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

// Calls `visit` with a value of the C++ type for `dtype`.
template <class Visit>
void with_element_type(Dtype dtype, Visit visit) {
  switch (dtype) {
    case Dtype::kBFloat16:
      return visit(BFloat16{});
    case Dtype::kFloat16:
      return visit(torch::headeronly::Half{});
    case Dtype::kFloat32:
      return visit(float{});
  }
}

constexpr int32_t kNanCode = 0x7f;
constexpr int32_t kSmallestNormalExponent = 127 - 6;  // as float32 biases it

// Rounds to the nearest e4m3 code, ties to even, saturating at 448.
inline uint8_t encode(float value) {
  const float unclamped = std::fabs(value);
  const float magnitude = unclamped > kMaxValue ? kMaxValue : unclamped;
  const int32_t own_exponent = bit_cast<int32_t>(magnitude) >> 23;
  const int32_t exponent =
      own_exponent < kSmallestNormalExponent ? kSmallestNormalExponent : own_exponent;
  // Added to 2^20 times its binade, a value keeps three fraction bits: the adder does the rounding.
  const uint32_t anchor = static_cast<uint32_t>(exponent + 20) << 23;
  const int32_t steps = bit_cast<uint32_t>(magnitude + bit_cast<float>(anchor)) - anchor;
  const int32_t code = value != value ? kNanCode : (exponent - kSmallestNormalExponent) * 8 + steps;
  return code | (bit_cast<uint32_t>(value) >> 24 & 0x80);
}

inline float decode(uint8_t code) {
  const int32_t low = code & 0x7f;
  const float subnormal = static_cast<float>(low) * 0x1p-9f;
  const float normal = bit_cast<float>((low << 20) + ((kSmallestNormalExponent - 1) << 23));
  const float magnitude = low < 8 ? subnormal : low == kNanCode ? NAN : normal;
  return bit_cast<float>(bit_cast<uint32_t>(magnitude) | uint32_t{code & 0x80u} << 24);
}

}  // namespace
}  // namespace blockfp8::cpu
