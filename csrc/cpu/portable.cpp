#include "cpu/gemm.h"

namespace blockfp8::cpu {
namespace {

struct DecodeTable {
  uint16_t bfloat16[256];

  DecodeTable() {
    for (int code = 0; code < 256; ++code) bfloat16[code] = BFloat16(decode(code)).bits;
  }
};
const DecodeTable kTable;

// The compiler's own vectors: SSE2, NEON or plain scalars, whichever every CPU of the target has.
struct Portable : EncodesByDivision {
  using Sums = float __attribute__((vector_size(16)));
  using Decoded = uint16_t __attribute__((vector_size(8)));  // four bfloat16
  using Words = uint32_t __attribute__((vector_size(16)));
  using Operand = float;
  using MatrixUnit = NoMatrixUnit;
  static constexpr int kLanes = 4;
  static constexpr bool kDecodesInRegisters = false;
  static constexpr int kSteps = 2;
  static constexpr float kWeightDivisor = 1;

  static constexpr int kTileTokens = 5;
  static constexpr int tile_strips(int tokens) { return tokens <= 2 ? 4 / tokens : 1; }

  static void decode(const uint8_t* codes, Decoded (&strip)[kSteps][2]) {
    BLOCKFP8_UNROLL for (int i = 0; i < 4 * kLanes; ++i) {
      strip[i % 2][i / 2 / kLanes][i / 2 % kLanes] = kTable.bfloat16[codes[i]];
    }
  }

  static Sums load(const Decoded& weights) {
    return bit_cast<Sums>(__builtin_convertvector(weights, Words) << 16);
  }
  static float broadcast(const Operand* operand) { return *operand; }
  static Sums accumulate(Sums sums, Sums weights, float activation) {
    return sums + weights * activation;
  }

  using Halves = int16_t __attribute__((vector_size(16)));

  static int16_t largest(Words halves) {
    int16_t most = 0;
    for (int i = 0; i < 2 * kLanes; ++i) most = std::max(most, Halves(halves)[i]);
    return most;
  }

  static Words narrow(Words first, Words second) {
    using Bytes = uint8_t __attribute__((vector_size(16)));
    return Words(
        __builtin_shuffle(Bytes(first), Bytes(second),
                          Bytes{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30}));
  }

  static Words multiplier(Words scales) { return scales; }

  static Words scaled_dot(const Words* quants, const q3k::Run& run, Words multiplier) {
    using Ints = int32_t __attribute__((vector_size(16)));
    Halves sums = Halves(run.offset - Words{});
    BLOCKFP8_UNROLL for (int i = 0; i < q3k::kRunWords; ++i) {
      const Words codes = run.codes[i] - Words{};
      sums += (Halves(quants[i]) & 0xff) * (Halves(codes << 8) >> 8);
      sums += (Halves(quants[i]) >> 8) * (Halves(codes) >> 8);
    }
    return Words(Ints(Words(sums) + (Words(sums) << 16)) >> 16) * multiplier;
  }

  static Sums widen(const uint16_t* halves) {
    Sums floats;
    for (int i = 0; i < kLanes; ++i) floats[i] = bit_cast<torch::headeronly::Half>(halves[i]);
    return floats;
  }
};

}  // namespace

const Kernels kPortable = Gemm<Portable>::kKernels;

}  // namespace blockfp8::cpu
