// What the CPU and CUDA bindings share of the quantize_rows op.
#pragma once

#include "linear_ops.h"

namespace blockfp8 {

// Checks `x`, and allocates its codes and a scale for each of its rows.
inline Activations allocate_rows(const Tensor& x) {
  check_tensor("x", x, 2, x.scalar_type(), x);
  STD_TORCH_CHECK(x.numel() > 0, "x must not be empty");
  return {empty_beside(x, {x.size(0), x.size(1)}, ScalarType::Byte),
          empty_beside(x, {x.size(0), 1}, ScalarType::Float)};
}

}  // namespace blockfp8
