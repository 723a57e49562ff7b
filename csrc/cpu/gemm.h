// The block-scaled GEMM, written once over an instruction set.
//
// Each block of weights, one group of one panel, is decoded to 16 bits in L1 and then multiplied by
// register tiles of tokens. A token's products are added in the same order in every tile, so no
// result depends on its batch.
//
// `Isa` provides:
//   Sums, kLanes           a vector of float32, a lane for each of kLanes features
//   Operand                the type in which activations are multiplied
//   Decoded, kSteps        kLanes decoded weights. A pair of depth columns takes kSteps of these:
//                          two if a lane multiplies one value at a time, one if it takes a pair
//   decode(codes, strip)   2 * kLanes features by a pair of columns, into strip[kSteps][2]
//   kWeightDivisor         by which decoded weights are too small; activations make up for it
//   load, broadcast, accumulate
//   kTileTokens, tile_strips(tokens)   the tallest register tile, and the width for each height
//   kDecodesInRegisters    whether a single token skips L1. With narrow vectors that is slower:
//                          the long chains of dependent instructions fill the scheduler
//   MatrixUnit             which multiplies decoded blocks in place of those tiles, or NoMatrixUnit
#pragma once

#include <type_traits>

#include "cpu/elements.h"
#include "cpu/gate.h"
#include "cpu/q3k_gemm.h"
#include "cpu/quantize.h"
#include "cpu/tiles.h"

namespace blockfp8::cpu {
namespace {

constexpr int kPairs = kGroup / 2;
constexpr int kStreamFeatures = kPanel / kStreams;
constexpr int kStreamBlockBytes = kPairs * kCacheLine;
static_assert(2 * kStreamFeatures == kCacheLine, "a pair of columns is one line of each stream");

// Calls `visit` with `count`, in 1..kMost, as a compile-time constant.
template <int kMost, class Visit>
void with_constant(int64_t count, Visit visit) {
  if (count == kMost) return visit(std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, visit);
}

struct NoMatrixUnit {};

// One block's codes.
struct Codes {
  const uint8_t* first;
  int64_t stream_bytes;

  const uint8_t* at(int pair, int feature) const {
    return first + feature / kStreamFeatures * stream_bytes + pair * kCacheLine +
           feature % kStreamFeatures * 2;
  }
};

// Calls `visit` for each pair in a `span` of a block's columns, and meanwhile fetches one `half` of
// the next block. Decoding takes the first half and multiplying the second, so memory never idles.
template <int kSpan, class Visit>
void for_each_pair(Codes codes, int span, int half, Visit visit) {
  static_assert(kStreams == 2);
  _Pragma("GCC unroll 1") for (int i = span * kSpan / 4; i < (span + 1) * kSpan / 4; ++i) {
    BLOCKFP8_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
      // One stream runs half a page ahead, so that the two never wait for a new page together.
      const int ahead = kPairs + (half + stream) * kPairs / 2 + i;
      // Only into L2, since the decoded block leaves no room in L1.
      __builtin_prefetch(codes.at(ahead, stream * kStreamFeatures), /*rw=*/0, /*locality=*/2);
      visit(2 * i + stream);
    }
  }
}

// A weight's scale spans kSpan columns at the least.
template <class Isa, int kSpan = kGroup>
class Gemm {
  friend class Gemm<Isa>;
  static constexpr int kSpans = kGroup / kSpan;
  using Sums = typename Isa::Sums;
  using Operand = typename Isa::Operand;
  static constexpr int kSteps = Isa::kSteps;
  static constexpr int kPanelVectors = kPanel / Isa::kLanes;
  static constexpr int kPanelStrips = kPanelVectors / 2;
  using Totals = Sums[kPanelVectors];

  struct Block {
    alignas(kCacheLine) typename Isa::Decoded weights[kPairs][kPanelStrips][kSteps][2];
    Sums scales[kSpans][kPanelVectors];
    Codes codes;
  };

