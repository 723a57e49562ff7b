// Loads, stores and atomics.
#include <cstring>

#include "instructions/floats.h"

namespace gpusim {
namespace {

using std::string;

template <class T>
Action load_or_store(const Instruction& in) {
  const bool stores = in.name() == "st";
  const Operand &place = in.operands[!stores], &data = in.operands[stores];
  const std::vector<int> values =
      in.has("b128") ? std::vector{data.reg, data.reg + 1} : data.regs();
  const size_t bytes = sizeof(T) * values.size();
  const auto locate = [=, &place, space = space_of(in)](Warp& w, int l, Access access) {
    return reinterpret_cast<T*>(w.memory(space, w.address(place, l), bytes, bytes, access, l));
  };
  if (stores) {
    return each_lane([=](Warp& w, int l) {
      T* memory = locate(w, l, kWrite);
      for (const int reg : values) *memory++ = w[reg][l];
      ++progress;
    });
  }
  // A warp that polls lets the others run.
  const bool polls = in.has("acquire") || in.has("volatile") || in.has("relaxed");
  const auto load = [=](Warp& w, int l) {
    const T* memory = locate(w, l, kRead);
    for (const int reg : values) w[reg][l] = *memory++;
    w.block->cluster->polls += polls;
  };
  return each_lane(load, polls ? kYield : kNext);
}

using Update = std::function<u64(u64 old, u64 a, u64 b)>;

Update atomic_update(const Instruction& in, const string& type) {
  if (type[0] == 'f' || type.starts_with("bf")) {
    if (!in.has("add")) return {};
    return [real = FloatType(type)](u64 old, u64 a, u64) {
      const auto sum = [&](int at) {
        return real.encode(real.decode(old >> at) + real.decode(a >> at)) << at;
      };
      return sum(0) | (real.is_small() ? sum(16) : 0);
    };
  }
  if (bytes_of(type) > 8) return {};
  const int unused = 64 - 8 * bytes_of(type);
  const auto less = [=, is_signed = type[0] == 's'](u64 a, u64 b) {
    return is_signed ? i64(a << unused) < i64(b << unused) : a << unused < b << unused;
  };
  if (in.has("add")) return [](u64 old, u64 a, u64) { return old + a; };
  if (in.has("and")) return [](u64 old, u64 a, u64) { return old & a; };
  if (in.has("or")) return [](u64 old, u64 a, u64) { return old | a; };
  if (in.has("xor")) return [](u64 old, u64 a, u64) { return old ^ a; };
  if (in.has("exch")) return [](u64, u64 a, u64) { return a; };
  if (in.has("cas"))
    return [=](u64 old, u64 a, u64 b) { return old << unused == a << unused ? b : old; };
  if (in.has("inc")) return [=](u64 old, u64 a, u64) { return less(old, a) ? old + 1 : 0; };
  if (in.has("max")) return [=](u64 old, u64 a, u64) { return less(old, a) ? a : old; };
  if (in.has("min")) return [=](u64 old, u64 a, u64) { return less(old, a) ? old : a; };
  return {};
}

}  // namespace

Action decode_load_store(const Instruction& in) {
  const string type = in.types().at(0);
  const bool is_signed = type[0] == 's';
  switch (bytes_of(type)) {
    case 1:
      return is_signed ? load_or_store<int8_t>(in) : load_or_store<u8>(in);
    case 2:
      return is_signed ? load_or_store<int16_t>(in) : load_or_store<u16>(in);
    case 4:
      return is_signed ? load_or_store<int32_t>(in) : load_or_store<u32>(in);
  }
  return load_or_store<u64>(in);
}

Action decode_atomic(const Instruction& in) {
  const string type = in.types().at(0);
  const Update update = atomic_update(in, type);
  if (!update) return {};
  const bool returns = in.name() == "atom";
  const size_t bytes = bytes_of(type);
  const std::vector<int> values = in.operands[returns + 1].regs(), results = in.operands[0].regs();
  const auto apply = [=, &in, space = space_of(in)](Warp& w, int l) {
    const size_t all = bytes * values.size();
    u8* memory = w.memory(space, w.address(in.operands[returns], l), all, all, kWrite, l);
    for (size_t i = 0; i < values.size(); ++i, memory += bytes) {
      u64 old = 0;
      memcpy(&old, memory, bytes);
      const u64 fresh = update(old, w[values[i]][l], w[in.reg(returns + 2)][l]);
      const bool is_poll = memcmp(memory, &fresh, bytes) == 0;
      w.block->cluster->polls += is_poll;
      progress += !is_poll;
      memcpy(memory, &fresh, bytes);
      if (returns) w[results[i]][l] = old;
    }
  };
  return each_lane(apply, kYield);
}

// ldmatrix and stmatrix: 8x8 matrices of 16-bit elements, each row at one lane's address.
Action decode_matrix_move(const Instruction& in) {
  const bool stores = in.name() == "stmatrix", transposes = in.has("trans");
  const Operand& place = in.operands[!stores];
  return whole_warp(
      [=, &place, values = in.operands[stores].regs(), space = space_of(in)](Warp& w) {
        u16* rows[kWarpSize];
        for (size_t l = 0; l < 8 * values.size(); ++l) {
          u8* row = w.memory(space, w.address(place, l), 16, 16, stores ? kWrite : kRead);
          rows[l] = reinterpret_cast<u16*>(row);
        }
        for (size_t matrix = 0; matrix < values.size(); ++matrix) {
          const auto element = [&](int row, int column) -> u16& {
            return transposes ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
          };
          for (int l = 0; l < kWarpSize; ++l) {
            u16 &low = element(l / 4, l % 4 * 2), &high = element(l / 4, l % 4 * 2 + 1);
            u64& value = w[values[matrix]][l];
            if (stores) {
              low = value;
              high = value >> 16;
            } else {
              value = low | u32{high} << 16;
            }
          }
        }
        progress += stores;
      });
}

}  // namespace gpusim
