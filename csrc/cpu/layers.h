// Whole layers on one set of kernels, divided among torch's threads. Shapes are already checked.
#pragma once

#include <variant>

#include "cpu/kernels.h"
#include "experts.h"

namespace blockfp8::cpu {

struct E4m3Weight : Projection {
  bool is_mx, is_weight_only;
};

// A packed weight in any format.
struct Weight {
  template <class Format>
  Weight(const Format& weight) : packed(weight), features(weight.features) {}

  int64_t depth() const {
    return std::visit([](const auto& weight) { return weight.depth(); }, packed);
  }

  std::variant<E4m3Weight, q3k::Projection> packed;
  int64_t features;
};

using Experts = ExpertsProblemOf<Weight>;

void run_quantize(const Kernels& kernels, const QuantizeProblem& problem, Dtype dtype);

// out [input.tokens, weight.features] = input @ weight^T, for a projection with one expert.
void run_gemm(const Kernels& kernels, const Quantized& input, const Projection& weight, void* out,
              Dtype dtype);

// Both steps. The result has the input's dtype.
void run_linear(const Kernels& kernels, const Rows& input, const Weight& weight, void* out);

void run_experts(const Kernels& kernels, const Experts& problem, Dtype dtype);

}  // namespace blockfp8::cpu
