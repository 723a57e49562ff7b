// Looks for the scales with the least squared error, weighted by importance, in three steps:
//   1. each run's ideal scale: many candidates of both signs, each refitted by least squares;
//   2. the block's scale, among candidates, with the best neighbour of each run's 6-bit scale;
//   3. a least-squares refit of the block's scale.
// With feedback, the values are then rounded one by one, each making up for those before it.
#include "cpu/q3k_search.h"

#include <algorithm>

#include "cpu/elements.h"

namespace blockfp8::cpu::q3k {
namespace {

using torch::headeronly::Half;

#ifdef __AVX2__
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kVectors = kRuns / kLanes;
using Floats = float __attribute__((vector_size(4 * kLanes)));  // a lane for each of some runs

constexpr float kLargestHalf = 65504, kSmallestHalf = 0x1p-24f;
constexpr float kLargest = kLargestHalf * kScaleBias * kQuantBias;

// What a run's largest value is tried as, before rounding: first + step * i, for i below count.
constexpr struct {
  float first, step;
  int count;
} kPeakQuants[] = {{-2.9f, -0.11f, 19}, {2.4f, 0.11f, 13}};
// What the largest ideal scale is tried as.
constexpr float kPeakScales[] = {-32, -31, -30, -29, -28, -27, -33, 31};

// A value's error counts 1 + this * x * x / (the block's mean of x * x) times. Large weights matter
// most to a model: zero gives 1.5% less plain error, but SmolLM2-1.7B's predictions diverge 40%
// more.
constexpr float kEmphasis = 0.3f;
// Feedback moves the values that the scales were fitted to, so they are fitted again to the moved
// ones, and the best of this many fits is kept.
constexpr int kTries = 3;

struct Runs {
  Floats values[kRun], importance[kRun], products[kRun];
};

// The nearest integer from -bias to bias - 1.
Floats nearest(Floats x, float bias) {
  const Floats least = -bias - Floats{}, most = bias - 1 - Floats{};
  x = x > least ? x : least;
  x = x < most ? x : most;
  return x + 0x1.8p23f - 0x1.8p23f;
}

// In one order, whatever the width of the vectors.
float sum(const Floats (&of_runs)[kVectors]) {
  float parts[4] = {};
  for (int run = 0; run < kRuns; ++run) parts[run % 4] += of_runs[run / kLanes][run % kLanes];
  return parts[0] + parts[1] + parts[2] + parts[3];
}

Floats magnitude(Floats x) { return x < 0 ? -x : x; }

// Zero for a divisor far below the finest step of the format.
Floats inverse(Floats x) { return magnitude(x) < 1e-12f ? Floats{} : 1 / x; }

float nearest_half(float scale) {
  const float size = std::clamp(std::fabs(scale), kSmallestHalf, kLargestHalf);
  return scale == 0 ? 0 : std::copysign(float(Half(size)), scale);
}

// `importance` gives that of each column.
template <class Importance>
void arrange(const float (&values)[kBlock], Importance importance, Runs (&block)[kVectors]) {
  for (int i = 0; i < kBlock; ++i) {
    Runs& runs = block[i / kRun / kLanes];
    runs.values[i % kRun][i / kRun % kLanes] = values[i];
    runs.importance[i % kRun][i / kRun % kLanes] = importance(i);
  }
  Floats squares[kVectors] = {};
  for (int v = 0; v < kVectors; ++v)
    for (const Floats x : block[v].values) squares[v] += x * x;
  const Floats per_rms = inverse(std::sqrt(sum(squares) / kBlock) - Floats{});
  for (Runs& runs : block) {
    for (int i = 0; i < kRun; ++i) {
      const Floats relative = runs.values[i] * per_rms;
      runs.importance[i] *= 1 + kEmphasis * relative * relative;
      runs.products[i] = runs.importance[i] * runs.values[i];
    }
  }
}

// The weighted sums of x * q and of q * q, for the quants q nearest to x * factor.
struct Moments {
  Floats cross = {}, square = {};

  Moments() = default;
  Moments(const Runs& runs, Floats factor) {
    BLOCKFP8_UNROLL for (int i = 0; i < kRun; ++i) {
      const Floats q = nearest(runs.values[i] * factor, kQuantBias);
      cross += runs.products[i] * q;
      square += runs.importance[i] * q * q;
    }
  }

  // By how much less the weighted error is with these quants at `scale` than with zeros.
  Floats gain(Floats scale) const { return scale * (2 * cross - scale * square); }
};

Floats ideal_scales(const Runs& runs) {
  Floats peak = {}, best = {}, best_gain = {};
  for (const Floats x : runs.values) peak = magnitude(x) > magnitude(peak) ? x : peak;
  const Floats per_peak = inverse(peak);
  for (const auto [first, step, count] : kPeakQuants) {
    for (int i = 0; i < count; ++i) {
      const Moments moments(runs, (first + step * i) * per_peak);
      const Floats scale = moments.cross * inverse(moments.square), gain = scale * moments.cross;
      best = gain > best_gain ? scale : best;
      best_gain = gain > best_gain ? gain : best_gain;
    }
  }
  return best;
}

struct Fit {
  float block_scale;
  Floats run_scales[kVectors] = {};
  float gain = 0;
  float refitted = 0;  // the best block scale for these quants and 6-bit scales

