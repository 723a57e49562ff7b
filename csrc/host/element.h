// The types of number that the kernels read.
#pragma once

#include <cstdint>

namespace blockfp8::host {

enum class Element { kBFloat16, kFloat16, kFloat32 };

// Where element `i` of a row lies, in the order that simd.h widens them. The halves of each 16
// bfloat16s are interleaved, so that one shift widens the first half and one mask the second.
constexpr int64_t stored_index(Element element, int64_t i) {
  return element == Element::kBFloat16 ? i / 16 * 16 + i % 8 * 2 + i / 8 % 2 : i;
}

}  // namespace blockfp8::host
