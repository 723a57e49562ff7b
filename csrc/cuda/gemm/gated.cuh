// The end of the experts' first GEMM: activation(gate) * up, quantized as the second one's input.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/slices.cuh"

namespace blockfp8::cuda::gemm {

template <int kColumns, int kSpan>
struct Gated {
  typename Slice<kColumns>::Codes codes;
  float scale;

  // The lanes that hold one span of a route do this together. Both products come rounded to 16
  // bits, as they would be if they had been stored.
  __device__ Gated(const Problem& p, typename Slice<kColumns>::Reals gate_reals,
                   typename Slice<kColumns>::Reals up_reals) {
    Slice<kColumns> gated, up;
    gated.widen(gate_reals, p.real);
    up.widen(up_reals, p.real);
    gated.gate(p.out.activation, up);
    scale = gated.template group_scale<kSpan>(p.pow2);
    codes = gated.encode(scale);
  }

  // Returns where the codes from `column` on belong.
  __device__ uint8_t* store_scale(const Problem& p, int route, int column) const {
    const uint64_t place = uint64_t(route) * p.out_columns() + column;
    cuda::store_scale<kSpan>(p.out.gated_scales + place / kGroup, column, scale);
    return static_cast<uint8_t*>(p.out.rows) + place;
  }

  // For columns that are neighbours.
  __device__ void store(const Problem& p, int route, int column) const {
    *reinterpret_cast<decltype(codes)*>(store_scale(p, route, column)) = codes;
  }
};

}  // namespace blockfp8::cuda::gemm
