// The steps of a layer of experts that lie around its two GEMMs, as one thread's work each:
//
//   route -> scatter and quantize -> gate_up -> activate and quantize -> down -> combine
#pragma once

#include <cuda_bf16.h>

#include "cuda/slices.cuh"
#include "experts.h"

namespace blockfp8::cuda {

// Hands out parts of one allocation. Given none, it only counts.
class Arena {
 public:
  static constexpr int kAlignment = 256;

  explicit Arena(void* base) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t start = used_;
    used_ += round_up(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(base_ + start);
  }
  int64_t used() const { return used_; }

 private:
  uintptr_t base_;
  int64_t used_ = 0;
};

// The inputs and outputs of one projection, a row for each slot.
struct SlotRows {
  uint8_t* codes;      // [slots, depth]
  float* scales;       // [slots, groups]
  uint16_t* products;  // [slots, features], bfloat16

  SlotRows(Arena& arena, int64_t slots, const Projection& projection)
      : codes(arena.take<uint8_t>(slots * projection.depth())),
        scales(arena.take<float>(slots * projection.groups)),
        products(arena.take<uint16_t>(slots * projection.features)) {}

  BLOCKFP8_HOST_DEVICE void store(int64_t slot, const SlicePlace& place, int64_t groups,
                                  uint4 slice_codes, float scale) const {
    if (place.starts_group()) scales[slot * groups + place.group()] = scale;
    *reinterpret_cast<uint4*>(codes + slot * groups * kGroup + place.column) = slice_codes;
  }
};

struct ExpertsScratch {
  int32_t* slots;        // [routes]
  int32_t* first_slots;  // [experts + 1]; the last is how many slots are in use
  SlotRows gate_up, down;

  ExpertsScratch(Arena& arena, const ExpertsProblem& p)
      : slots(arena.take<int32_t>(p.routes())),
        first_slots(arena.take<int32_t>(p.experts + 1)),
        gate_up(arena, p.routes(), p.gate_up),
        down(arena, p.routes(), p.down) {}
};

// A counting sort by one block of threads, with a barrier after each phase. The order within an
// expert differs from run to run, but no row's result depends on its place.
struct Routing {
  ExpertsProblem problem;
  ExpertsScratch scratch;

  BLOCKFP8_HOST_DEVICE void clear(int32_t* counts, int thread, int threads) const {
    for (int64_t expert = thread; expert < problem.experts; expert += threads) counts[expert] = 0;
  }

  BLOCKFP8_HOST_DEVICE void count(int32_t* counts, int thread, int threads) const {
    for (int64_t route = thread; route < problem.routes(); route += threads) {
      const int32_t id = problem.ids[route];
      scratch.slots[route] = problem.is_expert(id) ? increment(counts + id) : kSkipped;
    }
  }

  // Calls `describe(expert, first slot, slots)` for this thread's experts.
  template <class Describe>
  BLOCKFP8_HOST_DEVICE void lay_out(const int32_t* counts, int thread, int threads,
                                    const Describe& describe) const {
    for (int64_t expert = thread; expert <= problem.experts; expert += threads) {
      int32_t first = 0;
      for (int64_t earlier = 0; earlier < expert; ++earlier) first += counts[earlier];
      scratch.first_slots[expert] = first;
      if (expert < problem.experts) describe(expert, first, counts[expert]);
    }
  }

  BLOCKFP8_HOST_DEVICE void place(int thread, int threads) const {
    for (int64_t route = thread; route < problem.routes(); route += threads) {
      const int32_t id = problem.ids[route];
      if (problem.is_expert(id)) scratch.slots[route] += scratch.first_slots[id];
    }
  }

 private:
  BLOCKFP8_HOST_DEVICE static int32_t increment(int32_t* counter) {
#ifdef __CUDA_ARCH__
    return atomicAdd(counter, 1);
#else
    return (*counter)++;
#endif
  }
};

// Quantizes each token once, and writes it to the slot of each of its routes.
struct ScatterJob {
  ExpertsProblem problem;
  ExpertsScratch scratch;

  BLOCKFP8_HOST_DEVICE int64_t count() const {
    return problem.tokens * problem.gate_up.groups * kSlicesPerGroup;
  }

  BLOCKFP8_HOST_DEVICE bool load(int64_t index, Slice& slice) const {
    const ExpertsProblem& p = problem;
    const SlicePlace place(index, p.gate_up.groups);
    slice.load(static_cast<const uint16_t*>(p.x) + place.row * p.row_stride, place.column,
               p.columns, p.column_stride);
    return true;
  }

  BLOCKFP8_HOST_DEVICE void store(int64_t index, uint4 codes, float scale) const {
    const SlicePlace place(index, problem.gate_up.groups);
    for (int64_t choice = 0; choice < problem.top_k; ++choice) {
      const int32_t slot = scratch.slots[place.row * problem.top_k + choice];
      if (slot != kSkipped)
        scratch.gate_up.store(slot, place, problem.gate_up.groups, codes, scale);
    }
  }
};

// Quantizes activation(gate) * up.
struct ActivateJob {
  ExpertsProblem problem;
  ExpertsScratch scratch;

  BLOCKFP8_HOST_DEVICE int64_t count() const {
    return problem.routes() * problem.down.groups * kSlicesPerGroup;
  }

  BLOCKFP8_HOST_DEVICE bool load(int64_t index, Slice& slice) const {
    const SlicePlace place(index, problem.down.groups);
    if (place.row >= scratch.first_slots[problem.experts]) return false;
    const int64_t width = problem.down.depth();
    const uint16_t* row = scratch.gate_up.products + place.row * 2 * width;
    Slice up;
    slice.load(row, place.column, width, 1);
    up.load(row + width, place.column, width, 1);
    for (int i = 0; i < kSliceColumns; ++i) {
      slice.values[i] = activate(problem.activation, slice.values[i]) * up.values[i];
    }
    return true;
  }

  BLOCKFP8_HOST_DEVICE void store(int64_t index, uint4 codes, float scale) const {
    const SlicePlace place(index, problem.down.groups);
    scratch.down.store(place.row, place, problem.down.groups, codes, scale);
  }
};

// Adds up each token's routes in their own order, eight columns a thread.
struct Combine {
  ExpertsProblem problem;
  ExpertsScratch scratch;

  BLOCKFP8_HOST_DEVICE int64_t count() const { return problem.tokens * problem.down.features / 8; }

  BLOCKFP8_HOST_DEVICE void run(int64_t index) const {
    const ExpertsProblem& p = problem;
    const int64_t per_row = p.down.features / 8, token = index / per_row;
    const auto* products = reinterpret_cast<const uint4*>(scratch.down.products) + index % per_row;
    float totals[8] = {};
    for (int64_t route = token * p.top_k; route < (token + 1) * p.top_k; ++route) {
      if (const int32_t slot = scratch.slots[route]; slot == kSkipped) {
        for (float& total : totals) total += p.without_expert(route);
      } else {
        float values[8];
        widen(products[slot * per_row], values);
        for (int i = 0; i < 8; ++i) totals[i] += p.weights[route] * values[i];
      }
    }
    const auto pair = [&](int i) {
      return bit_cast<uint32_t>(__floats2bfloat162_rn(totals[i], totals[i + 1]));
    };
    static_cast<uint4*>(p.out)[index] = {pair(0), pair(2), pair(4), pair(6)};
  }
};

void launch_step(const ScatterJob& job, cudaStream_t stream);
void launch_step(const ActivateJob& job, cudaStream_t stream);
void launch_step(const Combine& combine, cudaStream_t stream);

}  // namespace blockfp8::cuda
