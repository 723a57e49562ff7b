// The layout of plugin/blockfp8/formats/q3k.py, and the forms in which the CPU multiplies it.
#pragma once

#include <cstdint>

namespace blockfp8::cpu::q3k {

constexpr int kBlock = 256;  // weights under one float16 scale
constexpr int kRun = 16;     // weights under one 6-bit scale
constexpr int kRuns = kBlock / kRun;

// Where each part of a block begins, in bytes.
constexpr int kHighBits = 0, kLowBits = 32, kRunScales = 96, kCodeBytes = 108, kBlockBytes = 110;

// A stored quant is the real one plus kQuantBias, and likewise a stored 6-bit scale.
constexpr int kQuantBias = 4, kScaleBias = 32;

constexpr int kGroupRuns = 2;  // under one scale of the activations
constexpr int kGroups = kRuns / kGroupRuns;
constexpr int kRunWords = kRun / 4;

// How the errors of a block's columns weigh and make up for each other. See
// plugin/blockfp8/convert/calibration/feedback.py.
struct Feedback {
  const int64_t* columns;  // [kBlock], in the order of rounding
  const float* factor;     // [kBlock, kBlock], upper triangular and in that order
};

// Sixteen activations.
struct Run {
  uint32_t codes[kRunWords];  // four int8 in each
  uint32_t offset;            // in its low half, the int16 that takes kQuantBias out of a sum
};

struct Operand {
  Run runs[kGroupRuns];
  float scale;
};

// One packed weight for each expert. Blocks keep their bytes, but a panel's are interleaved word by
// word, so that each lane of a vector gets a feature of its own and no sum runs across lanes.
struct Projection {
  const uint8_t* codes;    // [experts, features / kPanel, blocks, kCodeBytes / 4, kPanel, 4]
  const uint16_t* scales;  // [experts, features / kPanel, blocks, kPanel], float16
  int64_t features, blocks;

  int64_t depth() const { return blocks * kBlock; }
};

}  // namespace blockfp8::cpu::q3k
