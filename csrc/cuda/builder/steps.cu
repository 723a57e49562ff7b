// The two quantizing steps of a layer of experts whose rows are sorted into slots.
#include "cuda/builder/scratch.cuh"
#include "cuda/dependent_launch.cuh"
#include "cuda/slices.cuh"

namespace blockfp8::cuda::builder {
namespace {

__device__ void store(const SlotRows& rows, int64_t slot, const SlicePlace& place, int64_t groups,
                      WideSlice::Codes codes, float scale) {
  if (place.starts_group()) rows.scales[slot * groups + place.group()] = scale;
  *reinterpret_cast<WideSlice::Codes*>(rows.codes + slot * groups * kGroup + place.column) = codes;
}

// Quantizes each token once, and writes it to the slot of each of its routes.
__global__ void __launch_bounds__(SlicePlace::kThreads)
    scatter_tokens(const ExpertsProblem p, const ExpertsScratch scratch) {
  const SlicePlace place(p.gate_up.groups);
  wait_for_previous_kernel();
  if (place.row >= p.tokens) return;

  WideSlice slice;
  slice.load(static_cast<const uint16_t*>(p.x) + place.row * p.row_stride, place.column, p.columns,
             p.column_stride, Real::kBFloat16);
  const float scale = slice.group_scale(p.pow2);
  const WideSlice::Codes codes = slice.encode(scale);
  for (int64_t choice = 0; choice < p.top_k; ++choice) {
    const int32_t slot = scratch.slots[place.row * p.top_k + choice];
    if (slot != kSkipped) store(scratch.gate_up, slot, place, p.gate_up.groups, codes, scale);
  }
}

// Quantizes activation(gate) * up.
__global__ void __launch_bounds__(SlicePlace::kThreads)
    activate_slots(const ExpertsProblem p, const ExpertsScratch scratch) {
  const SlicePlace place(p.down.groups);
  wait_for_previous_kernel();
  if (place.row >= scratch.first_slots[p.experts]) return;

  const int64_t width = p.down.depth();
  const uint16_t* row = scratch.gate_up.products + place.row * 2 * width + place.column;
  WideSlice slice, up;
  slice.widen(*reinterpret_cast<const WideSlice::Reals*>(row), Real::kBFloat16);
  up.widen(*reinterpret_cast<const WideSlice::Reals*>(row + width), Real::kBFloat16);
  slice.gate(p.activation, up);
  const float scale = slice.group_scale(p.pow2);
  store(scratch.down, place.row, place, p.down.groups, slice.encode(scale), scale);
}

}  // namespace

void launch_scatter(const ExpertsProblem& p, const ExpertsScratch& scratch, cudaStream_t stream) {
  DependentLaunch(SlicePlace::blocks(p.tokens, p.gate_up.groups), SlicePlace::kThreads, stream)
      .run("scatter", scatter_tokens, p, scratch);
}

void launch_activate(const ExpertsProblem& p, const ExpertsScratch& scratch, cudaStream_t stream) {
  DependentLaunch(SlicePlace::blocks(p.routes(), p.down.groups), SlicePlace::kThreads, stream)
      .run("activation", activate_slots, p, scratch);
}

}  // namespace blockfp8::cuda::builder
