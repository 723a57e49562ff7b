#include "ptx/kernel.h"

#include <algorithm>
#include <map>

namespace gpusim {

std::vector<int> Operand::regs() const {
  if (!is_list) return {reg};
  std::vector<int> all;
  for (const Operand& part : parts) all.push_back(part.reg);
  return all;
}

bool Instruction::has(std::string_view word) const { return std::ranges::count(words, word); }

std::string Instruction::after(std::string_view prefix) const {
  for (size_t i = 1; i < words.size(); ++i) {
    if (words[i].starts_with(prefix)) return words[i].substr(prefix.size());
  }
  return "";
}

std::vector<std::string> Instruction::types() const {
  std::vector<std::string> found;
  std::ranges::copy_if(words, back_inserter(found), bytes_of);
  return found;
}

int bytes_of(std::string_view type) {
  static const std::map<std::string_view, int> sizes = {
      {"pred", 1}, {"b8", 1},  {"u8", 1},  {"s8", 1},    {"e4m3", 1},   {"e5m2", 1},   {"b16", 2},
      {"u16", 2},  {"s16", 2}, {"f16", 2}, {"bf16", 2},  {"e4m3x2", 2}, {"e5m2x2", 2}, {"b32", 4},
      {"u32", 4},  {"s32", 4}, {"f32", 4}, {"tf32", 4},  {"f16x2", 4},  {"bf16x2", 4}, {"b64", 8},
      {"u64", 8},  {"s64", 8}, {"f64", 8}, {"f32x2", 8}, {"b128", 16}};
  const auto found = sizes.find(type);
  return found == sizes.end() ? 0 : found->second;
}

}  // namespace gpusim
