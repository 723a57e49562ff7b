// The few types and helpers that every part of the simulator uses.
#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <stdexcept>
#include <string>

namespace gpusim {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

constexpr int kWarpSize = 32;
using Mask = u32;  // a bit for each lane of a warp
constexpr Mask kAllLanes = ~0u;

using Work = std::function<void()>;

// A kernel did what a card forbids, or what the simulator lacks.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw Fault(otherwise);
}

constexpr u64 round_up(u64 size, u64 step) { return (size + step - 1) / step * step; }

inline std::string hex(u64 value) {
  char text[24];
  snprintf(text, sizeof text, "0x%lx", value);
  return text;
}

// For `for (int lane : SetBits{mask})`.
struct SetBits {
  Mask rest;

  SetBits begin() const { return *this; }
  SetBits end() const { return {0}; }
  int operator*() const { return __builtin_ctz(rest); }
  void operator++() { rest &= rest - 1; }
  bool operator==(const SetBits&) const = default;
};

}  // namespace gpusim
