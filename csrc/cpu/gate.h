// What lies between an expert's two products: activation(gate) * up.
#pragma once

#include "cpu/elements.h"
#include "exponential.h"

namespace blockfp8::cpu {
namespace {

inline float silu(float x) {
  const float decay = exp_nonpositive<float, uint32_t>(-std::fabs(x));
  return (x < 0 ? x * decay : x) / (1 + decay);
}

// `products` holds `width` of the gate's, and then as many of up's.
__attribute__((flatten)) void gate(Activation activation, const void* products, Dtype dtype,
                                   int64_t width, float* __restrict gated) {
  with_element_type(dtype, [&](auto element) {
    const auto* gates = static_cast<const decltype(element)*>(products);
    const auto run = [&](auto function) {
      for (int64_t i = 0; i < width; ++i) {
        gated[i] = function(float(gates[i])) * float(gates[width + i]);
      }
    };
    if (activation == Activation::kSilu) return run([](float x) { return silu(x); });
    run([&](float x) { return activate(activation, x); });
  });
}

}  // namespace
}  // namespace blockfp8::cpu
