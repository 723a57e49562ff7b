// For Intel's matrix unit, as on Sapphire Rapids and later.
//
// A decoded block is already laid out as AMX takes it: a pair of columns to a row. Even one token
// runs here, so that no result depends on its batch. Memory bounds that case either way.
#include "cpu/avx512_bf16.h"

namespace blockfp8::cpu {
namespace {

constexpr int kRows = 16;   // of a tile, each a cache line long
constexpr int kDepth = 32;  // of one product
static_assert(2 * kRows - 1 <= kOperandPadding);

// Tiles 0 to 3 hold the sums of 32 tokens by 32 features, 4 and 5 the tokens, and 6 and 7 the
// weights.
struct alignas(kCacheLine) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};

  constexpr TileShapes() {
    for (int tile = 0; tile < 8; ++tile) row_bytes[tile] = kCacheLine, rows[tile] = kRows;
  }
};
constexpr TileShapes kShapes;

struct Amx : Avx512Bf16 {
  static constexpr bool kDecodesInRegisters = false;

  // Holds the tiles for one task. torch's own kernels shape them otherwise.
  class MatrixUnit {
   public:
    MatrixUnit() { _tile_loadconfig(&kShapes); }
    ~MatrixUnit() { _tile_release(); }

    // Adds the block's product with so many rows of `operands` to their totals. The vector units
    // scale each patch of sums while the matrix unit works on the next.
    template <int kSpan, class Block, class Totals>
    void multiply(const Block& block, const Operand* operands, const float* token_scales,
                  int64_t tokens, Totals* totals) {
      asm volatile("" ::: "memory");  // the compiler does not know that a tile's load reads memory
      Patch earlier{};
      const auto add_earlier = [&] {
        const Sums* scales = block.scales[earlier.span] + 2 * earlier.strip;
        for (int64_t row = 0; row < earlier.rows; ++row) {
          const int64_t token = earlier.token + row;
          BLOCKFP8_UNROLL for (int i = 0; i < 2; ++i) {
            totals[token][2 * earlier.strip + i] +=
                sums_[row][i] * (scales[i] * token_scales[token]);
          }
        }
      };
      for (int64_t token = 0; token < tokens; token += 2 * kRows) {
        const int64_t rows = std::min<int64_t>(2 * kRows, tokens - token);
        for (int strip = 0; strip < kPanel / (2 * kLanes); ++strip) {
          for (int span = 0; span < kGroup / kSpan; ++span) {
            clear_sums();
            BLOCKFP8_UNROLL for (int column = span * kSpan; column < (span + 1) * kSpan;
                                 column += kDepth) {
              add_product(operands + token * kGroup + column, block.weights[column / 2][strip][0],
                          rows > kRows);
            }
            add_earlier();
            store_sums(rows > kRows);
            earlier = {token, rows, strip, span};
          }
        }
      }
      add_earlier();
    }

   private:
    struct Patch {
      int64_t token, rows;
      int strip, span;
    };

    static void clear_sums() {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }

    static void add_product(const Operand* tokens, const Decoded (&weights)[2],
                            bool has_lower_half) {
      constexpr int kTokenBytes = kGroup * sizeof(Operand),
                    kPairBytes = 2 * kPanel * sizeof(Operand);
      _tile_loadd(4, tokens, kTokenBytes);
      _tile_loadd(6, &weights[0], kPairBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, &weights[1], kPairBytes);
      _tile_dpbf16ps(1, 4, 7);
      if (!has_lower_half) return;
      _tile_loadd(5, tokens + kRows * kGroup, kTokenBytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }

    void store_sums(bool has_lower_half) {
      _tile_stored(0, &sums_[0][0], sizeof(sums_[0]));
      _tile_stored(1, &sums_[0][1], sizeof(sums_[0]));
      if (!has_lower_half) return;
      _tile_stored(2, &sums_[kRows][0], sizeof(sums_[0]));
      _tile_stored(3, &sums_[kRows][1], sizeof(sums_[0]));
    }

    alignas(kCacheLine) Sums sums_[2 * kRows][2];
  };
};

}  // namespace

const Kernels kAmx = Gemm<Amx>::kKernels;

}  // namespace blockfp8::cpu
