#include "instructions/matrices.h"

#include <cstring>

#include "instructions/floats.h"
#include "machine/tensor_map.h"

namespace gpusim {

Element::Element(const std::string& type) : bytes_(bytes_of(type)) {
  if (type == "tf32") return;
  require(bytes_ <= 2, "the simulator lacks products of this type");
  static std::map<std::string, std::vector<float>> tables;
  std::vector<float>& values = tables[type];
  for (u32 code = values.size(); code < 1u << 8 * bytes_; ++code) {
    values.push_back(type == "s8"   ? int8_t(code)
                     : type == "u8" ? code
                                    : FloatType(type).decode(code));
  }
  values_of_codes_ = values.data();
}

void Element::decode_row(const u8* row, float* values, int stride) const {
  const auto decode_all = [&]<class Code>(const Code* codes, auto decode) {
    for (size_t k = 0; k < kRowBytes / sizeof(Code); ++k) values[k * stride] = decode(codes[k]);
  };
  const auto look_up = [table = values_of_codes_](u32 code) { return table[code]; };
  if (bytes_ == 1) return decode_all(row, look_up);
  if (bytes_ == 2) return decode_all(reinterpret_cast<const u16*>(row), look_up);
  decode_all(reinterpret_cast<const u32*>(row), [](u32 bits) { return as_float(bits & ~0x1fffu); });
}

SharedMatrix::SharedMatrix(u64 descriptor, Element element, bool is_transposed)
    : start_((descriptor & 0x3fff) << 4),
      leading_((descriptor >> 16 & 0x3fff) << 4),
      stride_((descriptor >> 32 & 0x3fff) << 4),
      swizzle_bytes_(descriptor >> 62 ? 256 >> (descriptor >> 62) : 16),
      element_bytes_(element.bytes()),
      is_transposed_(is_transposed) {
  // A base offset, and Blackwell's absolute strides and 32-byte swizzle atoms.
  require(!(descriptor >> 49 & 15) && !(descriptor >> 61 & 1),
          "the simulator lacks this kind of descriptor");
}

u32 SharedMatrix::offset_of(u32 row, u32 byte) const {
  const bool is_swizzled = swizzle_bytes_ > 16;
  if (!is_transposed_) {
    return row % 8 * swizzle_bytes_ + row / 8 * stride_ +
           (is_swizzled ? byte : byte / 16 * leading_);
  }
  const u32 k = byte / element_bytes_, across = row * element_bytes_;
  return across % swizzle_bytes_ + k % 8 * swizzle_bytes_ +
         across / swizzle_bytes_ * (is_swizzled ? leading_ : stride_) +
         k / 8 * (is_swizzled ? stride_ : leading_);
}

Rows SharedMatrix::read(Block& block, int first_row, int rows) const {
  Rows result(kRowBytes * rows);
  const u32 run = is_transposed_ ? element_bytes_ : 16;
  for (int row = 0; row < rows; ++row) {
    for (u32 byte = 0; byte < kRowBytes; byte += run) {
      const u32 address = swizzled(start_ + offset_of(first_row + row, byte), swizzle_bytes_);
      memcpy(&result[kRowBytes * row + byte], block.shared(address, run, run), run);
    }
  }
  return result;
}

Rows read_fragment(Warp& w, const std::vector<int>& regs, int rows) {
  Rows result(kRowBytes * rows);
  const size_t eighths = rows / 8;
  for (size_t i = 0; i < regs.size(); ++i) {
    for (int l = 0; l < kWarpSize; ++l) {
      const size_t row = l / 4 + 8 * (i % eighths), byte = 16 * (i / eighths) + l % 4 * 4;
      memcpy(&result[kRowBytes * row + byte], &w[regs[i]][l], 4);
    }
  }
  return result;
}

float* multiply(const Rows& a, Element of_a, const Rows& b, Element of_b) {
  constexpr int kMostRows = 128, kMostColumns = 256;
  using Eight = float __attribute__((vector_size(32)));
  static Eight product[kMostRows * kMostColumns / 8], right[kRowBytes * kMostColumns / 8];
  const int rows = a.size() / kRowBytes, eights = b.size() / kRowBytes / 8;
  const int depth = kRowBytes / of_a.bytes();
  for (int n = 0; n < 8 * eights; ++n) {
    of_b.decode_row(&b[kRowBytes * n], reinterpret_cast<float*>(right) + n, 8 * eights);
  }
  // Eight rows at a time, so that eight sums are in flight.
  for (int top = 0; top < rows; top += 8) {
    float left[8][kRowBytes];
    for (int m = 0; m < 8; ++m) of_a.decode_row(&a[kRowBytes * (top + m)], left[m], 1);
    for (int n = 0; n < eights; ++n) {
      Eight sums[8] = {};
      for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 8
        for (int m = 0; m < 8; ++m) sums[m] += left[m][k] * right[k * eights + n];
      }
      for (int m = 0; m < 8; ++m) product[(top + m) * eights + n] = sums[m];
    }
  }
  return reinterpret_cast<float*>(product);
}

void accumulate(Warp& w, const float* product, const std::vector<int>& to,
                const std::vector<int>* from, Sums sums) {
  const int columns = 2 * to.size();
  for (size_t i = 0; i < to.size(); ++i) {
    const float* terms = product + 8 * (i / 2 % 2) * columns + 8 * (i / 4) + i % 2;
    const u64* before = w[from ? (*from)[i] : kZero];
    u64* after = w[to[i]];
    for (int l = 0; l < kWarpSize; ++l) {
      const float term = terms[l / 4 * columns + l % 4 * 2];
      if (sums == kFloats) {
        after[l] = bits_of(as_float(before[l]) + term);
      } else {
        const i64 sum = i64{int(before[l])} + i64(term);
        after[l] = sums == kSaturatingIntegers ? std::clamp<i64>(sum, INT32_MIN, INT32_MAX) : sum;
      }
    }
  }
}

}  // namespace gpusim
