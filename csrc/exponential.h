// The exponential for CPU kernels, of one float or of the compiler's vectors, with no branch.
#pragma once

#include "format.h"

namespace blockfp8 {
namespace {  // each instruction set's file compiles its own copy

// e^x for x <= 0, to about 2e-7. Below e^-60 it is 0, which keeps later products clear of slow
// subnormals. NaN stays NaN.
template <class Floats, class Words>
Floats exp_nonpositive(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves round(y) + 127 in the low bits of a sum
  const Floats biased = x * 1.44269504f + kRounder;
  const Floats n = biased - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, in two exact steps
  Floats series = r * (1.f / 720) + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  const Floats power = bit_cast<Floats>(bit_cast<Words>(biased) << 23);
  return x < -60.f ? Floats{} : series * power;
}

}  // namespace
}  // namespace blockfp8
