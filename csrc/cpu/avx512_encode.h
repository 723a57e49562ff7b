// Quantizes bfloat16 by looking bytes up, 64 at a time, in place of dividing floats 16 at a time.
//
// A scale that comes from a bfloat16 has one of 128 significands, and so has a value. Their
// quotients are worked out when this is compiled, and the exponents only add.
#pragma once

#include <immintrin.h>

#include "format.h"

namespace blockfp8::cpu {
namespace {

constexpr int kSignificands = 128;

// A quotient lies between 0.5 and 2, and is kept as its place among 64: a bit for its binade, four
// of its fraction, and one that is set if any later one is. That is all that rounding asks.
// Its level counts binades from that of 2^-12, so 2 to 5 are e4m3's subnormals.
constexpr int kPlaceBits = 5, kNormalLevel = 6;

struct alignas(64) EncodeTables {
  uint8_t places[kSignificands][kSignificands] = {};  // by the amax's fraction and the value's
  uint8_t normal[64] = {};                            // by place: the code, less 8 times the level
  uint8_t subnormal[128] = {};                        // by level and place, in seven bits
  uint8_t low_bytes[64] = {}, high_bytes[64] = {};
  uint32_t scale_fractions[kSignificands] = {};

  static constexpr int rounded_shift(int x, int bits) {
    return (x + (1 << (bits - 1)) - 1 + (x >> bits & 1)) >> bits;
  }

  constexpr EncodeTables() {
    for (int amax = 0; amax < kSignificands; ++amax) {
      float scale = (kSignificands + amax) / kMaxValue;
      while (scale < 1) scale *= 2;
      scale_fractions[amax] = (scale - 1) * 0x1p23f;
      for (int value = 0; value < kSignificands; ++value) {
        const float quotient = (1 + value / 128.f) / scale;
        const float sixteenths = quotient < 1 ? 32 * quotient - 16 : 16 * quotient;
        places[amax][value] = 2 * int(sixteenths) + (sixteenths != int(sixteenths));
      }
    }
    for (int i = 0; i < 64; ++i) {
      normal[i] = rounded_shift(i, 2) - 8 * (kNormalLevel - 1);
      low_bytes[i] = 2 * i;
      high_bytes[i] = 2 * i + 1;
    }
    for (int i = 2 << kPlaceBits; i < kNormalLevel << kPlaceBits; ++i) {
      subnormal[i % 128] = rounded_shift(32 + i % 32, 8 - (i >> kPlaceBits));
    }
  }
};
constexpr EncodeTables kEncodeTables;

// Returns how many it has encoded, which is none if the finite `scale` is not in the tables.
inline int64_t encode_by_table(const uint16_t* reals, int64_t count, float scale, uint8_t* codes) {
  using Bytes = uint8_t __attribute__((vector_size(64)));
  using SignedBytes = int8_t __attribute__((vector_size(64)));
  using Pairs = uint16_t __attribute__((vector_size(64)));
  const auto read = [](const void* bytes) { return _mm512_loadu_si512(bytes); };
  const auto look_up = [&](const void* table, Bytes index) {  // by seven bits of each index
    const auto* bytes = static_cast<const uint8_t*>(table);
    return Bytes(_mm512_permutex2var_epi8(read(bytes), __m512i(index), read(bytes + 64)));
  };
  const auto at_least = [](Bytes x, uint8_t least) {
    return Bytes(_mm512_max_epu8(__m512i(x), _mm512_set1_epi8(least)));
  };

  const EncodeTables& tables = kEncodeTables;
  const uint32_t scale_bits = bit_cast<uint32_t>(scale);
  const int amax = (bit_cast<uint32_t>(scale * (kMaxValue / 512)) + 0x8000) >> 16 & 0x7f;
  if (tables.scale_fractions[amax] != (scale_bits & 0x7fffff)) return 0;
  const uint8_t level_zero = (scale_bits >> 23) - 11;

  int64_t done = 0;
  for (; done + 64 <= count; done += 64) {
    const Bytes low = look_up(reals + done, Bytes(read(tables.low_bytes)));
    const Bytes high = look_up(reals + done, Bytes(read(tables.high_bytes)));
    const Bytes exponents = SignedBytes(low) < 0 ? high + high + 1 : high + high;
    const Bytes levels = at_least(exponents, level_zero) - level_zero;
    const Bytes places = look_up(tables.places[amax], low);
    const Bytes normal = Bytes(Pairs(levels) << 3) +
                         Bytes(_mm512_permutexvar_epi8(__m512i(places), read(tables.normal)));
    // All that is under half the least subnormal counts as that half, which rounds to zero.
    const Bytes capped = Bytes(_mm512_min_epu8(__m512i(levels), _mm512_set1_epi8(kNormalLevel)));
    const Bytes ranks = at_least(Bytes(Pairs(capped) << kPlaceBits) + places, 2 << kPlaceBits);
    const Bytes magnitudes =
        ranks < uint8_t{kNormalLevel << kPlaceBits} ? look_up(tables.subnormal, ranks) : normal;
    const Bytes result = magnitudes | (high & 0x80);
    memcpy(codes + done, &result, sizeof(result));
  }
  return done;
}

}  // namespace
}  // namespace blockfp8::cpu
