// What both AVX-512 variants share: the vectors, and Q3_K's integer products on VNNI.
#pragma once

#include <immintrin.h>

#include "cpu/gemm.h"

namespace blockfp8::cpu {
namespace {

struct Avx512 {
  using Sums = __m512;
  using Words = uint32_t __attribute__((vector_size(64)));
  static constexpr int kLanes = 16;

  static __m512i read(const uint8_t* bytes) { return _mm512_loadu_si512(bytes); }

  // A run's sum fits a word's low half, and multiplying halves is quicker than multiplying words.
  static Words multiplier(Words scales) { return scales & 0xffff; }

  static Words scaled_dot(const Words* quants, const q3k::Run& run, Words multiplier) {
    __m512i sums = _mm512_set1_epi32(run.offset);
    BLOCKFP8_UNROLL for (int i = 0; i < q3k::kRunWords; ++i) {
      sums = _mm512_dpbusd_epi32(sums, __m512i(quants[i]), _mm512_set1_epi32(run.codes[i]));
    }
    return Words(_mm512_madd_epi16(sums, __m512i(multiplier)));
  }

  static Sums widen(const uint16_t* halves) {
    __m256i bits;
    memcpy(&bits, halves, sizeof(bits));
    return _mm512_cvtph_ps(bits);
  }
};

}  // namespace
}  // namespace blockfp8::cpu
