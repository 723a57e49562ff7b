// What the three generations of tensor cores share: their operands, and the product itself.
#pragma once

#include <cmath>

#include "instructions/decode.h"

namespace gpusim {

constexpr int kRowBytes = 32;  // of an operand of one instruction, along the depth
using Rows = std::vector<u8>;

// The type of an operand's elements.
class Element {
 public:
  explicit Element(const std::string& type);

  int bytes() const { return bytes_; }
  void decode_row(const u8* row, float* values, int stride) const;

 private:
  int bytes_;
  const float* values_of_codes_ = nullptr;  // null for tf32
};

// A matrix in shared memory, as a descriptor gives it.
class SharedMatrix {
 public:
  SharedMatrix(u64 descriptor, Element element, bool is_transposed);
  Rows read(Block& block, int first_row, int rows) const;

 private:
  u32 offset_of(u32 row, u32 byte) const;

  u32 start_, leading_, stride_, swizzle_bytes_, element_bytes_;
  bool is_transposed_;
};

// A fragment in a warp's registers: A's has 16 rows, and B's 8.
Rows read_fragment(Warp& w, const std::vector<int>& regs, int rows);

// a @ b^T in float32, row by row. It lasts until the next call.
float* multiply(const Rows& a, Element of_a, const Rows& b, Element of_b);

// A scale factor of a block-scaled product.
inline double decode_e8m0(u8 code) { return code == 0xff ? NAN : std::ldexp(1.0, code - 127); }

enum Sums { kFloats, kWrappingIntegers, kSaturatingIntegers };

// Writes `from` plus a product of 16 rows to `to`. With no `from`, the product alone.
void accumulate(Warp& w, const float* product, const std::vector<int>& to,
                const std::vector<int>* from, Sums sums);

}  // namespace gpusim
