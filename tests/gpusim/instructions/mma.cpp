// The products whose sums lie in registers: a warp's mma.sync, and Hopper's wgmma.
#include <algorithm>
#include <span>

#include "instructions/matrices.h"

namespace gpusim {
namespace {

constexpr int kGroupWarps = 4;

bool has_wide_sums(const Instruction& in) {
  return in.types()[0] == "f32" || in.types()[0] == "s32";
}

Sums sums_of(const Instruction& in) {
  if (in.types()[0] == "f32") return kFloats;
  return in.has("satfinite") ? kSaturatingIntegers : kWrappingIntegers;
}

// A warp group finishes together: CUTLASS lets one of its threads release a stage for all.
Step wait_for_products(Warp& w, int pending_groups) {
  const int group = w.products.committed - pending_groups;
  require(w.index / kGroupWarps < w.block->warps.size() / kGroupWarps, "a warp group lacks warps");
  const std::span warps(&w - w.index % kGroupWarps, kGroupWarps);
  const auto is_behind = [&](const Warp& each) { return each.products.committed < group; };
  if (w.awaits_lanes(kAllLanes) || std::ranges::any_of(warps, is_behind)) return kRetry;
  for (Warp& each : warps) each.products.finish_before(group);
  return kNext;
}

// When the product is waited for, its operand must still be in place.
Rows read_and_watch(Warp& w, const SharedMatrix& matrix, int first_row, int rows) {
  Block& block = *w.block;
  const Rows read = matrix.read(block, first_row, rows);
  w.products.add([=, &block] {
    require(matrix.read(block, first_row, rows) == read,
            "a race: shared memory changed while wgmma was reading it");
  });
  return read;
}

// The product is made at once, since ptxas itself waits before any use of its registers.
Action warp_group_product(const Instruction& in) {
  const Element of_a(in.types()[1]), of_b(in.types()[2]);
  const bool is_a_in_registers = in.operands[1].is_list;
  const Sums sums = sums_of(in);
  return whole_warp([=, &in, d = in.operands[0].regs()](Warp& w) {
    const auto operand = [&](int index) { return w[in.reg(index)][0]; };
    require(int(operand(4)) >= 0 && int(operand(5)) >= 0, "the simulator lacks negated operands");
    const Rows a = is_a_in_registers ? read_fragment(w, in.operands[1].regs(), 16)
                                     : read_and_watch(w, {operand(1), of_a, bool(operand(6))},
                                                      w.index % kGroupWarps * 16, 16);
    const SharedMatrix b(operand(2), of_b, operand(is_a_in_registers ? 6 : 7));
    w.block->has_multiplied = true;
    const float* product = multiply(a, of_a, read_and_watch(w, b, 0, 2 * d.size()), of_b);
    accumulate(w, product, d, w.holds(in.operands[3], 0) ? &d : nullptr, sums);
  });
}

// Of each four lanes, a pair gives the scales of two rows, and one lane that of a column. The
// selectors say which, and which byte of their registers.
void apply_block_scales(Warp& w, const Instruction& in, float* product) {
  const auto scale = [&](int operand, int lanes_per_choice, int lane) {
    const std::vector<int> selectors = in.operands[operand + 1].regs();
    const u32 byte = u16(w[selectors[0]][0]), first = u16(w[selectors[1]][0]) * lanes_per_choice;
    require(byte < 4 && first < 4, "a selector of scales is out of range");
    return decode_e8m0(w[in.operands[operand].regs()[0]][first + lane] >> 8 * byte);
  };
  double columns[8];
  for (int column = 0; column < 8; ++column) columns[column] = scale(6, 1, 4 * column);
  for (int row = 0; row < 16; ++row) {
    const double of_row = scale(4, 2, row % 8 * 4 + row / 8);
    for (int column = 0; column < 8; ++column)
      product[8 * row + column] *= of_row * columns[column];
  }
}

}  // namespace

Action decode_mma(const Instruction& in) {
  const bool is_scaled = in.has("block_scale");
  if (in.after("m16n8k").empty() || in.types().size() < 4 || !has_wide_sums(in)) return {};
  if (is_scaled != (in.operands.size() == 8) || is_scaled != in.has("kind::mxf8f6f4")) return {};
  const Element of_a(in.types()[1]), of_b(in.types()[2]);
  const Sums sums = sums_of(in);
  return whole_warp([=, &in, d = in.operands[0].regs(), a = in.operands[1].regs(),
                     b = in.operands[2].regs(), c = in.operands[3].regs()](Warp& w) {
    w.block->has_multiplied = true;
    float* product = multiply(read_fragment(w, a, 16), of_a, read_fragment(w, b, 8), of_b);
    if (is_scaled) apply_block_scales(w, in, product);
    accumulate(w, product, d, &c, sums);
  });
}

Action decode_wgmma(const Instruction& in) {
  if (in.has("fence")) return no_effect;
  if (in.has("wait_group"))
    return [&in](Warp& w, Mask) { return wait_for_products(w, w[in.reg(0)][0]); };
  if (in.has("mma_async")) return has_wide_sums(in) ? warp_group_product(in) : Action();
  return whole_warp([](Warp& w) {
    ++w.products.committed;
    ++progress;
  });
}

}  // namespace gpusim
