// How every quantizing kernel works: a thread takes a slice of a row, and eight of them a group.
// A `Job` says where values come from and where codes go:
//
//   count()                      how many slices there are
//   load(index, slice)           false if that slice's whole group is to be left out
//   store(index, codes, scale)
#pragma once

#include <cuda_fp8.h>

#include "cuda/launch.h"

namespace blockfp8::cuda {

constexpr int kSliceColumns = 16;  // two 16-byte loads and one 16-byte store
constexpr int kSlicesPerGroup = kGroup / kSliceColumns;

// Slices are numbered along the rows.
struct SlicePlace {
  int64_t row, column;

  BLOCKFP8_HOST_DEVICE SlicePlace(int64_t index, int64_t groups)
      : row(index / (groups * kSlicesPerGroup)),
        column(index * kSliceColumns - row * groups * kGroup) {}
  BLOCKFP8_HOST_DEVICE int64_t group() const { return column / kGroup; }
  BLOCKFP8_HOST_DEVICE bool starts_group() const { return column % kGroup == 0; }
};

// Eight bfloat16.
BLOCKFP8_HOST_DEVICE void widen(uint4 packed, float* values) {
  const uint32_t pairs[] = {packed.x, packed.y, packed.z, packed.w};
  for (int i = 0; i < 4; ++i) {
    values[2 * i] = bit_cast<float>(pairs[i] << 16);
    values[2 * i + 1] = bit_cast<float>(pairs[i] & 0xffff0000u);
  }
}

struct Slice {
  float values[kSliceColumns];

  // From bfloat16. Whatever lies outside the row's `columns` is zero.
  BLOCKFP8_HOST_DEVICE void load(const uint16_t* row, int64_t first, int64_t columns,
                                 int64_t stride) {
    const uint16_t* source = row + first * stride;
    const bool whole = first >= 0 && first + kSliceColumns <= columns;
    if (whole && stride == 1 && reinterpret_cast<uintptr_t>(source) % 16 == 0) {
      widen(reinterpret_cast<const uint4*>(source)[0], values);
      widen(reinterpret_cast<const uint4*>(source)[1], values + 8);
    } else {
      for (int i = 0; i < kSliceColumns; ++i) {
        const bool inside = first + i >= 0 && first + i < columns;
        values[i] = inside ? bit_cast<float>(uint32_t{source[i * stride]} << 16) : 0.0f;
      }
    }
  }

  BLOCKFP8_HOST_DEVICE int32_t amax_bits() const {
    int32_t amax = 0;
    for (const float value : values) amax = max(amax, magnitude_bits(value));
    return amax;
  }

  BLOCKFP8_HOST_DEVICE uint4 encode(float scale) const {
    const auto pair = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({values[i] / scale, values[i + 1] / scale}, __NV_SATFINITE,
                                      __NV_E4M3);
    };
    const auto four = [&](int i) { return pair(i) | pair(i + 2) << 16; };
    return {four(0), four(4), four(8), four(12)};
  }
};

constexpr int kSliceThreads = 128;

template <class Job>
__global__ void __launch_bounds__(kSliceThreads) quantize_slices(const Job job) {
  // In this order: a GEMM that starts now may then read all that earlier kernels wrote.
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();

  const int64_t index = int64_t{blockIdx.x} * kSliceThreads + threadIdx.x;
  Slice slice;
  if (index >= job.count() || !job.load(index, slice)) return;

  // A group's threads leave together, but a warp's need not.
  const unsigned group_lanes = 0xffu << (threadIdx.x % 32 / kSlicesPerGroup * kSlicesPerGroup);
  int32_t amax = slice.amax_bits();
  for (int distance = 1; distance < kSlicesPerGroup; distance *= 2) {
    amax = max(amax, __shfl_xor_sync(group_lanes, amax, distance));
  }
  const float scale = scale_for(amax, job.problem.pow2);
  job.store(index, slice.encode(scale), scale);
}

template <class Job>
void launch_slices(const Job& job, cudaStream_t stream) {
  if (job.count() == 0) return;
  cudaLaunchAttribute start_early{};
  start_early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  start_early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(ceil_div(job.count(), kSliceThreads)), dim3(kSliceThreads), 0, stream, &start_early, 1};
  check_launch("quantizer", cudaLaunchKernelEx(&config, quantize_slices<Job>, job));
}

}  // namespace blockfp8::cuda
