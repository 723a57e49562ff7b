#include <immintrin.h>

#include "cpu/gemm.h"

namespace blockfp8::cpu {
namespace {

struct Avx2 : EncodesByDivision {
  using Sums = __m256;
  using Decoded = __m128i;  // eight float16
  using Operand = float;
  using MatrixUnit = NoMatrixUnit;
  static constexpr int kLanes = 8;
  static constexpr bool kDecodesInRegisters = false;
  static constexpr int kSteps = 2;
  static constexpr float kWeightDivisor = 256;  // float16's exponent bias is 15, e4m3's 7

  // Of sixteen registers, up to twelve hold sums.
  static constexpr int kTileTokens = 6;
  static constexpr int tile_strips(int tokens) { return tokens <= 2 ? 4 / tokens : 1; }

  // With the sign in bit 15 and its other bits in 13..7, a code is a float16, subnormals included.
  static void decode(const uint8_t* codes, Decoded (&strip)[kSteps][2]) {
    const __m256i pairs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes));
    const __m256i low_bytes = _mm256_maddubs_epi16(_mm256_set1_epi16(128), pairs);  // signed << 7
    const __m256i high_bytes = _mm256_srai_epi16(pairs, 1);
    const __m256i mask = _mm256_set1_epi16(int16_t(0xbf80));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(strip[0]), low_bytes & mask);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(strip[1]), high_bytes & mask);
  }

  static __m256 load(const Decoded& weights) { return _mm256_cvtph_ps(weights); }
  static __m256 broadcast(const Operand* operand) { return _mm256_set1_ps(*operand); }
  static Sums accumulate(Sums sums, __m256 weights, __m256 activation) {
    return _mm256_fmadd_ps(weights, activation, sums);
  }

  using Words = uint32_t __attribute__((vector_size(32)));

  static int16_t largest(Words halves) {
    const __m128i half = _mm_max_epi16(_mm256_castsi256_si128(__m256i(halves)),
                                       _mm256_extracti128_si256(__m256i(halves), 1));
    return ~_mm_cvtsi128_si32(_mm_minpos_epu16(~half));
  }

  static Words narrow(Words first, Words second) {
    return Words(
        _mm256_permute4x64_epi64(_mm256_packus_epi16(__m256i(first), __m256i(second)), 0b11011000));
  }

  static Words multiplier(Words scales) { return (scales & 0xffff) | scales << 16; }

  static Words scaled_dot(const Words* quants, const q3k::Run& run, Words multiplier) {
    __m256i sums = _mm256_set1_epi32(run.offset);
    BLOCKFP8_UNROLL for (int i = 0; i < q3k::kRunWords; ++i) {
      const __m256i pairs =
          _mm256_maddubs_epi16(__m256i(quants[i]), _mm256_set1_epi32(run.codes[i]));
      sums = _mm256_add_epi16(sums, pairs);
    }
    return Words(_mm256_madd_epi16(sums, __m256i(multiplier)));
  }

  static Sums widen(const uint16_t* halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
  }
};

}  // namespace

const Kernels kAvx2 = Gemm<Avx2>::kKernels;

}  // namespace blockfp8::cpu
