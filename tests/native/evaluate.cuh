// Runs one problem of a CUTLASS launch on host memory. It knows only what the kernel knows: the
// pointers, strides and layouts among its arguments.
#pragma once

#include <algorithm>
#include <cute/tensor.hpp>

namespace blockfp8::cuda {

inline bool aligned_for_tma(const void* pointer, int64_t row_bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % 16 == 0 && row_bytes % 16 == 0;
}

// Returns what is wrong with the CuTe tensors, or null once `d` is written.
template <class A, class B, class AScales, class BScales, class D>
const char* evaluate(A a, B b, AScales a_scales, BScales b_scales, D d, float alpha) {
  using namespace cute;
  // can_implement looks at shapes alone, and in a grouped kernel at nothing.
  const int64_t d_row = std::max<int64_t>(stride<0>(d), stride<1>(d));
  if (!aligned_for_tma(a.data(), stride<0>(a))) return "A is misaligned";
  if (!aligned_for_tma(b.data(), stride<0>(b))) return "B is misaligned";
  if (!aligned_for_tma(d.data(), d_row * sizeof(*d.data()))) return "D is misaligned";

  const int depth = size<1>(a), depth_per_scale = size<1, 0>(a_scales.layout());
  for (int row = 0; row < size<0>(d); ++row) {
    for (int column = 0; column < size<1>(d); ++column) {
      float total = 0;
      for (int first = 0; first < depth; first += depth_per_scale) {
        float sum = 0;
        for (int i = first; i < std::min(depth, first + depth_per_scale); ++i) {
          sum += float(a(row, i, 0)) * float(b(column, i, 0));
        }
        total += sum * (a_scales(row, first, 0) * b_scales(column, first, 0));
      }
      d(row, column, 0) = typename D::value_type(total * alpha);
    }
  }
  return nullptr;
}

}  // namespace blockfp8::cuda