  Fit(const Runs (&block)[kVectors], const Floats (&ideal)[kVectors], float scale)
      : block_scale(nearest_half(scale)) {
    Floats gains[kVectors], cross[kVectors], square[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const Floats centre = ideal[v] * inverse(block_scale - Floats{});
      Floats best_gain = {};
      Moments best;
      for (const float neighbour : {0, -1, 1}) {
        const Floats six_bits = nearest(centre + neighbour, kScaleBias);
        const Moments moments(block[v], inverse(block_scale * six_bits));
        const Floats gain = moments.gain(block_scale * six_bits);
        const auto is_better = gain > best_gain;
        run_scales[v] = is_better ? six_bits : run_scales[v];
        best.cross = is_better ? moments.cross : best.cross;
        best.square = is_better ? moments.square : best.square;
        best_gain = is_better ? gain : best_gain;
      }
      gains[v] = best_gain;
      cross[v] = best.cross * run_scales[v];
      square[v] = best.square * run_scales[v] * run_scales[v];
    }
    gain = sum(gains);
    if (sum(square) > 0) refitted = sum(cross) / sum(square);
  }
};

Fit best_fit(const Runs (&block)[kVectors]) {
  Floats ideal[kVectors];
  float peak = 0;
  for (int v = 0; v < kVectors; ++v) {
    ideal[v] = ideal_scales(block[v]);
    for (int i = 0; i < kLanes; ++i)
      peak = std::fabs(ideal[v][i]) > std::fabs(peak) ? ideal[v][i] : peak;
  }
  Fit best(block, ideal, peak / kPeakScales[0]);
  const auto consider = [&](float scale) {
    if (const Fit fit(block, ideal, scale); fit.gain > best.gain) best = fit;
  };
  for (size_t i = 1; i < std::size(kPeakScales); ++i) consider(peak / kPeakScales[i]);
  consider(best.refitted);
  return best;
}

// Fills in the values that round as feedback wants, and returns the loss.
float feed_back(const float* values, const Feedback& feedback, const Fit& fit,
                float (&targets)[kBlock], float (&rounded)[kBlock]) {
  float carried[kBlock] = {}, loss = 0;
  for (int step = 0; step < kBlock; ++step) {
    const int column = feedback.columns[step], run = column / kRun;
    const float* row = feedback.factor + step * kBlock;
    const float scale = fit.block_scale * fit.run_scales[run / kLanes][run % kLanes];
    const float target = targets[column] = values[step] + carried[step] / row[step];
    rounded[step] = scale * nearest(target * inverse(scale - Floats{}), kQuantBias)[0];
    const float error = values[step] - rounded[step], left = (target - rounded[step]) * row[step];
    for (int later = step & -kLanes; later < kBlock; ++later) carried[later] += error * row[later];
    loss += left * left;
  }
  return loss;
}

Squares pack(const Runs (&block)[kVectors], const Fit& fit, uint8_t* bytes) {
  memset(bytes, 0, kBlockBytes);
  Squares squares{};
  for (int v = 0; v < kVectors; ++v) {
    const Floats scale = fit.block_scale * fit.run_scales[v], factor = inverse(scale);
    Floats errors = {}, norms = {};
    for (int i = 0; i < kRun; ++i) {
      const Floats x = block[v].values[i], q = nearest(x * factor, kQuantBias);
      errors += (x - scale * q) * (x - scale * q);
      norms += x * x;
      for (int lane = 0; lane < kLanes; ++lane) {
        const int column = (v * kLanes + lane) * kRun + i, group = column / 32;
        const int stored = int(q[lane]) + kQuantBias;
        bytes[kHighBits + column % 32] |= stored >> 2 << group;
        bytes[kLowBits + group / 4 * 32 + column % 32] |= (stored & 3) << group % 4 * 2;
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const int run = v * kLanes + lane, stored = int(fit.run_scales[v][lane]) + kScaleBias;
      bytes[kRunScales + run % 8] |= (stored & 15) << run / 8 * 4;
      bytes[kRunScales + 8 + run % 4] |= stored >> 4 << run / 4 * 2;
      squares += {errors[lane], norms[lane]};
    }
  }
  const Half block_scale(fit.block_scale);
  memcpy(bytes + kCodeBytes, &block_scale, sizeof(block_scale));
  return squares;
}

bool fits(const float (&values)[kBlock]) {
  return amax_bits(values, kBlock) <= magnitude_bits(kLargest);
}

}  // namespace

// Flattened, as `quantize` in quantize.h is.
__attribute__((flatten)) Squares BLOCKFP8_Q3K_SEARCH::encode_block(const float (&values)[kBlock],
                                                                   uint8_t* bytes) {
  if (!fits(values)) return {NAN, NAN};
  Runs block[kVectors];
  arrange(values, [](int) { return 1.f; }, block);
  return pack(block, best_fit(block), bytes);
}

__attribute__((flatten)) Squares BLOCKFP8_Q3K_SEARCH::encode_block_with_feedback(
    float* values, const Feedback& feedback, uint8_t* bytes) {
  float targets[kBlock], importance[kBlock], rounded[kBlock], best[kBlock];
  for (int step = 0; step < kBlock; ++step) {
    const float relative = feedback.factor[step * kBlock + step] / feedback.factor[0];
    targets[feedback.columns[step]] = values[step];
    importance[feedback.columns[step]] = relative * relative;
  }
  if (!fits(targets)) return {NAN, NAN};
  const auto of_column = [&](int column) { return importance[column]; };
  Runs block[kVectors];
  arrange(targets, of_column, block);
  Squares squares{};
  float least = INFINITY;
  for (int i = 0; i < kTries; ++i) {
    const Fit fit = best_fit(block);
    const float loss = feed_back(values, feedback, fit, targets, rounded);
    arrange(targets, of_column, block);
    if (i == 0 || loss < least) {
      least = loss;
      squares = pack(block, fit, bytes);
      std::copy_n(rounded, kBlock, best);
    }
  }
  std::copy_n(best, kBlock, values);
  return squares;
}

}  // namespace blockfp8::cpu::q3k
