// RMS normalization in one op. In torch it takes eight, each on caches that the weights have
// flushed.
#include <torch/csrc/stable/library.h>

#include <cmath>

#include "host/tensors.h"

namespace blockfp8::host {
namespace {

// Rounds where vLLM's definition does: before the weight is applied, and after.
template <typename T, typename Input>
void normalize(Input input, const T* weight, T* __restrict out, int64_t width, float epsilon) {
  constexpr int kLanes = 16;  // the compiler may not reorder a single sum
  float squares[kLanes] = {}, sum = 0;
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) squares[lane] += input(i + lane) * input(i + lane);
  }
  for (; i < width; ++i) sum += input(i) * input(i);
  for (const float square : squares) sum += square;
  const float factor = 1 / std::sqrt(sum / width + epsilon);
  for (i = 0; i < width; ++i) out[i] = T(input(i) * factor) * weight[i];
}

template <typename T>
T* elements(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

// Checks `x` [..., width], and returns the number of its rows.
int64_t count_rows(const Tensor& x, const Tensor& weight) {
  STD_TORCH_CHECK(x.dim() > 0 && x.is_contiguous(), "x must be contiguous");
  check_tensor("weight", weight, x.scalar_type(), {x.sizes().back()});
  return x.numel() ? x.numel() / weight.numel() : 0;
}

Tensor rms_norm(Tensor x, Tensor weight, double epsilon) {
  const int64_t rows = count_rows(x, weight), width = weight.numel();
  const Tensor output = empty_on_cpu(x, x.sizes());
  dispatch_float("x", x, [&](auto zero) {
    using T = decltype(zero);
    const T *inputs = elements<T>(x), *weights = elements<T>(weight);
    T* outputs = elements<T>(output);
    parallel_for_each(rows, width, [&](int64_t row) {
      const auto input = [values = inputs + row * width](int64_t i) { return float(values[i]); };
      normalize(input, weights, outputs + row * width, width, epsilon);
    });
  });
  return output;
}

// Returns the norm of x + residual, and that sum.
std::tuple<Tensor, Tensor> add_rms_norm(Tensor x, Tensor residual, Tensor weight, double epsilon) {
  const int64_t rows = count_rows(x, weight), width = weight.numel();
  STD_TORCH_CHECK(count_rows(residual, weight) == rows, "x and residual must have one size");
  const Tensor output = empty_on_cpu(x, x.sizes()), sum = empty_on_cpu(x, x.sizes());
  dispatch_float("x", x, [&](auto zero) {
    using T = decltype(zero);
    const T *inputs = elements<T>(x), *residuals = elements<T>(residual);
    const T* weights = elements<T>(weight);
    T *outputs = elements<T>(output), *sums = elements<T>(sum);
    parallel_for_each(rows, width, [&](int64_t row) {
      const auto input = [a = inputs + row * width, b = residuals + row * width](int64_t i) {
        return float(a[i]) + float(b[i]);
      };
      T* __restrict rounded = sums + row * width;
      for (int64_t i = 0; i < width; ++i) rounded[i] = input(i);
      normalize(input, weights, outputs + row * width, width, epsilon);
    });
  });
  return {output, sum};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockfp8_host, m) {
  m.def("rms_norm(Tensor x, Tensor weight, float epsilon) -> Tensor");
  m.def(
      "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float epsilon) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8_host, CPU, m) {
  m.impl("rms_norm", TORCH_BOX(&rms_norm));
  m.impl("add_rms_norm", TORCH_BOX(&add_rms_norm));
}

}  // namespace blockfp8::host
