// For AVX-512 without bfloat16 instructions, as on Cascade Lake and Ice Lake.
#include "cpu/avx512.h"

namespace blockfp8::cpu {
namespace {

struct Avx512Fp32 : Avx512 {
  using Decoded = __m256i;  // sixteen float16
  using Operand = float;
  static constexpr bool kDecodesInRegisters = false;
  static constexpr int kSteps = 2;
  static constexpr float kWeightDivisor = 256;  // float16's exponent bias is 15, e4m3's 7

  // Of 32 registers, up to 24 hold sums. Widening shares the multipliers' ports, so tiles are tall.
  static constexpr int kTileTokens = 12;
  static constexpr int tile_strips(int tokens) { return tokens <= 6 ? 2 : 1; }

  // With the sign in bit 15 and its other bits in 13..7, a code is a float16, subnormals included.
  static void decode(const uint8_t* codes, Decoded (&strip)[kSteps][2]) {
    using Pairs = int16_t __attribute__((vector_size(64)));
    const __m512i pairs = read(codes);
    const Pairs steps[kSteps] = {Pairs(Words(pairs) << 8), Pairs(pairs)};
    BLOCKFP8_UNROLL for (int step = 0; step < kSteps; ++step) {
      const Pairs halves = steps[step] >> 1 & int16_t(0xbf80);
      memcpy(strip[step], &halves, sizeof(halves));
    }
  }

  static Sums load(const Decoded& weights) { return _mm512_cvtph_ps(weights); }
  static float broadcast(const Operand* operand) { return *operand; }
  static Sums accumulate(Sums sums, Sums weights, float activation) {
    return sums + weights * activation;
  }
};

}  // namespace

const Kernels kAvx512Fp32 = Gemm<Avx512Fp32>::kKernels;

}  // namespace blockfp8::cpu
