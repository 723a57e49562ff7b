// What cuTensorMapEncodeTiled writes. The real layout is opaque, so this one is our own.
#pragma once

#include "base.h"

namespace gpusim {

struct TensorMap {
  static constexpr u32 kMark = 0x7e4503a9;
  u64 address;
  u64 unused;                  // libraries clear a bit here, to work around a driver's fault
  u64 extents[5], strides[5];  // in elements and in bytes; strides[0] is an element's size
  u32 box[5], rank, swizzle_bytes, mark;
};
static_assert(sizeof(TensorMap) == 128);

// Swizzling permutes the 16-byte pieces of each row by the row's place in 1024 bytes.
inline u32 swizzled(u32 address, u32 swizzle_bytes) {
  return swizzle_bytes > 16 ? address ^ (address >> 7 & (swizzle_bytes / 16 - 1)) << 4 : address;
}

}  // namespace gpusim
