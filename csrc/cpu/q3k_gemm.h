// The product of 8-bit activations with a Q3_K weight, written once over an instruction set.
//
// A group of 32 columns by one vector of features is unpacked into registers, and stays there while
// the tokens pass by. Sums within a group are integers, so no result depends on its batch.
//
// Beside Sums and kLanes, `Isa` provides:
//   Words                       a vector of uint32, a lane for each of kLanes features
//   multiplier(scales)          signed 6-bit scales, in the form that scaled_dot takes
//   scaled_dot(quants, run, m)  scale * (offset + the 16 products of unsigned bytes and codes)
//   widen(halves)               kLanes float16 as Sums
#pragma once

#include "cpu/elements.h"
#include "cpu/q3k_search.h"

namespace blockfp8::cpu {
namespace {

template <class Isa>
class Q3kGemm {
  using Sums = typename Isa::Sums;
  using Words = typename Isa::Words;
  typedef int32_t Ints __attribute__((vector_size(4 * Isa::kLanes)));
  static constexpr int kPanelVectors = kPanel / Isa::kLanes;
  static constexpr int kPanelBlockBytes = kPanel * q3k::kCodeBytes;
  static constexpr int kGroupColumns = q3k::kGroupRuns * q3k::kRun, kGroupWords = kGroupColumns / 4;
  // So many tokens' operands for one block stay in L1, beside their totals and the block itself.
  static constexpr int kL1Tokens = 33;
  static constexpr int kBlocksAhead = 2, kBytesAhead = kBlocksAhead * kPanelBlockBytes;
  using Totals = Sums[kPanelVectors];

  template <class Element>
  static void quantize_group(const Rows& input, int64_t token, int64_t group,
                             q3k::Operand& operand) {
    alignas(kCacheLine) float values[kGroupColumns];
    read_columns<Element>(input, token, group * kGroupColumns - input.lead, values);
    const float amax = bit_cast<float>(amax_bits(values, kGroupColumns));
    const float scale = operand.scale = (amax < kMinAmax ? kMinAmax : amax) / 127;

    // Adding 1.5 * 2^23 rounds to even, and leaves the integer in the low bits. It is also defined
    // for NaN, whose group the scale spoils.
    int8_t codes[q3k::kGroupRuns][q3k::kRun];
    for (int run = 0; run < q3k::kGroupRuns; ++run) {
      int32_t sum = 0;
      _Pragma("GCC unroll 4") for (int i = 0; i < q3k::kRun; ++i) {
        sum += codes[run][i] = bit_cast<int32_t>(values[run * q3k::kRun + i] / scale + 0x1.8p23f);
      }
      memcpy(operand.runs[run].codes, codes[run], q3k::kRun);
      operand.runs[run].offset = uint16_t(-q3k::kQuantBias * sum);
    }
  }

  __attribute__((flatten)) static void quantize(const Q3kProblem& p, const Rows& input,
                                                const int64_t* sources, TokenRange tokens) {
    with_element_type(input.dtype, [&](auto element) {
      for (int64_t token = tokens.begin; token < tokens.end; ++token) {
        for (int64_t group = 0; group < p.weight.blocks * q3k::kGroups; ++group) {
          quantize_group<decltype(element)>(input, sources ? sources[token] : token, group,
                                            p.operands[group * p.tokens + token]);
        }
      }
    });
  }

  // The four bytes at `offset` in each lane's block.
  static Words word_at(const uint8_t* codes, int offset) {
    Words words;
    memcpy(&words, codes + offset * kPanel, sizeof(words));
    return words;
  }

  static Words shifted_left(Words words, int bits) {
    return bits < 0 ? words >> -bits : words << bits;
  }

  // Columns 4 * word onward of a group, one to a byte.
  static Words unpack_quants(const uint8_t* codes, int group, int word) {
    const Words low = word_at(codes, q3k::kLowBits + group / 4 * 32 + 4 * word) >> group % 4 * 2;
    const Words high = shifted_left(word_at(codes, q3k::kHighBits + 4 * word), 2 - group);
    return (low & 0x03030303) | (high & 0x04040404);
  }

  // The scales of runs 4 * word onward, one to a byte.
  static Words unpack_scales(const uint8_t* codes, int word) {
    const Words low = word_at(codes, q3k::kRunScales + word % 2 * 4) >> word / 2 * 4;
    const Words high = shifted_left(word_at(codes, q3k::kRunScales + 8), 4 - 2 * word);
    return (low & 0x0f0f0f0f) | (high & 0x30303030);
  }

