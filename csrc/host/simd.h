// Float32 vectors in the compiler's own notation, for whichever instruction set is being compiled.
#pragma once

#include <cstdint>
#include <cstring>

#include "exponential.h"

#ifdef __AVX2__
#include <immintrin.h>
#else
#include <torch/headeronly/util/Half.h>
#endif

namespace blockfp8::host {
// Internal linkage, or the linker could pick one instruction set's copy for every caller.
namespace {

#if defined(__AVX512BW__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kVectorsPer16 = 16 / kLanes;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

enum class BFloat16Bits : uint16_t {};
enum class Float16Bits : uint16_t {};

template <typename Vector = Floats>
inline Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof(vector));
  return vector;
}

inline void store(float* target, Floats vector) { std::memcpy(target, &vector, sizeof(vector)); }

inline Floats splat(float x) { return x - Floats{}; }

// Vector `v` of the 16 cache elements at `source`, as float32.
inline Floats widen(const float* source, int v) { return load(source + v * kLanes); }

inline Floats widen(const BFloat16Bits* source, int v) {
#ifdef __AVX512BW__
  // Both halves of the vector get all the pairs. One keeps each first element, one each second.
  const __m512i pairs = _mm512_broadcast_i64x4(load<__m256i>(source + v * kLanes));
  constexpr Words kFirst = {0, 4, 8, 12, 0, 4, 8, 12, 2, 6, 10, 14, 2, 6, 10, 14};
  return Floats(_mm512_shuffle_epi8(pairs, __m512i(kFirst * 0x01010000 + 0x01008080)));
#else
  constexpr int kPerHalf = kVectorsPer16 / 2;
  const Words pairs = load<Words>(source + v % kPerHalf * 2 * kLanes);
  return reinterpret_cast<Floats>(v < kPerHalf ? pairs << 16 : pairs & 0xffff0000);
#endif
}

inline Floats widen(const Float16Bits* source, int v) {
#if defined(__AVX512BW__)
  return _mm512_cvtph_ps(load<__m256i>(source + v * kLanes));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(source + v * kLanes));
#else
  Floats vector;
  for (int i = 0; i < kLanes; ++i) vector[i] = load<c10::Half>(source + v * kLanes + i);
  return vector;
#endif
}

inline float sum_lanes(Floats x) {
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += x[i];
  return sum;
}

inline float max_lanes(Floats x) {
  float max = x[0];
  for (int i = 1; i < kLanes; ++i) max = x[i] > max ? x[i] : max;
  return max;
}

inline Floats exp_nonpositive(Floats x) { return blockfp8::exp_nonpositive<Floats, Words>(x); }

inline Floats tanh(Floats x) {
  const Floats decay = exp_nonpositive(x < 0 ? 2 * x : -2 * x);
  const Floats magnitude = (1 - decay) / (1 + decay);
  return x < 0 ? -magnitude : magnitude;
}

}  // namespace
}  // namespace blockfp8::host
