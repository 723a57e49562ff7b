// For Arm's NEON with its dot products, as on Graviton 2 and later, and Grace.
#include <arm_neon.h>

#include "cpu/gemm.h"

namespace blockfp8::cpu {
namespace {

struct Neon : EncodesByDivision {
  using Sums = float32x4_t;
  using Words = uint32x4_t;
  using Decoded = uint16x4_t;  // four float16
  using Operand = float;
  using MatrixUnit = NoMatrixUnit;
  static constexpr int kLanes = 4;
  static constexpr bool kDecodesInRegisters = false;
  static constexpr int kSteps = 2;
  static constexpr float kWeightDivisor = 256;  // float16's exponent bias is 15, e4m3's 7

  // Of 32 registers, up to 24 hold sums. Widening shares the multipliers' pipes, so tiles are tall.
  static constexpr int kTileTokens = 12;
  static constexpr int tile_strips(int tokens) { return tokens <= 2 ? 4 : tokens <= 5 ? 2 : 1; }

  // With the sign in bit 15 and its other bits in 13..7, a code is a float16, subnormals included.
  static void decode(const uint8_t* codes, Decoded (&strip)[kSteps][2]) {
    const int16x8_t pairs = vreinterpretq_s16_u8(vld1q_u8(codes));
    const int16x8_t steps[kSteps] = {vshlq_n_s16(pairs, 8), pairs};
    BLOCKFP8_UNROLL for (int step = 0; step < kSteps; ++step) {
      const int16x8_t halves = steps[step] >> 1 & int16_t(0xbf80);
      memcpy(strip[step], &halves, sizeof(halves));
    }
  }

  static Sums load(const Decoded& weights) { return vcvt_f32_f16(vreinterpret_f16_u16(weights)); }
  static float broadcast(const Operand* operand) { return *operand; }
  static Sums accumulate(Sums sums, Sums weights, float activation) {
    return vfmaq_n_f32(sums, weights, activation);
  }

  static int16_t largest(Words halves) { return vmaxvq_s16(vreinterpretq_s16_u32(halves)); }
  static Words narrow(Words first, Words second) {
    return vreinterpretq_u32_u8(
        vuzp1q_u8(vreinterpretq_u8_u32(first), vreinterpretq_u8_u32(second)));
  }

  static Words multiplier(Words scales) { return scales; }

  // No quant is over 7, so each is the same as a signed byte.
  static Words scaled_dot(const Words* quants, const q3k::Run& run, Words multiplier) {
    const int8x16_t codes = vreinterpretq_s8_u32(vld1q_u32(run.codes));
    int32x4_t sums = vdupq_n_s32(int16_t(run.offset));
    sums = vdotq_laneq_s32(sums, vreinterpretq_s8_u32(quants[0]), codes, 0);
    sums = vdotq_laneq_s32(sums, vreinterpretq_s8_u32(quants[1]), codes, 1);
    sums = vdotq_laneq_s32(sums, vreinterpretq_s8_u32(quants[2]), codes, 2);
    sums = vdotq_laneq_s32(sums, vreinterpretq_s8_u32(quants[3]), codes, 3);
    return vreinterpretq_u32_s32(sums) * multiplier;
  }

  static Sums widen(const uint16_t* halves) { return load(vld1_u16(halves)); }
};

}  // namespace

const Kernels kNeon = Gemm<Neon>::kKernels;

}  // namespace blockfp8::cpu
