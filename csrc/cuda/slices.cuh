// A slice is one thread's columns of a row. Neighbouring lanes hold the other slices of its group.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>

#include "cuda/launch.h"

namespace blockfp8::cuda {

// Moves in as few loads or stores as can be.
template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  uint32_t at[kCount];
};

// Two values, rounded to 16 bits each.
__device__ __forceinline__ uint32_t pack(float low, float high, Real real) {
  return real == Real::kFloat16 ? bit_cast<uint32_t>(__floats2half2_rn(low, high))
                                : bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

// A power of two as e8m0. Any other scale gives its NaN, so that it cannot be cut short unseen.
__device__ __forceinline__ uint32_t exponent_of(float scale) {
  const uint32_t bits = bit_cast<uint32_t>(scale);
  return bits & 0x807fffff ? 0xff : bits >> 23;
}

// A group's scales take four bytes: one float, or four exponents. The first lane of each span
// stores its own.
template <int kSpan>
__device__ __forceinline__ void store_scale(void* group_scales, int64_t column, float scale) {
  if (column % kSpan != 0) return;
  if constexpr (kSpan == kGroup) {
    *static_cast<float*>(group_scales) = scale;
  } else {
    static_cast<uint8_t*>(group_scales)[column % kGroup / kSpan] = exponent_of(scale);
  }
}

template <int kColumns>
struct Slice {
  static constexpr int kPerGroup = kGroup / kColumns;
  using Reals = Words<kColumns / 2>;
  using Codes = Words<kColumns / 4>;

  float values[kColumns];

  __device__ void widen(const Reals reals, Real real) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const uint32_t word = reals.at[i];
      const float2 pair = real == Real::kFloat16 ? __half22float2(bit_cast<__half2>(word))
                                                 : float2{bit_cast<float>(word << 16),
                                                          bit_cast<float>(word & ~0xffffu)};
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }

  __device__ Reals narrow(Real real) const {
    Reals reals;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i)
      reals.at[i] = pack(values[2 * i], values[2 * i + 1], real);
    return reals;
  }

  // Whatever lies outside the row's `columns` is zero.
  __device__ void load(const uint16_t* row, int64_t first, int64_t columns, int64_t stride,
                       Real real) {
    const uint16_t* source = row + first * stride;
    const bool is_whole = first >= 0 && first + kColumns <= columns;
    Reals reals{};
    if (is_whole && stride == 1 && reinterpret_cast<uintptr_t>(source) % alignof(Reals) == 0) {
      reals = *reinterpret_cast<const Reals*>(source);
    } else {
#pragma unroll
      for (int i = 0; i < kColumns; ++i, source += stride) {
        if (first + i >= 0 && first + i < columns)
          reals.at[i / 2] |= uint32_t{*source} << i % 2 * 16;
      }
    }
    widen(reals, real);
  }

  // From the gate's values to activation(gate) * up.
  __device__ void gate(Activation activation, const Slice& up) {
    const auto apply = [&](Activation constant) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) values[i] = activate(constant, values[i]) * up.values[i];
    };
    if (activation == Activation::kSilu) {
      apply(Activation::kSilu);
    } else if (activation == Activation::kGelu) {
      apply(Activation::kGelu);
    } else {
      apply(Activation::kGeluTanh);
    }
  }

  __device__ int32_t amax_bits() const {
    int32_t amax = 0;
#pragma unroll
    for (const float value : values) amax = max(amax, magnitude_bits(value));
    return amax;
  }

  // The lanes that hold kSpan columns call this together. The rest of their warp need not.
  template <int kSpan = kGroup>
  __device__ float group_scale(bool pow2) const {
    constexpr int kLanes = kSpan / kColumns;
    const unsigned lanes = ~0u >> (32 - kLanes) << (threadIdx.x % 32 / kLanes * kLanes);
    int32_t amax = amax_bits();
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      amax = max(amax, __shfl_xor_sync(lanes, amax, distance));
    }
    return scale_for(amax, pow2);
  }

  __device__ Codes encode(float scale) const {
    // Under an infinite scale, finite values must still give zero.
    const float reciprocal = __frcp_rn(scale), finite_scale = fminf(scale, FLT_MAX);
    const auto divide = [&](float x) { return quotient(x, finite_scale, reciprocal); };
    const auto pair = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({divide(values[i]), divide(values[i + 1])}, __NV_SATFINITE,
                                      __NV_E4M3);
    };
    Codes codes;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) codes.at[i] = pair(4 * i) | pair(4 * i + 2) << 16;
    return codes;
  }
};

// Two 16-byte loads give one 16-byte store.
constexpr int kSliceColumns = 16;
using WideSlice = Slice<kSliceColumns>;

// Where a slice lies, in a kernel that has a thread for each. They are numbered along the rows.
struct SlicePlace {
  static constexpr int kThreads = 128;

  int64_t row, column;

  __device__ explicit SlicePlace(int64_t groups) {
    const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
    row = index / (groups * WideSlice::kPerGroup);
    column = index * kSliceColumns - row * groups * kGroup;
  }

  static int64_t blocks(int64_t rows, int64_t groups) {
    return ceil_div(rows * groups * WideSlice::kPerGroup, kThreads);
  }
  __device__ int64_t group() const { return column / kGroup; }
  __device__ bool starts_group() const { return column % kGroup == 0; }
};

}  // namespace blockfp8::cuda
