// Decoding to bfloat16, which AVX-512 and AMX multiply.
#pragma once

#include "cpu/avx512.h"
#include "cpu/avx512_encode.h"

namespace blockfp8::cpu {
namespace {

// Constant, so that loading the library runs no AVX-512 instruction.
struct alignas(64) DecodeTables {
  uint8_t low[128] = {}, high[128] = {};  // the bytes of each positive code's bfloat16
  uint8_t order[64] = {};                 // undoes the way that unpacking splits 16-byte lanes

  constexpr DecodeTables() {
    for (int code = 1; code < 128; ++code) {
      int exponent = code >> 3, significand = (code & 7) | 8;
      if (exponent == 0) {
        for (exponent = 1, significand = code; significand < 8; significand *= 2) --exponent;
      }
      const int bits = (exponent + 127 - 7) << 7 | (significand & 7) << 4;
      low[code] = bits & 0xff;
      high[code] = bits >> 8;
    }
    for (int i = 0; i < 64; ++i) order[i] = i / 8 % 2 * 32 + i / 16 * 8 + i % 8;
  }
};
constexpr DecodeTables kTables;

struct Avx512Bf16 : Avx512 {
  using Decoded = __m512i;  // sixteen pairs of bfloat16, which holds every code exactly
  using Operand = BFloat16;
  static constexpr bool kDecodesInRegisters = true;
  static constexpr int kSteps = 1;
  static constexpr float kWeightDivisor = 1;

  static int64_t encode_run(const BFloat16* reals, int64_t count, float scale, uint8_t* codes) {
    return encode_by_table(&reals->bits, count, scale, codes);
  }

  // Of 32 registers, up to 24 hold sums.
  static constexpr int kTileTokens = 6;
  static constexpr int tile_strips(int /*tokens*/) { return 2; }

  static void decode(const uint8_t* codes, Decoded (&strip)[kSteps][2]) {
    const __m512i ordered = _mm512_permutexvar_epi8(read(kTables.order), read(codes));
    const auto look_up = [&](const uint8_t* table) {  // ignores each index's sign bit
      return _mm512_permutex2var_epi8(read(table), ordered, read(table + 64));
    };
    const __m512i low = look_up(kTables.low);
    const __m512i high = look_up(kTables.high) | (ordered & _mm512_set1_epi8(int8_t(0x80)));
    strip[0][0] = _mm512_unpacklo_epi8(low, high);
    strip[0][1] = _mm512_unpackhi_epi8(low, high);
  }

  static __m512i load(const Decoded& weights) { return weights; }
  static __m512i broadcast(const Operand* pair) {
    int32_t bits;
    memcpy(&bits, pair, sizeof(bits));
    return _mm512_set1_epi32(bits);
  }
  static Sums accumulate(Sums sums, __m512i weights, __m512i activations) {
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)activations);
  }
};

}  // namespace
}  // namespace blockfp8::cpu
