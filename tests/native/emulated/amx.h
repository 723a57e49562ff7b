// AMX's intrinsics, after the pseudocode of Intel's manual. What would fault on a CPU aborts here.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

struct EmulatedTiles {
  struct Tile {
    int rows, row_bytes;  // zero until it is configured
    uint32_t words[16][16];
  } tiles[8];

  Tile& operator[](int index) {
    if (!tiles[index].rows) abort();
    return tiles[index];
  }
};
inline thread_local EmulatedTiles emulated_tiles;

inline void _tile_release() { emulated_tiles = {}; }

inline void _tile_loadconfig(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  _tile_release();
  for (int i = 0; i < 64; ++i) {
    const bool is_reserved = (2 <= i && i < 16) || (32 <= i && i < 48) || 56 <= i;
    if (bytes[0] != 1 || (is_reserved && bytes[i])) abort();
  }
  for (int i = 0; i < 8; ++i) {
    auto& tile = emulated_tiles.tiles[i];
    tile.rows = bytes[48 + i], tile.row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8;
    if (tile.rows > 16 || tile.row_bytes > 64) abort();
  }
}

inline void _tile_zero(int index) { memset(emulated_tiles[index].words, 0, 16 * 64); }

inline void _tile_loadd(int index, const void* source, long stride) {
  auto& tile = emulated_tiles[index];
  for (int row = 0; row < tile.rows; ++row) {
    memcpy(tile.words[row], static_cast<const char*>(source) + row * stride, tile.row_bytes);
  }
}

inline void _tile_stored(int index, void* target, long stride) {
  const auto& tile = emulated_tiles[index];
  for (int row = 0; row < tile.rows; ++row) {
    memcpy(static_cast<char*>(target) + row * stride, tile.words[row], tile.row_bytes);
  }
}

// The pairs' first and second halves are summed apart. Subnormal inputs count as zero.
inline void _tile_dpbf16ps(int sums, int left, int right) {
  auto &c = emulated_tiles[sums], &a = emulated_tiles[left], &b = emulated_tiles[right];
  if (c.rows != a.rows || a.row_bytes != 4 * b.rows || c.row_bytes != b.row_bytes) abort();
  typedef float Floats __attribute__((vector_size(64)));
  typedef uint32_t Words __attribute__((vector_size(64)));
  Floats as[2][16], bs[2][16];
  for (int half = 0; half < 2; ++half) {
    for (int row = 0; row < 16; ++row) {
      const auto widen = [&](const uint32_t (&pairs)[16], Floats& to) {
        Words bits;
        for (int i = 0; i < 16; ++i) {
          const uint32_t wide = half ? pairs[i] & 0xffff0000 : pairs[i] << 16;
          bits[i] = wide & 0x7f800000 ? wide : 0;
        }
        to = Floats(bits);
      };
      widen(a.words[row], as[half][row]);
      widen(b.words[row], bs[half][row]);
    }
  }
  for (int m = 0; m < c.rows; ++m) {
    Floats halves[2] = {}, total;
    for (int k = 0; k < b.rows; ++k) {
      for (int half = 0; half < 2; ++half) halves[half] += as[half][m][k] * bs[half][k];
    }
    memcpy(&total, c.words[m], sizeof(total));
    total += halves[0] + halves[1];
    memcpy(c.words[m], &total, c.row_bytes);
  }
}
