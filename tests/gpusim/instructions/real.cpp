// Floating-point arithmetic.
#include <cfloat>

#include "instructions/comparison.h"

namespace gpusim {
namespace {

using std::string;

// Each of these says how a register holds elements, and in what type they are computed.
template <int kElements>
struct Singles {
  using Real = float;
  static constexpr int kCount = kElements;
  static constexpr Real kSmallestNormal = FLT_MIN;
  static Real get(u64 bits, int i) { return as_float(bits >> 32 * i); }
  static u64 put(Real value, int i) { return bits_of(value) << 32 * i; }
};

struct Double {
  using Real = double;
  static constexpr int kCount = 1;
  static constexpr Real kSmallestNormal = DBL_MIN;
  static Real get(u64 bits, int) { return std::bit_cast<double>(bits); }
  static u64 put(Real value, int) { return std::bit_cast<u64>(value); }
};

// A lone half's neighbour is computed too, and ignored.
template <const SmallFloat& kFormat>
struct Halves {
  using Real = double;
  static constexpr int kCount = 2;
  static constexpr Real kSmallestNormal = kFormat.exponent_bits == 8 ? FLT_MIN : 0x1p-14;
  static Real get(u64 bits, int i) { return kFormat.decode(u16(bits >> 16 * i)); }
  static u64 put(Real value, int i) { return u64(kFormat.encode(value)) << 16 * i; }
};

template <class Format, class Function>
Action elementwise(const Instruction& in, Function function) {
  using Real = Format::Real;
  const auto each_element = [&](auto read, auto finish) {
    return lanewise(in, [=](u64 a, u64 b, u64 c, u64) {
      u64 out = 0;
      for (int i = 0; i < Format::kCount; ++i) {
        out |= Format::put(finish(function(read(a, i), read(b, i), read(c, i))), i);
      }
      return out;
    });
  };
  // Most instructions have none of these, and should not pay for them.
  if (!in.has("ftz") && !in.has("sat") && !in.has("relu")) {
    return each_element([](u64 bits, int i) { return Format::get(bits, i); },
                        [](Real value) { return value; });
  }
  const Real smallest = in.has("ftz") ? Format::kSmallestNormal : 0;
  return each_element(
      [=](u64 bits, int i) { return flushed(Format::get(bits, i), smallest); },
      [=, clamp = Clamp(in)](Real value) { return clamp(flushed(value, smallest)); });
}

#define ELEMENTWISE(expression)                                                                   \
  elementwise<Format>(in, [=](Real a, [[maybe_unused]] Real b, [[maybe_unused]] Real c) -> Real { \
    return expression;                                                                            \
  })

template <class Format>
Action extremum(const Instruction& in) {
  using Real = Format::Real;
  const bool keeps_nan = in.has("NaN"), of_magnitudes = in.has("abs"), is_max = in.name() == "max";
  const auto pick = [=](Real a, Real b) -> Real {
    if (of_magnitudes) a = std::abs(a);
    if (of_magnitudes) b = std::abs(b);
    if (a != a || b != b) return keeps_nan ? NAN : a != a ? b : a;
    const bool is_less = a == b ? std::signbit(a) : a < b;  // -0 is less than +0
    return is_less == is_max ? b : a;
  };
  const bool has_third = in.operands.size() > 3;
  return ELEMENTWISE(pick(pick(a, b), has_third ? c : b));
}

template <class Format>
Action classification(const Instruction& in) {
  return unary(in, [property = in.words[1]](u64 bits) {
    const int kind = std::fpclassify(Format::get(bits, 0));
    if (property == "finite") return kind != FP_INFINITE && kind != FP_NAN;
    if (property == "infinite") return kind == FP_INFINITE;
    if (property == "number") return kind != FP_NAN;
    if (property == "notanumber") return kind == FP_NAN;
    if (property == "normal") return kind == FP_NORMAL || kind == FP_ZERO;
    return kind == FP_SUBNORMAL;
  });
}

// With a float's precision and a double's range.
double rounded_reciprocal(double value) {
  constexpr int kExtraBits = DBL_MANT_DIG - FLT_MANT_DIG;
  const u64 bits = std::bit_cast<u64>(1 / value) + (u64{1} << (kExtraBits - 1));
  return value != value ? value : std::bit_cast<double>(bits >> kExtraBits << kExtraBits);
}

template <class Format>
Action real(const Instruction& in) {
  using Real = Format::Real;
  const string& name = in.name();
  if (name == "setp" || name == "set") {
    const Real smallest = in.has("ftz") ? Format::kSmallestNormal : 0;
    return comparison(in, [=](u64 bits, int i) { return flushed(Format::get(bits, i), smallest); });
  }
  if (name == "testp") return classification<Format>(in);
  if (name == "min" || name == "max") return extremum<Format>(in);
  if (name == "add") return ELEMENTWISE(a + b);
  if (name == "sub") return ELEMENTWISE(a - b);
  if (name == "mul") return ELEMENTWISE(a * b);
  if (name == "fma" || name == "mad") return ELEMENTWISE(std::fma(a, b, c));
  if (name == "neg") return ELEMENTWISE(-a);
  if (name == "abs") return ELEMENTWISE(std::abs(a));
  if (name == "copysign") return ELEMENTWISE(std::copysign(b, a));
  if (name == "rcp") return ELEMENTWISE(1 / a);
  // An approximate division really is approximate, so code that needs an exact one fails here too.
  if (name == "div" && (in.has("approx") || in.has("full")))
    return ELEMENTWISE(a * rounded_reciprocal(b));
  if (name == "div") return ELEMENTWISE(a / b);

  static const std::map<string, double (*)(double)> functions = {
      {"sqrt", sqrt}, {"rsqrt", [](double a) { return 1 / sqrt(a); }},
      {"ex2", exp2},  {"lg2", log2},
      {"sin", sin},   {"cos", cos},
      {"tanh", tanh}};
  if (!functions.contains(name)) return {};
  const auto function = functions.at(name);
  return ELEMENTWISE(function(a));
}

// Blackwell's add, sub and fma take halves for all operands but the last, and compute in float.
Action mixed_precision(const Instruction& in) {
  const string& name = in.name();
  const FloatType half(in.types()[1]);
  if (in.types()[0] != "f32" || !half.is_small()) return {};
  const Clamp clamp(in);
  if (name == "fma") {
    return lanewise(in, [=](u64 a, u64 b, u64 c, u64) {
      return bits_of(clamp(std::fmaf(half.decode(a), half.decode(b), as_float(c))));
    });
  }
  if (name != "add" && name != "sub") return {};
  return lanewise(in, [=, sign = name == "sub" ? -1.0f : 1.0f](u64 a, u64 c, u64, u64) {
    return bits_of(clamp(float(half.decode(a)) + sign * as_float(c)));
  });
}

}  // namespace

Action decode_real(const Instruction& in) {
  if (in.types().size() == 2 && in.name() != "set") return with_rounding(in, mixed_precision(in));
  if (in.types().size() != (in.name() == "set" ? 2 : 1)) return {};
  const string type = in.types().back();
  if (type == "f32") return with_rounding(in, real<Singles<1>>(in));
  if (type == "f32x2") return with_rounding(in, real<Singles<2>>(in));
  if (type == "f64") return with_rounding(in, real<Double>(in));
  if (type.starts_with("f16")) return real<Halves<kF16>>(in);
  return type.starts_with("bf16") ? real<Halves<kBF16>>(in) : Action();
}

}  // namespace gpusim
