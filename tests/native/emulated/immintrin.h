// Stands in for the compiler's header: the AVX-512 intrinsics of csrc/cpu, lane by lane.
#pragma once

#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "amx.h"

typedef float __m512 __attribute__((vector_size(64)));
typedef uint8_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));

template <class Byte>
__m512i each_byte(Byte byte) {
  __m512i result;
  for (int i = 0; i < 64; ++i) result[i] = byte(i);
  return result;
}

inline __m512i _mm512_loadu_si512(const void* source) {
  return each_byte([&](int i) { return static_cast<const uint8_t*>(source)[i]; });
}
inline __m512i _mm512_set1_epi8(char value) {
  return each_byte([&](int) { return value; });
}
inline __m512i _mm512_set1_epi32(int value) {
  return each_byte([&](int i) { return value >> i % 4 * 8; });
}
inline __m512i _mm512_max_epu8(__m512i a, __m512i b) { return a > b ? a : b; }
inline __m512i _mm512_min_epu8(__m512i a, __m512i b) { return a < b ? a : b; }
inline __m512i _mm512_permutexvar_epi8(__m512i index, __m512i a) {
  return each_byte([&](int i) { return a[index[i] & 63]; });
}
inline __m512i _mm512_permutex2var_epi8(__m512i a, __m512i index, __m512i b) {
  return each_byte([&](int i) { return (index[i] & 64 ? b : a)[index[i] & 63]; });
}
inline __m512i _mm512_unpacklo_epi8(__m512i a, __m512i b) {
  return each_byte([&](int i) { return (i % 2 ? b : a)[i / 16 * 16 + i % 16 / 2]; });
}
inline __m512i _mm512_unpackhi_epi8(__m512i a, __m512i b) {
  return each_byte([&](int i) { return (i % 2 ? b : a)[i / 16 * 16 + 8 + i % 16 / 2]; });
}

inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  const auto widen = [](uint32_t bits) {
    float value;
    bits <<= 16;
    memcpy(&value, &bits, sizeof(value));
    return value;
  };
  for (int i = 31; i >= 0; --i) sums[i / 2] += widen(a[i]) * widen(b[i]);
  return sums;
}

typedef uint32_t SixteenWords __attribute__((vector_size(64)));

inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  SixteenWords words = SixteenWords(sums);
  for (int i = 0; i < 64; ++i) words[i / 4] += a[i] * int8_t(b[i]);
  return __m512i(words);
}

inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  SixteenWords words = {};
  for (int i = 0; i < 32; ++i) words[i / 2] += int16_t(__m512bh(a)[i]) * int16_t(__m512bh(b)[i]);
  return __m512i(words);
}

inline __m512i _mm512_packus_epi16(__m512i a, __m512i b) {
  return each_byte([&](int i) {
    return std::clamp<int16_t>(__m512bh(i % 16 < 8 ? a : b)[i / 16 * 8 + i % 8], 0, 255);
  });
}

inline int _mm512_reduce_max_epi32(__m512i a) {
  int largest = INT32_MIN;
  for (int i = 0; i < 16; ++i) largest = std::max<int>(largest, SixteenWords(a)[i]);
  return largest;
}

inline __m512 _mm512_cvtph_ps(__m256i halves) {
  __m512 floats;
  for (int i = 0; i < 16; ++i) floats[i] = c10::Half(halves[i], c10::Half::from_bits());
  return floats;
}
