// What each instruction set provides. These functions do one thread's work and check nothing.
#pragma once

#include "format.h"

namespace blockfp8::cpu {

// A weight is packed as [kStreams][features / kPanel][depth / 2][kPanel / kStreams][2] and read
// straight through. A core draws more from memory in two distant streams than in one, or in four.
constexpr int kPanel = 64;
constexpr int kStreams = 2;
// The most tokens in one `multiply`: a group of them and their sums then stay in a 256 KB L2.
constexpr int kMaxTaskTokens = 264;

enum class Dtype { kBFloat16, kFloat16, kFloat32 };

// out = activations @ weight^T
struct GemmProblem {
  int64_t tokens, features, groups;
  const uint8_t* codes;  // [tokens, groups * kGroup]
  const float* scales;   // [groups, scale_pitch(tokens)]
  void* operands;  // [groups, tokens, kGroup] scratch: the codes in the form that is multiplied
  const uint8_t* weight;
  const float* weight_scales;  // the scale of (feature, group) is at weight_scale_index
  int feature_shift;
  int64_t feature_stride, group_stride;
  void* out;  // [tokens, features]
  Dtype dtype;

  BLOCKFP8_HOST_DEVICE int64_t weight_scale_index(int64_t feature, int64_t group) const {
    return (feature >> feature_shift) * feature_stride + group * group_stride;
  }
};

struct TokenRange {
  int64_t begin, end;
};

struct Kernels {
  int operand_bytes;
  void (*quantize)(const QuantizeProblem&, Dtype, TokenRange);
  void (*decode_activations)(const GemmProblem&, TokenRange);  // codes -> operands
  void (*multiply)(const GemmProblem&, TokenRange, int64_t panel);
};

extern const Kernels kPortable, kAvx2, kAvx512;

}  // namespace blockfp8::cpu
