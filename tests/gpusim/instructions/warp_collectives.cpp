// What the lanes of a warp do together: shfl, vote, match, redux and elect.
#include "instructions/floats.h"

namespace gpusim {
namespace {

struct Result {
  u64 value;
  bool predicate = false;
};

// `result(warp, lane, members)` runs once all the members are there.
template <class Function>
Action collective(const Instruction& in, Function result) {
  return [=, &in](Warp& w, Mask lanes) {
    const u64* members = w[in.operands.back().reg];
    for (int l : SetBits{lanes}) {
      require(members[l] >> l & 1, "a lane is missing from its own member mask");
      if (w.awaits_lanes(members[l])) return kRetry;
    }
    Result results[kWarpSize];
    for (int l : SetBits{lanes}) results[l] = result(w, l, Mask(members[l]) & lanes);
    for (int l : SetBits{lanes}) {
      w[in.reg(0)][l] = results[l].value;
      for (const Operand& also : in.operands[0].parts) w[also.reg][l] = results[l].predicate;
    }
    return kNext;
  };
}

Action shuffle(const Instruction& in) {
  const bool is_up = in.has("up"), is_down = in.has("down"), is_butterfly = in.has("bfly");
  return collective(in, [=, &in](Warp& w, int l, Mask members) {
    const int b = w[in.reg(2)][l] & 31, c = w[in.reg(3)][l], segment = c >> 8 & 31;
    const int bound = (l & segment) | (c & 31 & ~segment);
    const int from = is_up          ? l - b
                     : is_down      ? l + b
                     : is_butterfly ? l ^ b
                                    : (l & segment) | (b & ~segment);
    if (is_up ? from < bound : from > bound) return Result{w[in.reg(1)][l], false};
    return Result{members >> from & 1 ? w[in.reg(1)][from] : ~u64{0}, true};
  });
}

Action vote(const Instruction& in) {
  return collective(in, [&in](Warp& w, int, Mask members) {
    Mask ayes = 0;
    for (int l : SetBits{members}) ayes |= Mask{w.holds(in.operands[1], l)} << l;
    if (in.has("ballot")) return Result{ayes};
    return Result{in.has("any") ? ayes != 0 : ayes == members || (in.has("uni") && !ayes)};
  });
}

Action match_any(const Instruction& in) {
  return collective(in, [&in, unused = in.has("b32") ? 32 : 0](Warp& w, int own, Mask members) {
    const u64* values = w[in.reg(1)];
    Mask same = 0;
    for (int l : SetBits{members}) same |= Mask{values[l] << unused == values[own] << unused} << l;
    return Result{same};
  });
}

Action reduction(const Instruction& in) {
  const auto value = [type = in.words.back()](u32 bits) -> double {
    return type == "f32" ? as_float(bits) : type == "s32" ? double(int(bits)) : double(bits);
  };
  const auto combine = [=, how = in.words[2], keeps_nan = in.has("NaN")](u32 a, u32 b) {
    if (how == "add") return a + b;
    if (how == "and") return a & b;
    if (how == "or") return a | b;
    if (how == "xor") return a ^ b;
    if (std::isnan(value(keeps_nan ? b : a))) return b;
    return (how == "max" ? value(b) > value(a) : value(b) < value(a)) ? b : a;
  };
  return collective(in,
                    [=, &in, kept = in.has("abs") ? 0x7fffffff : ~0u](Warp& w, int, Mask members) {
                      u32 total = w[in.reg(1)][std::countr_zero(members)] & kept;
                      for (int l : SetBits{members & (members - 1)})
                        total = combine(total, w[in.reg(1)][l] & kept);
                      return Result{total};
                    });
}

}  // namespace

Action decode_warp_collective(const Instruction& in) {
  const std::string& name = in.name();
  if (name == "shfl") return shuffle(in);
  if (name == "vote") return vote(in);
  if (name == "match") return in.has("any") ? match_any(in) : Action();
  if (name == "redux") return reduction(in);
  if (name == "activemask")
    return each_lane([&in](Warp& w, int l) { w[in.reg(0)][l] = w.together; });
  return collective(in, [](Warp&, int l, Mask members) {
    const int elected = std::countr_zero(members);
    return Result{u64(elected), l == elected};
  });
}

}  // namespace gpusim
