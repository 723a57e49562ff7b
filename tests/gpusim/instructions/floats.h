// The formats of floats, and their rounding.
#pragma once

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>

#include "instructions/decode.h"

namespace gpusim {

inline float as_float(u64 bits) { return std::bit_cast<float>(u32(bits)); }
inline u64 bits_of(float value) { return std::bit_cast<u32>(value); }
inline double power_of_two(int exponent) {
  return std::bit_cast<double>(u64(1023 + exponent) << 52);
}

// A float of fewer than 32 bits.
struct SmallFloat {
  int exponent_bits, fraction_bits;
  bool has_infinity = true;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  u32 sign_bit() const { return 1u << (exponent_bits + fraction_bits); }
  u32 nan() const { return sign_bit() - 1; }
  u32 largest() const { return nan() - (has_infinity ? 1u << fraction_bits : 1); }

  float decode(u64 code) const {
    if (exponent_bits == 8) return as_float(code << (23 - fraction_bits));
    const u32 magnitude = code & nan();
    float value = as_float(magnitude << (23 - fraction_bits)) * power_of_two(127 - bias());
    if (magnitude > largest()) value = has_infinity && magnitude == largest() + 1 ? INFINITY : NAN;
    return code & sign_bit() ? -value : value;
  }

  u32 encode(double value, bool saturates = false, bool toward_zero = false) const {
    if (value != value) return nan();
    const int binade = int(std::bit_cast<u64>(value) >> 52 & 0x7ff) - 1023;
    const int exponent = std::clamp(binade, 1 - bias(), bias() + 2);
    const double steps = std::min(std::abs(value) * power_of_two(fraction_bits - exponent), 1e6);
    const u32 code = ((exponent + bias() - 1) << fraction_bits) +
                     u32(toward_zero ? steps : std::nearbyint(steps));
    const bool stays_finite = saturates || (toward_zero && std::isfinite(value));
    return (std::signbit(value) ? sign_bit() : 0) | std::min(code, largest() + !stays_finite);
  }
};

inline constexpr SmallFloat kF16{5, 10}, kBF16{8, 7}, kE4M3{4, 3, false}, kE5M2{5, 2};

// One element of a float type of any size.
class FloatType {
 public:
  explicit FloatType(std::string_view type) : is_double_(type == "f64") {
    if (type.starts_with("f16")) small_ = &kF16;
    if (type.starts_with("bf16")) small_ = &kBF16;
    if (type.starts_with("e4m3")) small_ = &kE4M3;
    if (type.starts_with("e5m2")) small_ = &kE5M2;
  }

  bool is_small() const { return small_; }

  double decode(u64 bits) const {
    return small_       ? small_->decode(bits)
           : is_double_ ? std::bit_cast<double>(bits)
                        : as_float(bits);
  }

  // The flags are for small floats. Others round as `with_rounding` has set.
  u64 encode(double value, bool saturates = false, bool toward_zero = false) const {
    if (small_) return small_->encode(value, saturates, toward_zero);
    return is_double_ ? std::bit_cast<u64>(value) : bits_of(float(value));
  }

 private:
  const SmallFloat* small_ = nullptr;
  bool is_double_;
};

// For .ftz, `smallest` is the smallest normal value. Otherwise it is zero.
template <class Real>
Real flushed(Real value, Real smallest) {
  return std::abs(value) < smallest ? std::copysign(Real(0), value) : value;
}

// What .sat and .relu do to a result.
struct Clamp {
  bool to_unit_interval, to_positive;

  explicit Clamp(const Instruction& in)
      : to_unit_interval(in.has("sat")), to_positive(in.has("relu")) {}

  template <class Real>
  Real operator()(Real value) const {
    const Real saturated = value > 0 ? std::min<Real>(value, 1) : 0;
    return to_unit_interval ? saturated : to_positive && value < 0 ? 0 : value;
  }
};

// Runs an action under the instruction's rounding mode.
inline Action with_rounding(const Instruction& in, Action action) {
  const int mode = in.has("rz")   ? FE_TOWARDZERO
                   : in.has("rm") ? FE_DOWNWARD
                   : in.has("rp") ? FE_UPWARD
                                  : FE_TONEAREST;
  if (mode == FE_TONEAREST || !action) return action;
  return [=](Warp& w, Mask lanes) {
    fesetround(mode);
    action(w, lanes);
    fesetround(FE_TONEAREST);
    return kNext;
  };
}

}  // namespace gpusim
