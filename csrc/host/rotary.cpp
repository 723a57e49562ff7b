// Rotary position embedding, in place.
#include <torch/csrc/stable/library.h>

#include "host/tensors.h"

namespace blockfp8::host {
namespace {

// Turns each pair (x[i * step], y[i * step]) by angle i.
template <int kStep, typename T>
void turn_pairs(T* x, T* y, const T* cos, const T* sin, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    const float a = x[i * kStep], b = y[i * kStep], c = cos[i], s = sin[i];
    x[i * kStep] = a * c - b * s;
    y[i * kStep] = b * c + a * s;
  }
}

// `heads` is [tokens, heads * head_size]. A row of `cos_sin_cache` holds a position's cosines, then
// its sines. NeoX pairs the two halves of the rotated part, and GPT-J pairs neighbours.
void rotate_heads(const Tensor& heads, const Tensor& positions, int64_t head_size,
                  const Tensor& cos_sin_cache, bool is_neox) {
  const ScalarType dtype = heads.scalar_type();
  check_tensor("positions", positions, ScalarType::Long, {kAnySize});
  const int64_t tokens = positions.size(0);
  check_tensor("heads", heads, dtype, {tokens, kAnySize});
  check_tensor("cos_sin_cache", cos_sin_cache, dtype, {kAnySize, kAnySize});
  const int64_t width = heads.size(1), known = cos_sin_cache.size(0);
  const int64_t rotated = cos_sin_cache.size(1), pairs = rotated / 2;
  STD_TORCH_CHECK(head_size > 0 && width % head_size == 0, "head_size must divide ", width);
  STD_TORCH_CHECK(rotated % 2 == 0 && rotated <= head_size,
                  "the rotary size must be even and at most head_size");
  const int64_t* position = positions.const_data_ptr<int64_t>();
  for (int64_t token = 0; token < tokens; ++token) {
    STD_TORCH_CHECK(0 <= position[token] && position[token] < known, "position ", position[token],
                    " is outside cos_sin_cache");
  }

  dispatch_float("heads", heads, [&](auto zero) {
    using T = decltype(zero);
    const Vectors<T> rows(heads);
    const Vectors<const T> angles(cos_sin_cache);
    parallel_for_each(tokens, width, [&](int64_t token) {
      const T* cos = angles(position[token]);
      for (T* head = rows(token); head < rows(token) + width; head += head_size) {
        if (is_neox) {
          turn_pairs<1>(head, head + pairs, cos, cos + pairs, pairs);
        } else {
          turn_pairs<2>(head, head + 1, cos, cos + pairs, pairs);
        }
      }
    });
  });
}

void rotate(Tensor query, std::optional<Tensor> key, Tensor positions, int64_t head_size,
            Tensor cos_sin_cache, bool is_neox) {
  rotate_heads(query, positions, head_size, cos_sin_cache, is_neox);
  if (key) rotate_heads(*key, positions, head_size, cos_sin_cache, is_neox);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockfp8_host, m) {
  m.def(
      "rotate(Tensor(a!) query, Tensor(b!)? key, Tensor positions, int head_size, "
      "Tensor cos_sin_cache, bool is_neox) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8_host, CPU, m) { m.impl("rotate", TORCH_BOX(&rotate)); }

}  // namespace blockfp8::host
