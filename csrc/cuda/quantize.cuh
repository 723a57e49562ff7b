// The 1x128 quantizer of a linear layer, which writes its scales as the GEMM's TMA reads them.
#pragma once

#include "cuda/slices.cuh"

namespace blockfp8::cuda {

struct QuantizeJob {
  QuantizeProblem problem;

  BLOCKFP8_HOST_DEVICE int64_t count() const {
    return scale_pitch(problem.tokens) * problem.groups * kSlicesPerGroup;
  }

  BLOCKFP8_HOST_DEVICE bool load(int64_t index, Slice& slice) const {
    const QuantizeProblem& p = problem;
    const SlicePlace place(index, p.groups);
    slice.load(static_cast<const uint16_t*>(p.x) + place.row * p.row_stride, place.column - p.lead,
               place.row < p.tokens ? p.columns : 0, p.column_stride);
    return true;
  }

  BLOCKFP8_HOST_DEVICE void store(int64_t index, uint4 codes, float scale) const {
    const QuantizeProblem& p = problem;
    const SlicePlace place(index, p.groups);
    if (place.starts_group()) p.scales[place.group() * scale_pitch(p.tokens) + place.row] = scale;
    if (place.row < p.tokens) reinterpret_cast<uint4*>(p.codes)[index] = codes;
  }
};

}  // namespace blockfp8::cuda
