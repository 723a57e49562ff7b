// The two passes of a quantizer over neighbouring values: their largest magnitude, and their codes.
//
// Most inputs are bfloat16, which the compiler would widen and narrow one by one. Here each 32-bit
// lane keeps two of them. Beside Sums, Words and kLanes, `Isa` provides:
//   largest(halves)   of the 16-bit numbers in a vector, none of them negative
//   narrow(a, b)      those of two vectors, none over 255, as bytes in their order
//   encode_run        a quicker way for the first values under a finite scale; returns their number
#pragma once

#include <cfloat>
#include <type_traits>

#include "cpu/elements.h"

namespace blockfp8::cpu {
namespace {

struct EncodesByDivision {
  static int64_t encode_run(const BFloat16*, int64_t, float, uint8_t*) { return 0; }
};

template <class Isa>
struct Runs {
  using Floats = typename Isa::Sums;
  using Words = typename Isa::Words;
  typedef int32_t Ints __attribute__((vector_size(sizeof(Words))));
  typedef int16_t Halves __attribute__((vector_size(sizeof(Words))));
  static constexpr int kStep = 2 * Isa::kLanes;
  static constexpr int64_t kValuesAhead = 2048;  // a page, since hardware stops at the end of each

  template <class Element>
  static int32_t amax(const Element* reals, int64_t count) {
    int64_t done = 0;
    int16_t largest = 0;
    if constexpr (std::is_same_v<Element, BFloat16>) {
      Halves maxima = {};
      // A long run comes from memory, which delivers several streams faster than one.
      const int64_t quarter = count / (4 * kStep) * kStep, ahead = std::max(count, kValuesAhead);
      for (int64_t i = 0; i < quarter; i += kStep) {
        BLOCKFP8_UNROLL for (int stream = 0; stream < 4; ++stream) {
          const BFloat16* values = reals + stream * quarter + i;
          __builtin_prefetch(values + ahead, /*rw=*/0, /*locality=*/2);
          const Halves magnitudes = Halves(load(values)) & 0x7fff;
          maxima = magnitudes > maxima ? magnitudes : maxima;
        }
      }
      done = 4 * quarter;
      largest = Isa::largest(Words(maxima));
    }
    return std::max(largest << 16, amax_bits(reals + done, count - done));
  }

  // The scale must be one under which they all fit.
  template <class Element>
  static void encode(const Element* __restrict reals, int64_t count, float scale,
                     uint8_t* __restrict codes) {
    int64_t done = 0;
    if constexpr (std::is_same_v<Element, BFloat16>) {
      const int64_t whole = scale <= FLT_MAX ? count / (2 * kStep) * 2 * kStep : 0;
      done = Isa::encode_run(reals, whole, scale, codes);
      _Pragma("GCC unroll 2") for (; done < whole; done += 2 * kStep) {
        const Words bytes = Isa::narrow(encode_pairs(load(reals + done), scale),
                                        encode_pairs(load(reals + done + kStep), scale));
        memcpy(codes + done, &bytes, sizeof(bytes));
      }
    }
    for (int64_t i = done; i < count; ++i) codes[i] = cpu::encode(float(reals[i]) / scale);
  }

 private:
  static Words load(const BFloat16* reals) {
    Words words;
    memcpy(&words, reals, sizeof(words));
    return words;
  }

  // Each code takes its value's 16 bits.
  static Words encode_pairs(Words pairs, float scale) {
    const Words magnitudes = pairs & 0x7fff7fff;
    const auto code = [&](Words bits) {
      return Words(round_magnitude<Ints>(Floats(bits) / scale));
    };
    return (code(magnitudes << 16) & 0xffff) | code(magnitudes & 0xffff0000) << 16 |
           (pairs ^ magnitudes) >> 8;
  }
};

}  // namespace
}  // namespace blockfp8::cpu
