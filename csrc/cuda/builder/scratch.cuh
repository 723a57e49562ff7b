// The memory of a layer of experts on a builder kernel, which needs each expert's rows together:
//
//   route -> scatter and quantize -> gate_up -> activate and quantize -> down -> combine
#pragma once

#include "cuda/launch.h"

namespace blockfp8::cuda::builder {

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

void launch_scatter(const ExpertsProblem& problem, const ExpertsScratch& scratch,
                    cudaStream_t stream);
void launch_activate(const ExpertsProblem& problem, const ExpertsScratch& scratch,
                     cudaStream_t stream);

}  // namespace blockfp8::cuda::builder
