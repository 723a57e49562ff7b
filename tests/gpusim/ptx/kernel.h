// A kernel as a list of instructions, whose operands are indices of registers or constants.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "base.h"

namespace gpusim {

// A register of every lane of a warp. Bits above the register's own width mean nothing.
struct alignas(64) Lanes {
  u64 of[kWarpSize];
};

constexpr int kZero = ~0;  // the first constant, which also stands for a missing operand

struct Operand {
  int reg = kZero;  // a register, or ~index of a constant
  bool is_list = false, is_address = false, is_negated = false, is_predicate = false;
  bool is_local = false;  // a variable in local memory, as a called function's parameters are
  i64 offset = 0;
  std::vector<Operand> parts;  // of {a, b}; b of a|b; or the coordinates in [map, {x, y}]

  std::vector<int> regs() const;
};

struct Warp;
enum Step {
  kNext,
  kYield,  // done, and other warps should have a turn
  kRetry,  // it must wait
};
using Action = std::function<Step(Warp&, Mask)>;

struct Instruction {
  enum Flow { kPlain, kBranch, kSwitch, kExit } flow = kPlain;
  bool is_guarded = false, is_guard_negated = false;
  int guard = kZero;
  Action action;  // decoded when it is first reached
  std::vector<int> targets;
  std::vector<std::string> words;  // ld.global.u32 as {ld, global, u32}
  std::vector<Operand> operands;
  std::string text;

  const std::string& name() const { return words[0]; }
  bool has(std::string_view word) const;
  std::string after(std::string_view prefix) const;  // the rest of the word that starts so
  std::vector<std::string> types() const;
  int reg(size_t index) const { return index < operands.size() ? operands[index].reg : kZero; }
};

int bytes_of(std::string_view type);  // 0 for a word that is no type

using Triple = std::array<u32, 3>;
constexpr u64 volume(const Triple& sizes) { return u64{sizes[0]} * sizes[1] * sizes[2]; }

struct Kernel {
  struct Parameter {
    size_t offset, bytes;
  };
  // A register that is filled as a warp starts.
  struct Special {
    int reg;
    std::string name;  // %tid.x and the like, or "static" or "dynamic" for a shared variable
    u32 offset;
  };

  std::string name;
  std::vector<Instruction> code;
  std::vector<Lanes> constants;
  std::vector<Special> specials;
  std::vector<Parameter> parameters;
  alignas(128) u8 arguments[32768];  // of the launch that is running
  size_t argument_bytes = 0, local_bytes = 0;
  int registers = 0;
  u32 max_threads = 1024;
  Triple required_block = {}, required_cluster = {};
  u32 static_shared = 0, dynamic_alignment = 16;
  int dynamic_limit = -1;  // once cudaFuncSetAttribute has set it
  bool allows_large_clusters = false;
  bool lets_dependents_start = false;
};

}  // namespace gpusim
