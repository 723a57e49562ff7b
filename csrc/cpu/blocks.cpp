#include "cpu/blocks.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <vector>

#include "cpu/elements.h"

namespace blockfp8::cpu {
namespace {

// Cuts each block into tiles, so that threads can share even a single one.
class Tiling {
 public:
  explicit Tiling(const BlockedMatrix& matrix)
      : m_(matrix),
        width_(std::min(m_.width, kElements)),
        height_(std::min(m_.height, kElements / width_)),
        across_(ceil_div(m_.width, width_)),
        per_block_(across_ * ceil_div(m_.height, height_)),
        grid_columns_(ceil_div(m_.columns, m_.width)) {}

  int64_t blocks() const { return ceil_div(m_.rows, m_.height) * grid_columns_; }
  int64_t per_block() const { return per_block_; }
  int64_t count() const { return blocks() * per_block_; }

  // Calls visit(index, tile, scale). A block's tiles have neighbouring indices.
  template <class Visit>
  void for_each(const Visit& visit) const {
    const int64_t grain = 2 * kElements / (height_ * width_);
    torch::stable::parallel_for(0, count(), grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) visit(i, tile(i), m_.scales[i / per_block_]);
    });
  }

 private:
  static constexpr int64_t kElements = kGroup * kGroup;

  // In a partial block, it may be empty.
  Tile tile(int64_t index) const {
    const int64_t block = index / per_block_, within = index % per_block_;
    const int64_t top = block / grid_columns_ * m_.height, left = block % grid_columns_ * m_.width;
    const int64_t row = top + within / across_ * height_, column = left + within % across_ * width_;
    const int64_t rows = std::min({row + height_, top + m_.height, m_.rows}) - row;
    const int64_t columns = std::min({column + width_, left + m_.width, m_.columns}) - column;
    return {m_.reals, m_.dtype,  m_.codes, row * m_.columns + column, columns > 0 ? rows : 0,
            columns,  m_.columns};
  }

  const BlockedMatrix& m_;
  const int64_t width_, height_, across_, per_block_, grid_columns_;
};

double relative_error(const std::vector<Squares>& parts) {
  Squares total{};
  for (const Squares& part : parts) total += part;
  return total.norm == 0 ? 0 : std::sqrt(total.error / total.norm);
}

// Calls encode(row) for each of so many Q3_K blocks, and returns the rounding error.
template <class Encode>
double encode_rows(int64_t rows, const Encode& encode) {
  constexpr int64_t kTaskBlocks = 64;
  std::vector<Squares> of_task(ceil_div(rows, kTaskBlocks));
  torch::stable::parallel_for(0, of_task.size(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * kTaskBlocks; i < std::min(end * kTaskBlocks, rows); ++i)
      of_task[i / kTaskBlocks] += encode(i);
  });
  return relative_error(of_task);
}

}  // namespace

void quantize_blocks(const TileKernels& kernels, const BlockedMatrix& matrix, bool pow2) {
  const Tiling tiling(matrix);
  if (tiling.per_block() == 1) {  // then each is encoded while it is still in the cache
    return tiling.for_each([&](int64_t, const Tile& tile, float& scale) {
      kernels.encode(tile, scale = scale_for(kernels.amax(tile), pow2));
    });
  }
  std::vector<int32_t> maxima(tiling.count());
  tiling.for_each([&](int64_t i, const Tile& tile, float&) { maxima[i] = kernels.amax(tile); });
  for (int64_t block = 0; block < tiling.blocks(); ++block) {
    const auto first = maxima.begin() + block * tiling.per_block();
    matrix.scales[block] = scale_for(*std::max_element(first, first + tiling.per_block()), pow2);
  }
  tiling.for_each([&](int64_t, const Tile& tile, float scale) { kernels.encode(tile, scale); });
}

void dequantize_blocks(const TileKernels& kernels, const BlockedMatrix& matrix) {
  Tiling(matrix).for_each(
      [&](int64_t, const Tile& tile, float scale) { kernels.decode(tile, scale); });
}

double rounding_error(const TileKernels& kernels, const BlockedMatrix& matrix) {
  const Tiling tiling(matrix);
  std::vector<Squares> squares(tiling.count());
  tiling.for_each(
      [&](int64_t i, const Tile& tile, float scale) { squares[i] = kernels.squares(tile, scale); });
  return relative_error(squares);
}

double quantize_q3k(const Q3kKernels& kernels, const Rows& reals, uint8_t* blocks) {
  return encode_rows(reals.tokens, [&](int64_t i) {
    float values[q3k::kBlock];
    with_element_type(reals.dtype,
                      [&](auto element) { read_columns<decltype(element)>(reals, i, 0, values); });
    return kernels.encode_block(values, blocks + i * q3k::kBlockBytes);
  });
}

double quantize_q3k_with_feedback(const Q3kKernels& kernels, float* reals, int64_t rows,
                                  const q3k::Feedback& feedback, uint8_t* blocks) {
  return encode_rows(rows, [&](int64_t i) {
    return kernels.encode_block_with_feedback(reals + i * q3k::kBlock, feedback,
                                              blocks + i * q3k::kBlockBytes);
  });
}

}  // namespace blockfp8::cpu