  static void locate_block(const Projection& w, int64_t expert, int64_t panel, int64_t group,
                           Block& block) {
    const uint8_t* first = w.weight_of(expert) + (panel * w.groups + group) * kStreamBlockBytes;
    const int64_t stream_bytes = w.features * w.depth() / kStreams;
    block.codes = {first, stream_bytes};
    if constexpr (kSpan == kMxGroup) {
      const float* words = w.scales_of(expert) + group * w.features + panel * kPanel;
      for (int i = 0; i < kPanelVectors; ++i) {
        typename Isa::Words exponents;
        memcpy(&exponents, words + i * Isa::kLanes, sizeof(exponents));
        for (int span = 0; span < kSpans; ++span) {
          block.scales[span][i] = Sums((exponents >> 8 * span & 0xff) << 23);
        }
      }
      return;
    }
    const float* column = w.scales_of(expert) + (w.scale_columns == 1 ? 0 : group);
    if (w.scale_rows == w.features) {
      for (int i = 0; i < kPanel; ++i) {
        block.scales[0][i / Isa::kLanes][i % Isa::kLanes] =
            column[(panel * kPanel + i) * w.scale_columns];
      }
    } else {
      const float scale = column[panel * kPanel / kGroup * w.scale_columns];
      for (Sums& vector : block.scales[0]) vector = scale - Sums{};
    }
  }

  static void decode_block(Block& block) {
    const Codes codes = block.codes;
    for_each_pair<kGroup>(codes, 0, 0, [&](int pair) {
      BLOCKFP8_UNROLL for (int strip = 0; strip < kPanelStrips; ++strip) {
        Isa::decode(codes.at(pair, strip * 2 * Isa::kLanes), block.weights[pair][strip]);
      }
    });
  }

  static void decode_and_multiply(const Block& block, int span, const Operand* operands,
                                  float token_scale, Totals& totals) {
    static_assert(kSteps == 1);
    constexpr int kPairsAhead = 64;  // a page of each stream
    Totals sums = {};
    _Pragma("GCC unroll 2") for (int pair = span * kSpan / 2; pair < (span + 1) * kSpan / 2;
                                 ++pair) {
      const auto activation = Isa::broadcast(operands + 2 * pair);
      BLOCKFP8_UNROLL for (int vector = 0; vector < kPanelVectors; vector += 2) {
        typename Isa::Decoded strip[kSteps][2];
        __builtin_prefetch(block.codes.at(pair + kPairsAhead, vector * Isa::kLanes), /*rw=*/0,
                           /*locality=*/0);
        Isa::decode(block.codes.at(pair, vector * Isa::kLanes), strip);
        sums[vector] = Isa::accumulate(sums[vector], Isa::load(strip[0][0]), activation);
        sums[vector + 1] = Isa::accumulate(sums[vector + 1], Isa::load(strip[0][1]), activation);
      }
    }
    BLOCKFP8_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
      totals[vector] += sums[vector] * (block.scales[span][vector] * token_scale);
    }
  }

