// setp and set, for integers and floats alike.
#pragma once

#include "instructions/floats.h"

namespace gpusim {

// Which of less (1), equal (2), greater (4) and unordered (8) make a comparison true.
inline int true_outcomes(const Instruction& in) {
  static const std::map<std::string, int> all = {
      {"lt", 1},  {"lo", 1},   {"eq", 2},   {"le", 3},   {"ls", 3},   {"gt", 4},
      {"hi", 4},  {"ne", 5},   {"ge", 6},   {"hs", 6},   {"num", 7},  {"nan", 8},
      {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
  return all.at(in.words[1]);
}

template <class T>
u64 compare(int outcomes, T a, T b) {
  return (a < b ? outcomes : a == b ? outcomes >> 1 : a > b ? outcomes >> 2 : outcomes >> 3) & 1;
}

// `read(bits, i)` gives an operand's element.
template <class Read>
Action comparison(const Instruction& in, Read read) {
  const int outcomes = true_outcomes(in);
  const bool is_set = in.name() == "set", is_pair = in.words.back().ends_with("x2");
  if (!is_set && in.operands.size() == 3 && in.operands[0].parts.empty()) {
    return lanewise(
        in, [=](u64 a, u64 b, u64, u64) { return compare(outcomes, read(a, 0), read(b, 0)); });
  }

  const std::string result = in.types()[0];
  const u64 all_ones = is_pair ? 0xffff : ~u64{0};
  const u64 truth = !is_set                                ? 1
                    : result[0] == 'u' || result[0] == 's' ? all_ones
                                                           : FloatType(result).encode(1);
  return each_lane([=, &in, is_and = in.has("and"), is_or = in.has("or")](Warp& w, int l) {
    const u64 a = w[in.reg(1)][l], b = w[in.reg(2)][l];
    const bool other = in.operands.size() > 3 && w.holds(in.operands[3], l);
    const auto joined = [&](bool holds) -> u64 {
      return is_and ? holds && other : is_or ? holds || other : holds != other;
    };
    const bool first = compare(outcomes, read(a, 0), read(b, 0));
    const bool second = is_pair ? compare(outcomes, read(a, 1), read(b, 1)) : !first;
    w[in.reg(0)][l] =
        joined(first) * truth | (is_set && is_pair ? joined(second) * truth << 16 : 0);
    for (const Operand& also : in.operands[0].parts) w[also.reg][l] = joined(second);
  });
}

}  // namespace gpusim
