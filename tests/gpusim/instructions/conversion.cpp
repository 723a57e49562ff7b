// mov, cvt, and conversions of addresses.
#include <cfloat>

#include "instructions/floats.h"

namespace gpusim {
namespace {

using std::string;

bool is_integer(const string& type) { return type[0] == 's' || type[0] == 'u'; }

struct IntegerType {
  int unused_bits;
  bool is_signed;

  explicit IntegerType(const string& type)
      : unused_bits(64 - 8 * bytes_of(type)), is_signed(type[0] == 's') {}

  u64 extend(u64 bits) const {
    return is_signed ? i64(bits << unused_bits) >> unused_bits : bits << unused_bits >> unused_bits;
  }
  long double decode(u64 bits) const {
    return is_signed ? static_cast<long double>(i64(extend(bits))) : extend(bits);
  }
  u64 saturate(long double value) const {
    const long double top = ~u64{0} >> (unused_bits + is_signed);
    value = std::clamp(value, is_signed ? -top - 1 : 0, top);
    return is_signed ? u64(i64(value)) : u64(value);
  }
};

Action from_integer(const Instruction& in, const string& to, IntegerType from) {
  if (is_integer(to)) {
    const IntegerType result(to);
    if (in.has("sat")) return unary(in, [=](u64 a) { return result.saturate(from.decode(a)); });
    return unary(in, [=](u64 a) { return result.extend(from.extend(a)); });
  }
  const FloatType result(to);
  if (in.has("sat") || (result.is_small() && !in.has("rn"))) return {};
  // Straight to float, since a double on the way would round a 64-bit integer twice.
  if (to == "f32")
    return with_rounding(in, unary(in, [=](u64 a) { return bits_of(from.decode(a)); }));
  return with_rounding(in, unary(in, [=](u64 a) { return result.encode(from.decode(a)); }));
}

Action from_float(const Instruction& in, const string& to, const string& from) {
  if (to == "tf32") {
    if (!in.has("rna") || in.has("satfinite")) return {};
    return unary(
        in, [](u64 a) { return (std::isnan(as_float(a)) ? 0x7fffffff : a + 0x1000) & ~0x1fffull; });
  }
  double (*to_whole)(double) = nullptr;
  if (in.has("rni")) to_whole = nearbyint;
  if (in.has("rzi")) to_whole = trunc;
  if (in.has("rmi")) to_whole = floor;
  if (in.has("rpi")) to_whole = ceil;
  const double smallest = in.has("ftz") ? FLT_MIN : 0;
  const auto read = [=, source = FloatType(from)](u64 bits) {
    const double value = flushed(source.decode(bits), smallest);
    return to_whole ? to_whole(value) : value;
  };
  if (is_integer(to)) {
    const u64 of_nan = from == "f64" || bytes_of(to) == 8 ? u64{1} << (8 * bytes_of(to) - 1) : 0;
    return unary(in, [=, result = IntegerType(to)](u64 a) {
      const double value = read(a);
      return value != value ? result.extend(of_nan) : result.saturate(value);
    });
  }

  const FloatType result(to);
  const auto convert = [=, clamp = Clamp(in), saturates = in.has("satfinite"),
                        toward_zero = in.has("rz")](u64 bits) {
    return result.encode(clamp(read(bits)), saturates, toward_zero);
  };
  if (!result.is_small()) return with_rounding(in, unary(in, convert));
  if (in.has("rm") || in.has("rp")) return {};
  if (!to.ends_with("x2")) return unary(in, convert);
  const int to_bits = 4 * bytes_of(to), from_bits = 4 * bytes_of(from);
  if (from.ends_with("x2")) {
    return unary(in, [=](u64 a) { return convert(a >> from_bits) << to_bits | convert(a); });
  }
  return lanewise(in, [=](u64 a, u64 b, u64, u64) { return convert(a) << to_bits | convert(b); });
}

Action move_128_bits(const Operand& to, const Operand& from) {
  const auto halves = [](const Operand& of) {
    return of.is_list ? of.regs() : std::vector{of.reg, of.reg + 1};
  };
  if (halves(to).size() != 2 || halves(from).size() != 2) return {};
  return each_lane([d = halves(to), a = halves(from)](Warp& w, int l) {
    for (int half : {0, 1}) w[d[half]][l] = w[a[half]][l];
  });
}

}  // namespace

Action decode_move(const Instruction& in) {
  const Operand &to = in.operands[0], &from = in.operands[1];
  if (in.has("b128")) return move_128_bits(to, from);
  if (to.parts.size() < 2 && from.parts.size() < 2) {
    return unary(
        in, [offset = from.offset, flip = from.is_negated](u64 a) { return (a + offset) ^ flip; });
  }
  const std::vector<int> parts = (to.is_list ? to : from).regs();
  const int bits = 8 * bytes_of(in.words.back()) / parts.size();
  if (to.is_list) {
    return each_lane([=, source = from.reg](Warp& w, int l) {
      const u64 whole = w[source][l];
      for (size_t i = 0; i < parts.size(); ++i) w[parts[i]][l] = whole >> bits * i;
    });
  }
  return each_lane([=, target = to.reg, mask = (u64{1} << bits) - 1](Warp& w, int l) {
    u64 whole = 0;
    for (size_t i = 0; i < parts.size(); ++i) whole |= (w[parts[i]][l] & mask) << bits * i;
    w[target][l] = whole;
  });
}

Action decode_conversion(const Instruction& in) {
  const std::vector<string> types = in.types();
  if (types.size() != 2) return {};
  return is_integer(types[1]) ? from_integer(in, types[0], IntegerType(types[1]))
                              : from_float(in, types[0], types[1]);
}

Action decode_address(const Instruction& in) {
  if (in.name() == "mapa") {
    return lanewise(in, [](u64 address, u64 rank, u64, u64) {
      return (address & ~(u64{0xff} << kRankShift)) | u64{u8(rank)} << kRankShift;
    });
  }
  const Space space = in.has("param") ? kGlobal : space_of(in);
  const bool is_shared = space == kShared || space == kClusterShared;
  const u64 window = space == kLocal ? kLocalWindow : is_shared ? kSharedWindow : 0;
  if (in.name() == "isspacep") return unary(in, [=](u64 a) { return a >> 48 == window >> 48; });
  return unary(in, [=, offset = in.operands[1].offset, base = in.has("to") ? 0 : window](u64 a) {
    return window ? base + u32(a + offset) : a + offset;
  });
}

}  // namespace gpusim
