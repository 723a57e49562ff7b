// What each instruction set provides. These functions do one thread's work and check nothing.
#pragma once

#include "cpu/q3k.h"
#include "experts.h"

namespace blockfp8::cpu {

// A weight is packed as [kStreams][features / kPanel][depth / 2][kPanel / kStreams][2] and read
// straight through. A core draws more from memory in two distant streams than in one, or in four.
constexpr int kPanel = 64;
constexpr int kStreams = 2;
constexpr int kCacheLine = 64;
// The most tokens in one `multiply`: a group of them and their sums then stay in a 256 KB L2.
constexpr int kMaxTaskTokens = 264;

// A matrix unit reads whole tiles, and so up to this many rows past the last of the operands.
constexpr int kOperandPadding = 31;

enum class Dtype { kBFloat16, kFloat16, kFloat32 };

// A layer's input. Its columns come after `lead` zeros, and zeros follow as far as they are read.
struct Rows {
  const void* x;  // [tokens, columns], strided
  Dtype dtype;
  int64_t tokens, columns, row_stride, column_stride, lead;
  bool pow2;
};

struct Quantized {
  const uint8_t* codes;  // [tokens, groups * kGroup]
  const float* scales;   // [groups, scale_pitch(tokens)]
  int64_t tokens;
};

// out = activations @ weight^T. The weight's scales have a row for each feature or for each kGroup
// of them, and a column for each group or one for all.
struct GemmProblem {
  int64_t tokens;
  void* operands;  // [groups, tokens, kGroup]: the activations in the form that is multiplied
  float* scales;   // [groups, tokens]
  Projection weight;
  void* out;  // [tokens, features]
  Dtype dtype;
};

// The same for a Q3_K weight.
struct Q3kProblem {
  int64_t tokens;
  q3k::Operand* operands;  // [blocks * q3k::kGroups, tokens]
  q3k::Projection weight;
  void* out;
  Dtype dtype;
};

struct TokenRange {
  int64_t begin, end;
};

// Part of a matrix that lies under one scale. The matrix's real numbers and codes are laid out
// alike.
struct Tile {
  void* reals;
  Dtype dtype;
  uint8_t* codes;
  int64_t start, rows, columns, stride;
};

struct Squares {
  double error, norm;

  void operator+=(const Squares& more) {
    error += more.error;
    norm += more.norm;
  }
};

struct TileKernels {
  int32_t (*amax)(const Tile&);  // as magnitude_bits
  void (*encode)(const Tile&, float scale);
  void (*decode)(const Tile&, float scale);
  Squares (*squares)(const Tile&, float scale);
};

struct Q3kKernels {
  Squares (*encode_block)(const float (&values)[q3k::kBlock], uint8_t* bytes);
  Squares (*encode_block_with_feedback)(float* values, const q3k::Feedback&, uint8_t* bytes);
  // Fills in the operands: those of token i from row sources[i], or i, of `input`.
  void (*quantize)(const Q3kProblem&, const Rows& input, const int64_t* sources, TokenRange);
  void (*multiply)(const Q3kProblem&, TokenRange, int64_t expert, int64_t panel);
};

struct Kernels {
  int operand_bytes;
  void (*quantize)(const QuantizeProblem&, Dtype, TokenRange);
  // Fills in the operands and scales: those of token i from row sources[i], or i, of `input`.
  void (*decode_activations)(const GemmProblem&, const Quantized& input, const int64_t* sources,
                             TokenRange);
  // The same for activations that are not quantized. An operand of two bytes holds only bfloat16.
  void (*copy_activations)(const GemmProblem&, const Rows& input, const int64_t* sources,
                           TokenRange);
  // And for MXFP8, whose scales are powers of two and so go into the operands exactly.
  void (*round_mx_activations)(const GemmProblem&, const Rows& input, const int64_t* sources,
                               TokenRange);
  void (*multiply)(const GemmProblem&, TokenRange, int64_t expert, int64_t panel);
  void (*multiply_mx)(const GemmProblem&, TokenRange, int64_t expert, int64_t panel);
  void (*gate)(Activation, const void* products, Dtype, int64_t width, float* gated);
  TileKernels tiles;
  Q3kKernels q3k;
};

extern const Kernels kPortable, kAvx2, kAvx512Fp32, kAvx512Bf16, kAmx, kNeon;

// Whether kAmx may run.
bool request_amx();

}  // namespace blockfp8::cpu