  // Adds the block's product with kTokens rows of `operands` to their totals.
  template <int kTokens>
  __attribute__((noinline, flatten)) static void multiply_tokens(const Block& block,
                                                                 const Operand* operands,
                                                                 const float* token_scales,
                                                                 Totals* totals) {
    constexpr int kStrips = Isa::tile_strips(kTokens);
    _Pragma("GCC unroll 1") for (int part = 0; part < kPanelStrips / kStrips * kSpans; ++part) {
      const int first = part / kSpans * kStrips, span = part % kSpans;
      Sums sums[kTokens][kStrips][2] = {};
      for_each_pair<kSpan>(block.codes, span, 1, [&](int pair) {
        BLOCKFP8_UNROLL for (int step = 0; step < kSteps; ++step) {
          BLOCKFP8_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
            const auto& decoded = block.weights[pair][first + strip][step];
            const auto left = Isa::load(decoded[0]), right = Isa::load(decoded[1]);
            BLOCKFP8_UNROLL for (int token = 0; token < kTokens; ++token) {
              const auto activation = Isa::broadcast(operands + token * kGroup + 2 * pair + step);
              Sums(&sum)[2] = sums[token][strip];
              sum[0] = Isa::accumulate(sum[0], left, activation);
              sum[1] = Isa::accumulate(sum[1], right, activation);
            }
          }
        }
      });
      BLOCKFP8_UNROLL for (int token = 0; token < kTokens; ++token) {
        const float token_scale = token_scales[token];
        BLOCKFP8_UNROLL for (int i = 0; i < 2 * kStrips; ++i) {
          const int vector = 2 * first + i;
          totals[token][vector] +=
              sums[token][i / 2][i % 2] * (block.scales[span][vector] * token_scale);
        }
      }
    }
  }

  __attribute__((flatten)) static void decode_activations(const GemmProblem& p,
                                                          const Quantized& input,
                                                          const int64_t* sources,
                                                          TokenRange tokens) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int64_t source = sources ? sources[token] : token;
      for (int64_t group = 0; group < p.weight.groups; ++group) {
        p.scales[group * p.tokens + token] =
            input.scales[group * scale_pitch(input.tokens) + source];
        const uint8_t* __restrict codes = input.codes + source * p.weight.depth() + group * kGroup;
        Operand* __restrict operands =
            static_cast<Operand*>(p.operands) + (group * p.tokens + token) * kGroup;
        for (int i = 0; i < kGroup; ++i) {
          operands[i] = Operand(decode(codes[i]) * Isa::kWeightDivisor);
        }
      }
    }
  }

  template <bool kRoundsToMx>
  __attribute__((flatten)) static void copy_activations(const GemmProblem& p, const Rows& input,
                                                        const int64_t* sources, TokenRange tokens) {
    with_element_type(input.dtype, [&](auto element) {
      for (int64_t token = tokens.begin; token < tokens.end; ++token) {
        for (int64_t group = 0; group < p.weight.groups; ++group) {
          alignas(kCacheLine) float values[kGroup];
          read_columns<decltype(element)>(input, sources ? sources[token] : token,
                                          group * kGroup - input.lead, values);
          if constexpr (kRoundsToMx) round_to_mx(values);
          const int64_t slot = group * p.tokens + token;
          p.scales[slot] = Isa::kWeightDivisor;
          Operand* __restrict operands = static_cast<Operand*>(p.operands) + slot * kGroup;
          for (int i = 0; i < kGroup; ++i) operands[i] = Operand(values[i]);
        }
      }
    });
  }

  // The last two tiles share what is left: a short one has too few sums to keep the core busy.
  static int64_t tile_height(int64_t tokens_left) {
    if (tokens_left >= 2 * Isa::kTileTokens) return Isa::kTileTokens;
    return tokens_left > Isa::kTileTokens ? ceil_div(tokens_left, 2) : tokens_left;
  }

  __attribute__((flatten)) static void multiply(const GemmProblem& p, TokenRange range,
                                                int64_t expert, int64_t panel) {
    const int64_t tokens = range.end - range.begin;
    Block block;
    [[maybe_unused]] typename Isa::MatrixUnit unit;
    alignas(kCacheLine) Totals totals[kMaxTaskTokens];
    memset(totals, 0, tokens * sizeof(totals[0]));

    for (int64_t group = 0; group < p.weight.groups; ++group) {
      locate_block(p.weight, expert, panel, group, block);
      const int64_t first = group * p.tokens + range.begin;
      const Operand* operands = static_cast<Operand*>(p.operands) + first * kGroup;
      if constexpr (Isa::kDecodesInRegisters) {
        if (tokens == 1) {
          for (int span = 0; span < kSpans; ++span) {
            decode_and_multiply(block, span, operands, p.scales[first], totals[0]);
          }
          continue;
        }
      }
      decode_block(block);
      if constexpr (std::is_same_v<decltype(unit), NoMatrixUnit>) {
        for (int64_t token = 0, height; token < tokens; token += height) {
          height = tile_height(tokens - token);
          with_constant<Isa::kTileTokens>(height, [&](auto kTokens) {
            multiply_tokens<kTokens>(block, operands + token * kGroup, p.scales + first + token,
                                     totals + token);
          });
        }
      } else {
        for_each_pair<kGroup>(block.codes, 0, 1, [](int) {});  // only to fetch the next block
        unit.template multiply<kSpan>(block, operands, p.scales + first, tokens, totals);
      }
    }

    store_panel(p, range, panel, totals);
  }

 public:
  static constexpr Kernels kKernels{sizeof(Operand),
                                    quantize<Isa>,
                                    decode_activations,
                                    copy_activations<false>,
                                    copy_activations<true>,
                                    multiply,
                                    Gemm<Isa, kMxGroup>::multiply,
                                    gate,
                                    kTileKernels<Isa>,
                                    Q3kGemm<Isa>::kKernels};
};

}  // namespace
}  // namespace blockfp8::cpu
