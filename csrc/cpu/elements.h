// Conversions of one element, written without branches so that loops over them vectorise.
#pragma once

#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cmath>

#include "cpu/kernels.h"

#define BLOCKFP8_UNROLL _Pragma("GCC unroll 16")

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

// Rounds `totals`, float32 [tokens, kPanel], into a product's result.
template <class Problem>
void store_panel(const Problem& p, TokenRange range, int64_t panel, const void* totals) {
  with_element_type(p.dtype, [&](auto element) {
    using Element = decltype(element);
    for (int64_t token = range.begin; token < range.end; ++token) {
      float row[kPanel];
      memcpy(row, static_cast<const char*>(totals) + (token - range.begin) * sizeof(row),
             sizeof(row));
      Element* out = static_cast<Element*>(p.out) + token * p.weight.features + panel * kPanel;
      for (int i = 0; i < kPanel; ++i) out[i] = Element(row[i]);
    }
  });
}

// Columns `first` onward of one row of an input, with zeros where it has none.
template <class Element, class Input, int kCount>
void read_columns(const Input& input, int64_t token, int64_t first, float (&values)[kCount]) {
  const int64_t start = token * input.row_stride + first * input.column_stride;
  const auto* x = static_cast<const Element*>(input.x);
  if (input.column_stride == 1 && first >= 0 && first + kCount <= input.columns) {
    for (int i = 0; i < kCount; ++i) values[i] = static_cast<float>(x[start + i]);
  } else {
    for (int i = 0; i < kCount; ++i) {
      const bool inside = first + i >= 0 && first + i < input.columns;
      values[i] = inside ? static_cast<float>(x[start + i * input.column_stride]) : 0.0f;
    }
  }
}

template <class Element>
int32_t amax_bits(const Element* reals, int64_t count) {
  int32_t amax = 0;
  _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; ++i) {
    amax = std::max(amax, magnitude_bits(float(reals[i])));
  }
  return amax;
}

constexpr int32_t kNanCode = 0x7f;
constexpr int32_t kSmallestNormalExponent = 127 - 6;  // as float32 biases it

// The low 16 bits are the nearest e4m3 code, ties to even, for a magnitude under 464.
template <class Ints, class Floats>
Ints round_magnitude(Floats magnitude) {
  constexpr int32_t kLeast = kSmallestNormalExponent << 23;
  const Ints own = bit_cast<Ints>(magnitude) & 0x7f800000, least = kLeast - Ints{};
  const Ints binade = own > least ? own : least;
  // Added to 2^20 times its binade, a value keeps three fraction bits: the adder does the rounding.
  // The anchor's own lowest bits hold the code's exponent.
  const Ints anchor = binade + (binade >> 20) + ((20 << 23) - (kLeast >> 20));
  return bit_cast<Ints>(magnitude + bit_cast<Floats>(anchor));
}

// It saturates at 448.
inline uint8_t encode(float value) {
  const float unclamped = std::fabs(value);
  const uint32_t code =
      value != value ? kNanCode
                     : round_magnitude<int32_t>(unclamped < kMaxValue ? unclamped : kMaxValue);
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
