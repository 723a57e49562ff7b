// What the variants on AVX-512 share: the vectors, and Q3_K's integer products on VNNI.
#pragma once

#include <immintrin.h>

#include "cpu/gemm.h"

namespace blockfp8::cpu {
namespace {

struct Avx512 : EncodesByDivision {
  using Sums = __m512;
  using Words = uint32_t __attribute__((vector_size(64)));
  using MatrixUnit = NoMatrixUnit;
  static constexpr int kLanes = 16;

  static __m512i read(const uint8_t* bytes) { return _mm512_loadu_si512(bytes); }

  static int16_t largest(Words halves) {
    return _mm512_reduce_max_epi32(__m512i(halves << 16 > halves ? halves << 16 : halves)) >> 16;
  }

  static Words narrow(Words first, Words second) {
    using Quarters = uint64_t __attribute__((vector_size(64)));
    const auto interleaved = Quarters(_mm512_packus_epi16(__m512i(first), __m512i(second)));
    return Words(__builtin_shuffle(interleaved, Quarters{0, 2, 4, 6, 1, 3, 5, 7}));
  }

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
