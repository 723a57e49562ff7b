// Unquantized linear layers, for the cases in which torch has no fast product of 16-bit matrices.
#include <torch/csrc/stable/library.h>

#include <memory>
#include <optional>

#include "host/linear_kernel.h"
#include "host/tensors.h"

namespace blockfp8::host {
namespace {

void multiply(const LinearBlock& block) {
#ifdef __x86_64__
  if (uses_avx512()) return multiply_avx512(block);
  if (uses_avx2()) return multiply_avx2(block);
#endif
  multiply_portable(block);
}

Tensor linear(Tensor x, Tensor weight, std::optional<Tensor> bias) {
  const ScalarType dtype = x.scalar_type();
  check_tensor("x", x, dtype, {kAnySize, kAnySize});
  const int64_t tokens = x.size(0), depth = x.size(1);
  check_tensor("weight", weight, dtype, {kAnySize, depth});
  const int64_t features = weight.size(0);
  if (bias) check_tensor("bias", *bias, dtype, {features});
  STD_TORCH_CHECK(weight.is_contiguous() && depth % kDepthMultiple == 0,
                  "weight must be contiguous, and its columns a multiple of ", kDepthMultiple);
  const Tensor output = empty_on_cpu(x, {tokens, features});
  struct alignas(64) Line {
    float values[kDepthMultiple];
  };
  const std::unique_ptr<Line[]> widened(new Line[tokens * depth / kDepthMultiple]);

  dispatch_float("x", x, [&](auto zero) {
    using T = decltype(zero);
    const Vectors<const T> inputs(x), weights(weight);
    const auto operands = [&](int64_t token) {
      return reinterpret_cast<float*>(widened.get()) + token * depth;
    };
    const Vectors<T> outputs(output);
    const T* biases = bias ? static_cast<const T*>(bias->data_ptr()) : nullptr;
    parallel_for_each(tokens, depth, [&](int64_t token) {
      for (int64_t i = 0; i < depth; i += kDepthMultiple) {
        for (int j = 0; j < kDepthMultiple; ++j) {
          operands(token)[i + j] = inputs(token)[i + stored_index(kElement<T>, j)];
        }
      }
    });

    const int64_t across = (features + kBlockFeatures - 1) / kBlockFeatures;
    const int64_t down = (tokens + kBlockTokens - 1) / kBlockTokens;
    parallel_for_each(down * across, kBlockFeatures * depth, [&](int64_t index) {
      const int64_t token = index / across * kBlockTokens, first = index % across * kBlockFeatures;
      const int64_t height = std::min<int64_t>(kBlockTokens, tokens - token);
      const int64_t width = std::min<int64_t>(kBlockFeatures, features - first);
      float sums[kBlockTokens][kBlockFeatures];
      multiply({kElement<T>, height, width, depth, operands(token), weights(first), sums});
      for (int64_t t = 0; t < height; ++t) {
        for (int64_t f = 0; f < width; ++f) {
          outputs(token + t)[first + f] = sums[t][f] + (biases ? float(biases[first + f]) : 0);
        }
      }
    });
  });
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockfp8_host, m) {
  m.def("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8_host, CPU, m) { m.impl("linear", TORCH_BOX(&linear)); }

}  // namespace blockfp8::host
