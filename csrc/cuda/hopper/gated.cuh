// The end of the experts' first GEMM: activation(gate) * up, quantized as the second one's input.
#pragma once

#include "cuda/hopper/problem.h"
#include "cuda/slices.cuh"

namespace blockfp8::cuda::hopper {

// The lanes that hold one group of a route call this together. Both products come rounded to 16
// bits, as they would be if they had been stored.
template <int kColumns>
__device__ __forceinline__ void store_gated(const Problem& p, int route, int column,
                                            typename Slice<kColumns>::Reals gate_reals,
                                            typename Slice<kColumns>::Reals up_reals) {
  Slice<kColumns> gated, up;
  gated.widen(gate_reals, p.real);
  up.widen(up_reals, p.real);
  gated.gate(p.out.activation, up);
  const float scale = gated.group_scale(p.pow2);
  const uint64_t place = uint64_t(route) * p.out_columns() + column;
  uint8_t* codes = static_cast<uint8_t*>(p.out.rows) + place;
  *reinterpret_cast<typename Slice<kColumns>::Codes*>(codes) = gated.encode(scale);
  if (column % kGroup == 0) p.out.gated_scales[place / kGroup] = scale;
}

}  // namespace blockfp8::cuda::hopper
