// Softmax attention in one pass over the keys, a span at a time.
//
// Spans start at fixed positions and every sum runs in key order, so a row's result does not
// depend on the rows beside it: prefill, chunked prefill and decode agree bit for bit.
#include "host/attention_kernel.h"

#include <cfloat>
#include <cmath>

#include "host/simd.h"

namespace blockfp8::host {
namespace {

// A span's keys, values and scores stay in the nearest caches while every row uses them.
constexpr int kSpanTiles = 8;
constexpr int kSpan = kSpanTiles * kTile;
constexpr int kTilesAhead = 4;

constexpr int64_t clamp(int64_t x, int64_t low, int64_t high) {
  return x < low ? low : x > high ? high : x;
}

// An R x 16N block of a matrix product, held in registers.
template <int R, int N>
struct Block {
  Floats sums[R][N * kVectorsPer16] = {};

  // Adds the outer product of a[r * a_stride] and the 16 elements at each b + offsets[n].
  template <typename T, typename Offsets>
  [[gnu::always_inline]] void add(const float* a, int64_t a_stride, const T* b, Offsets offsets) {
#pragma GCC unroll 16
    for (int v = 0; v < N * kVectorsPer16; ++v) {
      const Floats column = widen(b + offsets(v / kVectorsPer16), v % kVectorsPer16);
#pragma GCC unroll 4
      for (int r = 0; r < R; ++r) sums[r][v] += a[r * a_stride] * column;
    }
  }

  // Calls visit(row, column, vector) for every vector of the block.
  template <typename Visit>
  [[gnu::always_inline]] void for_each(Visit visit) const {
#pragma GCC unroll 16
    for (int v = 0; v < N * kVectorsPer16; ++v) {
#pragma GCC unroll 4
      for (int r = 0; r < R; ++r) visit(r, v * kLanes, sums[r][v]);
    }
  }
};

// Fewer rows take wider blocks, since it needs eight independent sums to keep the FMA units busy.
constexpr int block_width(int rows) { return 4 / rows; }

template <typename T>
class Attention {
 public:
  explicit Attention(const Task& task) : task_(task), head_size_(task.head_size) {}

  void run() {
    const int rows = task_.num_rows;
    for (int r = 0; r < rows; ++r) {
      const bool has_sink = task_.rows[r].sink != -INFINITY;
      max_[r] = has_sink ? task_.rows[r].sink : -FLT_MAX;
      sum_[r] = has_sink;
    }
    std::memset(task_.outputs, 0, rows * head_size_ * sizeof(float));

    const int64_t end = task_.rows[rows - 1].position + 1;
    for (start_ = task_.rows[0].first_key / kTile * kTile; start_ < end; start_ += num_keys_) {
      num_keys_ = clamp(end - start_, 0, kSpan - start_ % kSpan);
      find_tiles(end);
      int r = 0;
      for (; r + 4 <= rows; r += 4) attend_span<4>(r);
      if (rows - r == 3) attend_span<3>(r);
      if (rows - r == 2) attend_span<2>(r);
      if (rows - r == 1) attend_span<1>(r);
    }

    for (int r = 0; r < rows; ++r) scale_output(r, 1 / sum_[r]);
  }

 private:
  void find_tiles(int64_t end) {
    num_tiles_ = (num_keys_ + kTile - 1) / kTile;
    for (int t = 0; t < num_tiles_ + kTilesAhead; ++t) {
      const int64_t key = clamp(start_ + t * kTile, 0, (end - 1) / kTile * kTile);
      tiles_[t] = task_.page_ids[key / task_.page_tokens] * task_.page_stride +
                  key % task_.page_tokens * 2 * head_size_;
    }
  }

  template <int R>
  void attend_span(int row) {
    constexpr int N = block_width(R);
    int tile = 0;
    for (; tile + N <= num_tiles_; tile += N) score_keys<R, N>(row, tile);
    for (; tile < num_tiles_; ++tile) score_keys<R, 1>(row, tile);

    for (int r = 0; r < R; ++r) {
      adjust_scores(task_.rows[row + r], scores_[r]);
      weigh_scores(row + r, scores_[r]);
    }

    int64_t column = 0;
    for (; column + N * kTile <= head_size_; column += N * kTile) add_values<R, N>(row, column);
    for (; column < head_size_; column += kTile) add_values<R, 1>(row, column);
  }

