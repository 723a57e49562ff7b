// The quantizer, with a scale for each kSpan columns. It lays its scales out as the builder
// kernels' TMA reads them.
#include "cuda/dependent_launch.cuh"
#include "cuda/slices.cuh"

namespace blockfp8::cuda {
namespace {

template <int kSpan>
__global__ void __launch_bounds__(SlicePlace::kThreads)
    quantize_groups(const QuantizeProblem p, const Real real) {
  const SlicePlace place(p.groups);
  wait_for_previous_kernel();
  if (place.row >= scale_pitch(p.tokens)) return;

  const bool is_token = place.row < p.tokens;
  WideSlice slice;
  slice.load(static_cast<const uint16_t*>(p.x) + place.row * p.row_stride, place.column - p.lead,
             is_token ? p.columns : 0, p.column_stride, real);
  const float scale = slice.group_scale<kSpan>(p.pow2);
  store_scale<kSpan>(p.scales + place.group() * scale_pitch(p.tokens) + place.row, place.column,
                     scale);
  uint8_t* codes = p.codes + place.row * p.groups * kGroup + place.column;
  if (is_token) *reinterpret_cast<WideSlice::Codes*>(codes) = slice.encode(scale);
}

template <int kSpan>
void launch(const QuantizeProblem& problem, Real real, cudaStream_t stream) {
  const int64_t blocks = SlicePlace::blocks(scale_pitch(problem.tokens), problem.groups);
  if (blocks == 0) return;
  DependentLaunch(blocks, SlicePlace::kThreads, stream)
      .run("quantizer", quantize_groups<kSpan>, problem, real);
}

}  // namespace

void launch_quantize(const QuantizeProblem& problem, Real real, cudaStream_t stream) {
  launch<kGroup>(problem, real, stream);
}

void launch_quantize_mxfp8(const QuantizeProblem& problem, Real real, cudaStream_t stream) {
  launch<kMxGroup>(problem, real, stream);
}

}  // namespace blockfp8::cuda
