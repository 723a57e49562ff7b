// The 1x128 quantizer. It lays its scales out as the builder kernels' TMA reads them.
#include "cuda/dependent_launch.cuh"
#include "cuda/slices.cuh"

namespace blockfp8::cuda {
namespace {

__global__ void __launch_bounds__(SlicePlace::kThreads)
    quantize_groups(const QuantizeProblem p, const Real real) {
  const SlicePlace place(p.groups);
  wait_for_previous_kernel();
  if (place.row >= scale_pitch(p.tokens)) return;

  const bool is_token = place.row < p.tokens;
  WideSlice slice;
  slice.load(static_cast<const uint16_t*>(p.x) + place.row * p.row_stride, place.column - p.lead,
             is_token ? p.columns : 0, p.column_stride, real);
  const float scale = slice.group_scale(p.pow2);
  if (place.starts_group()) p.scales[place.group() * scale_pitch(p.tokens) + place.row] = scale;
  uint8_t* codes = p.codes + place.row * p.groups * kGroup + place.column;
  if (is_token) *reinterpret_cast<WideSlice::Codes*>(codes) = slice.encode(scale);
}

}  // namespace

void launch_quantize(const QuantizeProblem& problem, Real real, cudaStream_t stream) {
  const int64_t blocks = SlicePlace::blocks(scale_pitch(problem.tokens), problem.groups);
  if (blocks == 0) return;
  DependentLaunch(blocks, SlicePlace::kThreads, stream)
      .run("quantizer", quantize_groups, problem, real);
}

}  // namespace blockfp8::cuda