  template <int R, int N>
  void score_keys(int row, int tile) {
    const T* pages = static_cast<const T*>(task_.pages);
    const float* queries = task_.queries + row * head_size_;
    Block<R, N> block;
#pragma GCC unroll 2
    for (int64_t d = 0; d < head_size_; ++d) {
      block.add(queries + d, head_size_, pages + d * kTile,
                [&](int n) { return tiles_[tile + n]; });
      // Hardware foresees neither the order of the values nor where the next keys lie.
      if (row == 0) {
        for (int n = 0; n < N; ++n) {
          __builtin_prefetch(pages + tiles_[tile + n] + (head_size_ + d) * kTile);
          __builtin_prefetch(pages + tiles_[tile + n + kTilesAhead] + d * kTile);
        }
      }
    }
    block.for_each([&](int r, int i, Floats x) { store(scores_[r] + tile * kTile + i, x); });
  }

  // Applies the soft cap, ALiBi and the mask. The mask overwrites, since the slots after a
  // request's last token may hold anything.
  void adjust_scores(const Row& row, float* scores) const {
    const int width = num_tiles_ * kTile;
    if (const float cap = task_.soft_cap; cap != 0) {
      for (int i = 0; i < width; i += kLanes) store(scores + i, cap * tanh(load(scores + i) / cap));
    }
    if (row.alibi_slope != 0) {
      const int distance = start_ - row.position;
      for (int i = 0; i < width; ++i) scores[i] += row.alibi_slope * (distance + i);
    }
    const int first = clamp(row.first_key - start_, 0, width);
    const int end = clamp(row.position + 1 - start_, 0, width);
    for (int i = 0; i < first; ++i) scores[i] = -INFINITY;
    for (int i = end; i < width; ++i) scores[i] = -INFINITY;
  }

  // Turns scores into weights relative to the row's running maximum, and rescales what earlier
  // spans have summed if that maximum grows.
  void weigh_scores(int row, float* scores) {
    const int width = num_tiles_ * kTile;
    Floats maxima = splat(max_[row]);
    for (int i = 0; i < width; i += kLanes) {
      const Floats x = load(scores + i);
      maxima = x > maxima ? x : maxima;
    }
    if (const float max = max_lanes(maxima); max > max_[row]) {
      const float decay = exp_nonpositive(splat(max_[row] - max))[0];
      scale_output(row, decay);
      sum_[row] *= decay;
      max_[row] = max;
    }
    Floats sums = {};
    for (int i = 0; i < width; i += kLanes) {
      const Floats weights = exp_nonpositive(load(scores + i) - max_[row]);
      store(scores + i, weights);
      sums += weights;
    }
    sum_[row] += sum_lanes(sums);
  }

  template <int R, int N>
  void add_values(int row, int64_t column) {
    const T* values = static_cast<const T*>(task_.pages) + kTile * head_size_ + column;
    Block<R, N> block;
    for (int t = 0; t < num_tiles_; ++t) {
      const int keys = clamp(num_keys_ - t * kTile, 0, kTile);
#pragma GCC unroll 2
      for (int k = 0; k < keys; ++k) {
        block.add(scores_[0] + t * kTile + k, kSpan, values + tiles_[t] + k * head_size_,
                  [](int n) { return n * kTile; });
      }
    }
    float* outputs = task_.outputs + row * head_size_ + column;
    block.for_each([&](int r, int i, Floats x) {
      float* output = outputs + r * head_size_ + i;
      store(output, load(output) + x);
    });
  }

  void scale_output(int row, float factor) {
    float* output = task_.outputs + row * head_size_;
    for (int64_t i = 0; i < head_size_; i += kLanes) store(output + i, load(output + i) * factor);
  }

  const Task& task_;
  const int64_t head_size_;
  float max_[kMaxRows];
  float sum_[kMaxRows];

  // The current span.
  int64_t start_;
  int num_keys_;
  int num_tiles_;
  int64_t tiles_[kSpanTiles + kTilesAhead];  // offsets into task_.pages
  alignas(64) float scores_[4][kSpan];
};

}  // namespace

#ifdef BLOCKFP8_AVX2
void attend_avx2(const Task& task) {
#else
void attend_portable(const Task& task) {
#endif
  switch (task.element) {
    case Element::kBFloat16:
      return Attention<BFloat16Bits>(task).run();
    case Element::kFloat16:
      return Attention<Float16Bits>(task).run();
    case Element::kFloat32:
      return Attention<float>(task).run();
  }
}

}  // namespace blockfp8::host
