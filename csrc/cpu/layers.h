// Whole layers on one set of kernels, divided among torch's threads. Shapes are already checked.
#pragma once

#include "cpu/kernels.h"
#include "experts.h"

namespace blockfp8::cpu {

void run_quantize(const Kernels& kernels, const QuantizeProblem& problem, Dtype dtype);

// out [input.tokens, weight.features] = input @ weight^T, for a projection with one expert.
void run_gemm(const Kernels& kernels, const Quantized& input, const Projection& weight, void* out,
              Dtype dtype);

// Both steps. The codes go to scratch memory, not to where `input` says.
void run_linear(const Kernels& kernels, const QuantizeProblem& input, const Projection& weight,
                void* out, Dtype dtype);

void run_experts(const Kernels& kernels, const ExpertsProblem& problem, Dtype dtype);

}  // namespace blockfp8::cpu
