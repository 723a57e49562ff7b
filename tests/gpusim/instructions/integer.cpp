// Integer arithmetic, and operations on bits.
#include <limits>
#include <utility>

#include "instructions/comparison.h"

namespace gpusim {
namespace {

using std::string;
using u128 = unsigned __int128;

// In `expression`, a to d are the operands as values of type T, and A to D are their bits.
#define LANEWISE(expression)                             \
  lanewise(in, [=](u64 A, u64 B, u64 C, u64 D) -> u64 {  \
    [[maybe_unused]] const T a = A, b = B, c = C, d = D; \
    return expression;                                   \
  })

u64 permute_bytes(u64 a, u64 b, u64 selectors) {
  const u64 bytes = u32(a) | b << 32;
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const u8 byte = bytes >> 8 * (selectors & 7);
    result |= u32(selectors & 8 ? u8(int8_t(byte) >> 7) : byte) << 8 * i;
  }
  return result;
}

u64 look_up_bits(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (int row = 0; row < 8; ++row) {
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

u64 funnel_shift(u64 low, u64 high, u32 by, bool is_left) {
  const u64 both = u32(low) | high << 32;
  return is_left ? both << by >> 32 : both >> by;
}

u64 dot_bytes(u64 a, bool is_a_signed, u64 b, bool is_b_signed) {
  int sum = 0;
  for (int at = 0; at < 32; at += 8) {
    sum += (is_a_signed ? int8_t(a >> at) : u8(a >> at)) *
           (is_b_signed ? int8_t(b >> at) : u8(b >> at));
  }
  return sum;
}

u64 insert_field(u64 field, u64 into, u8 from, u8 length) {
  const u64 mask = from < 64 ? (length < 64 ? (u64{1} << length) - 1 : ~u64{0}) << from : 0;
  return (into & ~mask) | (field << (from & 63) & mask);
}

template <class T>
struct Integer {
  using Unsigned = std::make_unsigned_t<T>;
  static constexpr bool kIsSigned = std::is_signed_v<T>;
  static constexpr u32 kBits = 8 * sizeof(T);
  using Wide = std::conditional_t<kBits == 64, std::conditional_t<kIsSigned, __int128, u128>,
                                  std::conditional_t<kIsSigned, i64, u64>>;

  static u64 shift_right(T a, u32 by) {
    return by < kBits ? a >> by : kIsSigned ? a >> (kBits - 1) : 0;
  }

  static u64 extract_field(T a, u8 from, u8 length) {
    if (!length) return 0;
    const int unused = 64 - std::min<int>(length, 64);
    const u64 field = shift_right(a, from) << unused;
    return kIsSigned ? i64(field) >> unused : field >> unused;
  }

  static u64 find_top_bit(T a, bool as_shift) {
    const u32 zeros = std::countl_zero(Unsigned(std::cmp_less(a, 0) ? ~a : a));
    return zeros == kBits ? ~0u : as_shift ? zeros : kBits - 1 - zeros;
  }

  static u64 reverse_bits(u64 a) {
    u64 reversed = 0;
    for (u32 i = 0; i < kBits; ++i) reversed = reversed << 1 | (a >> i & 1);
    return reversed;
  }

  static Action with_carry(const Instruction& in) {
    const bool takes = in.name().ends_with("c"), gives = in.has("cc"), is_high = in.has("hi");
    return each_lane([=, &in](Warp& w, int l) {
      u128 a = Unsigned(w[in.reg(1)][l]), b = Unsigned(w[in.reg(2)][l]);
      if (in.name().starts_with("mad")) {
        a = Unsigned(Wide(T(a)) * T(b) >> (is_high ? kBits : 0));
        b = Unsigned(w[in.reg(3)][l]);
      }
      const u128 carry = takes && w.carry >> l & 1;
      const u128 sum = in.name().starts_with("sub") ? a - b - carry : a + b + carry;
      w[in.reg(0)][l] = sum;
      if (gives) w.carry = (w.carry & ~(1u << l)) | Mask(sum >> kBits & 1) << l;
    });
  }

  static Action decode(const Instruction& in) {
    const string& name = in.name();
    if (name == "setp" || name == "set")
      return comparison(in, [](u64 bits, int) { return T(bits); });
    if (in.has("sat")) return {};
    if (in.has("cc") || name == "addc" || name == "subc" || name == "madc") return with_carry(in);
    if (name == "add") return LANEWISE(A + B);
    if (name == "sub") return LANEWISE(A - B);
    if (name == "mul" || name == "mad") {  // a product's missing third operand is zero
      if (in.has("lo")) return LANEWISE(A * B + C);
      return in.has("hi") ? LANEWISE(u64(Wide(a) * b >> kBits) + C)
                          : LANEWISE(u64(Wide(a) * b) + C);
    }
    if (name == "div") return LANEWISE(b ? u64(Wide(a) / b) : ~u64{0});
    if (name == "rem") return LANEWISE(b ? u64(Wide(a) % b) : A);
    if (name == "neg") return LANEWISE(-A);
    if (name == "abs") return LANEWISE(std::cmp_less(a, 0) ? -A : A);
    const T least = in.has("relu") ? 0 : std::numeric_limits<T>::min();
    if (name == "min") return LANEWISE(std::max(std::min(a, b), least));
    if (name == "max") return LANEWISE(std::max(std::max(a, b), least));
    if (name == "shl") return LANEWISE(u32(B) < kBits ? A << u32(B) : 0);
    if (name == "shr") return LANEWISE(shift_right(a, B));
    if (name == "popc") return LANEWISE(std::popcount(Unsigned(a)));
    if (name == "clz") return LANEWISE(std::countl_zero(Unsigned(a)));
    if (name == "brev") return LANEWISE(reverse_bits(A));
    if (name == "bfe") return LANEWISE(extract_field(a, B, C));
    if (name == "bfi") return LANEWISE(insert_field(A, B, C, D));
    if (name != "bfind") return {};
    const bool as_shift = in.has("shiftamt");
    return LANEWISE(find_top_bit(a, as_shift));
  }
};

}  // namespace

Action decode_bitwise(const Instruction& in) {
  using T = u64;
  const string& name = in.name();
  if (std::ranges::any_of(in.operands, &Operand::is_negated) || !in.operands[0].parts.empty())
    return {};
  if (name == "and") return LANEWISE(a & b);
  if (name == "or") return LANEWISE(a | b);
  if (name == "xor") return LANEWISE(a ^ b);
  if (name == "not") return LANEWISE(~a);
  if (name == "selp") return LANEWISE(c & 1 ? a : b);
  if (name == "prmt") return LANEWISE(permute_bytes(a, b, c));
  if (name == "lop3") return LANEWISE(look_up_bits(a, b, c, d));
  if (name == "shf") {
    const bool is_left = in.has("l"), wraps = in.has("wrap");
    return LANEWISE(funnel_shift(a, b, wraps ? c & 31 : std::min(u32(c), 32u), is_left));
  }
  const bool is_a_signed = in.types()[0] == "s32", is_b_signed = in.types()[1] == "s32";
  return LANEWISE(c + dot_bytes(a, is_a_signed, b, is_b_signed));
}

Action decode_arithmetic(const Instruction& in) {
  if (in.types().empty()) return {};
  const string type = in.types().back();
  if (type[0] == 'f' || type.starts_with("bf")) return decode_real(in);
  if (in.types().size() != (in.name() == "set" ? 2 : 1)) return {};
  const bool is_signed = type[0] == 's';
  switch (bytes_of(type)) {
    case 2:
      return is_signed ? Integer<int16_t>::decode(in) : Integer<u16>::decode(in);
    case 4:
      return is_signed ? Integer<int32_t>::decode(in) : Integer<u32>::decode(in);
    case 8:
      return is_signed ? Integer<i64>::decode(in) : Integer<u64>::decode(in);
  }
  return {};
}

}  // namespace gpusim
