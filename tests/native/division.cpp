// Holds the GPU quantizers' `quotient` to a true division, wherever a last bit could change a code.
//
// That is only beside a tie between two codes. Powers of two change no rounding, so it is enough to
// try every significand of a scale, with every significand of a tie. Prints how many quotients
// differ, and how many would with the reciprocal alone.
#include <cstdio>

#include "format.h"

using namespace blockfp8;

int main() {
  int64_t corrected = 0, uncorrected = 0;
  for (int sixteenths = 16; sixteenths < 32; ++sixteenths) {
    for (int offset = -2; offset <= 2; ++offset) {
      for (int32_t bits = bit_cast<int32_t>(1.0f); bits < bit_cast<int32_t>(2.0f); ++bits) {
        const float scale = bit_cast<float>(bits), reciprocal = 1 / scale;
        const float x = bit_cast<float>(bit_cast<int32_t>(sixteenths / 16.0f * scale) + offset);
        corrected += quotient(x, scale, reciprocal) != x / scale;
        uncorrected += x * reciprocal != x / scale;
      }
    }
  }
  printf("%ld %ld\n", corrected, uncorrected);
}
