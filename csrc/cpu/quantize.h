// The activations' quantizers.
#pragma once

#include "cpu/runs.h"

namespace blockfp8::cpu {
namespace {

// Each scale is worked out a group ahead, so that encoding need not wait for it.
template <class Isa, class Element>
void quantize_groups(const Element* reals, int64_t groups, bool pow2, uint8_t* codes, float* scales,
                     int64_t pitch) {
  const auto scale_of = [&](int64_t group) {
    return scale_for(Runs<Isa>::amax(reals + group * kGroup, kGroup), pow2);
  };
  float next = scale_of(0);
  for (int64_t group = 0; group < groups; ++group) {
    const float scale = scales[group * pitch] = next;
    if (group + 1 < groups) next = scale_of(group + 1);
    Runs<Isa>::encode(reals + group * kGroup, kGroup, scale, codes + group * kGroup);
  }
}

// Groups that lie whole in a contiguous row are read where they are.
template <class Isa, class Element>
void quantize_row(const QuantizeProblem& p, int64_t token) {
  const int64_t pitch = scale_pitch(p.tokens);
  for (int64_t group = 0, count; group < p.groups; group += count) {
    const int64_t first = group * kGroup - p.lead;
    uint8_t* codes = p.codes + (token * p.groups + group) * kGroup;
    float* scales = p.scales + group * pitch + token;
    count = p.column_stride == 1 && first >= 0 ? (p.columns - first) / kGroup : 0;
    if (count > 0) {
      const Element* reals = static_cast<const Element*>(p.x) + token * p.row_stride + first;
      quantize_groups<Isa>(reals, count, p.pow2, codes, scales, pitch);
    } else {
      alignas(kCacheLine) float values[kGroup];
      read_columns<Element>(p, token, first, values);
      quantize_groups<Isa>(values, count = 1, p.pow2, codes, scales, pitch);
    }
  }
}

// To the nearest values that MXFP8 holds.
inline void round_to_mx(float (&values)[kGroup]) {
  for (int first = 0; first < kGroup; first += kMxGroup) {
    const float scale = scale_for(amax_bits(values + first, kMxGroup), /*pow2=*/true);
    for (int i = first; i < first + kMxGroup; ++i)
      values[i] = decode(encode(values[i] / scale)) * scale;
  }
}

// `tokens` may reach the scales' pitch. Flattening keeps torch's inline functions from being
// emitted with wide instructions, where the linker could hand them to every caller.
template <class Isa>
__attribute__((flatten)) void quantize(const QuantizeProblem& p, Dtype dtype, TokenRange tokens) {
  with_element_type(dtype, [&](auto element) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      if (token < p.tokens) {
        quantize_row<Isa, decltype(element)>(p, token);
        continue;
      }
      for (int64_t group = 0; group < p.groups; ++group) {
        p.scales[group * scale_pitch(p.tokens) + token] = scale_for(0, p.pow2);
      }
    }
  });
}

}  // namespace
}  // namespace blockfp8::cpu
