// Work on a tile of a matrix that lies under one scale, in loops that the compiler vectorises.
#pragma once

#include <cfloat>

#include "cpu/runs.h"

namespace blockfp8::cpu {
namespace {

// Calls `visit` with each row's real numbers and its codes.
template <class Visit>
void for_each_row(const Tile& tile, Visit visit) {
  with_element_type(tile.dtype, [&](auto element) {
    for (int64_t row = 0; row < tile.rows; ++row) {
      const int64_t start = tile.start + row * tile.stride;
      visit(static_cast<decltype(element)*>(tile.reals) + start, tile.codes + start, tile.columns);
    }
  });
}

template <class Isa>
__attribute__((flatten)) int32_t tile_amax(const Tile& tile) {
  int32_t amax = 0;
  for_each_row(tile, [&](const auto* reals, const uint8_t*, int64_t columns) {
    amax = std::max(amax, Runs<Isa>::amax(reals, columns));
  });
  return amax;
}

template <class Isa>
__attribute__((flatten)) void encode_tile(const Tile& tile, float scale) {
  for_each_row(tile, [=](const auto* reals, uint8_t* codes, int64_t columns) {
    Runs<Isa>::encode(reals, columns, scale, codes);
  });
}

__attribute__((flatten)) void decode_tile(const Tile& tile, float scale) {
  for_each_row(tile, [=](auto* __restrict reals, const uint8_t* __restrict codes, int64_t columns) {
    using Element = std::decay_t<decltype(reals[0])>;
    for (int64_t i = 0; i < columns; ++i) reals[i] = Element(decode(codes[i]) * scale);
  });
}

__attribute__((flatten)) Squares tile_squares(const Tile& tile, float scale) {
  // A sum for each lane, since the compiler may not reorder a single one. They count in units of
  // the scale, where no square can overflow.
  constexpr int kLanes = 32;
  float errors[kLanes] = {}, norms[kLanes] = {};
  if (scale < FLT_MIN) return {};
  const float inverse = 1 / scale;
  for_each_row(tile, [&](const auto* reals, const uint8_t* codes, int64_t columns) {
    const auto add = [&](int64_t first, int64_t count) {
      for (int64_t lane = 0; lane < count; ++lane) {
        const float real = float(reals[first + lane]) * inverse;
        const float error = real - decode(codes[first + lane]);
        errors[lane] += error * error;
        norms[lane] += real * real;
      }
    };
    int64_t first = 0;
    for (; first + kLanes <= columns; first += kLanes) add(first, kLanes);
    add(first, columns - first);
  });
  Squares sums{};
  for (int lane = 0; lane < kLanes; ++lane) {
    sums.error += double{errors[lane]} / inverse / inverse;
    sums.norm += double{norms[lane]} / inverse / inverse;
  }
  return sums;
}

template <class Isa>
constexpr TileKernels kTileKernels{tile_amax<Isa>, encode_tile<Isa>, decode_tile, tile_squares};

}  // namespace
}  // namespace blockfp8::cpu