  // Memory is read twice as fast on a Zen 5 when lines are asked for steadily, in order, and only
  // into L2.
  static void fetch_share(const uint8_t* ahead, int group) {
    constexpr int kLines = ceil_div(kPanelBlockBytes / kPanelVectors, kCacheLine);
    const int first = group * kLines / q3k::kGroups, end = (group + 1) * kLines / q3k::kGroups;
    BLOCKFP8_UNROLL for (int line = first; line < end; ++line) {
      __builtin_prefetch(ahead + line * kCacheLine, /*rw=*/0, /*locality=*/2);
    }
    asm volatile("" ::: "memory");  // or the compiler gathers all groups' prefetches into a burst
  }

  // Adds one block of one vector of features to the tokens' totals. `pitch` is between the groups
  // of `operands`. Meanwhile it fetches this vector's share of a later block, from `ahead`.
  __attribute__((always_inline)) static void multiply_block(const uint8_t* codes, Sums block_scales,
                                                            const q3k::Operand* operands,
                                                            int64_t pitch, int64_t tokens,
                                                            Sums* totals, const uint8_t* ahead) {
    BLOCKFP8_UNROLL for (int group = 0; group < q3k::kGroups; ++group) {
      fetch_share(ahead, group);
      Words quants[kGroupWords], multipliers[q3k::kGroupRuns];
      BLOCKFP8_UNROLL for (int word = 0; word < kGroupWords; ++word) {
        quants[word] = unpack_quants(codes, group, word);
      }
      BLOCKFP8_UNROLL for (int i = 0; i < q3k::kGroupRuns; ++i) {
        const int run = group * q3k::kGroupRuns + i;
        const Words scales = unpack_scales(codes, run / 4) >> run % 4 * 8 & 0xff;
        multipliers[i] = Isa::multiplier(scales - q3k::kScaleBias);
      }
      for (int64_t token = 0; token < tokens; ++token) {
        const q3k::Operand& operand = operands[group * pitch + token];
        const Words sums =
            Isa::scaled_dot(quants, operand.runs[0], multipliers[0]) +
            Isa::scaled_dot(quants + q3k::kRunWords, operand.runs[1], multipliers[1]);
        totals[token * kPanelVectors] +=
            __builtin_convertvector(Ints(sums), Sums) * (block_scales * operand.scale);
      }
    }
  }

  // With a constant `tokens`, the loop over them goes.
  template <class Count>
  __attribute__((noinline, flatten)) static void multiply_tokens(const Q3kProblem& p,
                                                                 int64_t first_token, Count tokens,
                                                                 int64_t first_block,
                                                                 Totals* totals) {
    for (int64_t block = 0; block < p.weight.blocks; ++block) {
      const uint8_t* codes = p.weight.codes + (first_block + block) * kPanelBlockBytes;
      const uint16_t* scales = p.weight.scales + (first_block + block) * kPanel;
      const q3k::Operand* operands = p.operands + block * q3k::kGroups * p.tokens + first_token;
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        const uint8_t* ahead = codes + kBytesAhead + vector * kPanelBlockBytes / kPanelVectors;
        __builtin_prefetch(scales + kBlocksAhead * kPanel + vector * Isa::kLanes);
        multiply_block(codes + vector * sizeof(Words), Isa::widen(scales + vector * Isa::kLanes),
                       operands, p.tokens, tokens, &totals[0][0] + vector, ahead);
      }
    }
  }

  __attribute__((flatten)) static void multiply(const Q3kProblem& p, TokenRange range,
                                                int64_t expert, int64_t panel) {
    const int64_t first_block = (expert * (p.weight.features / kPanel) + panel) * p.weight.blocks;
    const int64_t count = range.end - range.begin, parts = ceil_div(count, kL1Tokens);
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t begin = range.begin + count * part / parts;
      const int64_t tokens = range.begin + count * (part + 1) / parts - begin;
      alignas(kCacheLine) Totals totals[kL1Tokens];
      memset(totals, 0, tokens * sizeof(Totals));
      if (tokens == 1) {
        multiply_tokens(p, begin, std::integral_constant<int64_t, 1>{}, first_block, totals);
      } else {
        multiply_tokens(p, begin, tokens, first_block, totals);
      }
      store_panel(p, {begin, begin + tokens}, panel, totals);
    }
  }

 public:
  static constexpr Q3kKernels kKernels{q3k::BLOCKFP8_Q3K_SEARCH::encode_block,
                                       q3k::BLOCKFP8_Q3K_SEARCH::encode_block_with_feedback,
                                       quantize, multiply};
};

}  // namespace
}  // namespace blockfp8::cpu
