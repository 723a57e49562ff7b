// Turns an instruction into the action that runs it.
#pragma once

#include "machine/threads.h"

namespace gpusim {

Action decode(const Instruction& in);  // throws Fault if the simulator lacks it

// Each takes the opcodes that decode.cpp gives it. An empty action means that it lacks this form.
Action decode_arithmetic(const Instruction& in);
Action decode_real(const Instruction& in);
Action decode_bitwise(const Instruction& in);
Action decode_move(const Instruction& in);
Action decode_conversion(const Instruction& in);
Action decode_address(const Instruction& in);
Action decode_load_store(const Instruction& in);
Action decode_matrix_move(const Instruction& in);
Action decode_atomic(const Instruction& in);
Action decode_barrier(const Instruction& in);
Action decode_mbarrier(const Instruction& in);
Action decode_grid_dependency(const Instruction& in);
Action decode_warp_collective(const Instruction& in);
Action decode_async_copy(const Instruction& in);
Action decode_bulk_copy(const Instruction& in);
Action decode_tensor_map(const Instruction& in);
Action decode_launch_control(const Instruction& in);
Action decode_mma(const Instruction& in);
Action decode_wgmma(const Instruction& in);
Action decode_tcgen05(const Instruction& in);

Space space_of(const Instruction& in);  // the first that it names

// An instruction whose first operand is a function of the next four, lane by lane.
template <class Function>
Action lanewise(const Instruction& in, Function function) {
  const std::array regs = {in.reg(0), in.reg(1), in.reg(2), in.reg(3), in.reg(4)};
  return [=](Warp& w, Mask lanes) {
    u64* out = w[regs[0]];
    const u64 *a = w[regs[1]], *b = w[regs[2]], *c = w[regs[3]], *d = w[regs[4]];
    if (lanes == kAllLanes) {
#pragma GCC ivdep
      for (int l = 0; l < kWarpSize; ++l) out[l] = function(a[l], b[l], c[l], d[l]);
    } else {
      for (int l : SetBits{lanes}) out[l] = function(a[l], b[l], c[l], d[l]);
    }
    return kNext;
  };
}

// The same, of one operand.
template <class Function>
Action unary(const Instruction& in, Function function) {
  return lanewise(in, [=](u64 a, u64, u64, u64) -> u64 { return function(a); });
}

template <class Function>
Action each_lane(Function function, Step then = kNext) {
  return [=](Warp& w, Mask lanes) {
    for (int lane : SetBits{lanes}) function(w, lane);
    return then;
  };
}

// An .aligned instruction: it runs once the whole warp is there.
template <class Function>
Action whole_warp(Function function) {
  return [=](Warp& w, Mask lanes) {
    if (w.awaits_lanes(kAllLanes)) return kRetry;
    require(lanes == w.live, "only a part of the warp runs an aligned instruction");
    function(w);
    return kNext;
  };
}

inline Step no_effect(Warp&, Mask) { return kNext; }

}  // namespace gpusim
