// The activations' quantizers.
#pragma once

#include "cpu/runs.h"

namespace blockfp8::cpu {
namespace {

// Groups that lie whole in a contiguous row are read where they are.
template <class Element, class Visit>
void with_group(const QuantizeProblem& p, int64_t token, int64_t group, Visit visit) {
  const int64_t first = group * kGroup - p.lead;
  if (p.column_stride == 1 && first >= 0 && first + kGroup <= p.columns) {
    return visit(static_cast<const Element*>(p.x) + token * p.row_stride + first);
  }
  alignas(kCacheLine) float values[kGroup];
  read_columns<Element>(p, token, first, values);
  visit(values);
}

// Each scale is worked out a group ahead, so that encoding need not wait for it.
template <class Isa, class Element>
void quantize_row(const QuantizeProblem& p, int64_t token) {
  float* scales = p.scales + token;
  const int64_t pitch = scale_pitch(p.tokens);
  for (int64_t group = -1; group < p.groups; ++group) {
    if (group + 1 < p.groups) {
      with_group<Element>(p, token, group + 1, [&](const auto* reals) {
        scales[(group + 1) * pitch] = scale_for(Runs<Isa>::amax(reals, kGroup), p.pow2);
      });
    }
    if (group >= 0) {
      with_group<Element>(p, token, group, [&](const auto* reals) {
        Runs<Isa>::encode(reals, kGroup, scales[group * pitch],
                          p.codes + (token * p.groups + group) * kGroup);
      });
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
