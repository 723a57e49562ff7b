// The activations' quantizers, in loops that the compiler vectorises for each instruction set.
#pragma once

#include "cpu/elements.h"

namespace blockfp8::cpu {
namespace {

template <class Element>
void quantize_group(const QuantizeProblem& p, int64_t token, int64_t group) {
  alignas(64) float values[kGroup];
  read_columns<Element>(p, token, group * kGroup - p.lead, values);
  const float scale = scale_for(amax_bits(values), p.pow2);
  p.scales[group * scale_pitch(p.tokens) + token] = scale;
  uint8_t* codes = p.codes + (token * p.groups + group) * kGroup;
  for (int i = 0; i < kGroup; ++i) codes[i] = encode(values[i] / scale);
}

// To the nearest values that MXFP8 holds.
inline void round_to_mx(float (&values)[kGroup]) {
  for (int first = 0; first < kGroup; first += kMxGroup) {
    auto& span = reinterpret_cast<float (&)[kMxGroup]>(values[first]);
    const float scale = scale_for(amax_bits(span), /*pow2=*/true);
    for (float& value : span) value = decode(encode(value / scale)) * scale;
  }
}

// `tokens` may reach the scales' pitch. Flattening keeps torch's inline functions from being
// emitted with wide instructions, where the linker could hand them to every caller.
__attribute__((flatten)) void quantize(const QuantizeProblem& p, Dtype dtype, TokenRange tokens) {
  with_element_type(dtype, [&](auto element) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      for (int64_t group = 0; group < p.groups; ++group) {
        if (token < p.tokens) {
          quantize_group<decltype(element)>(p, token, group);
        } else {
          p.scales[group * scale_pitch(p.tokens) + token] = scale_for(0, p.pow2);
        }
      }
    }
  });
}

}  // namespace
}  // namespace blockfp8::cpu
