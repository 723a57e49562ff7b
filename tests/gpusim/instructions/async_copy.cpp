// cp.async, and the groups in which it and bulk copies are waited for.
#include <climits>
#include <cstring>

#include "instructions/decode.h"
#include "machine/mbarrier.h"

namespace gpusim {
namespace {

Action copy(const Instruction& in) {
  const bool is_partial = in.operands.size() > 3u + in.has("L2::cache_hint");
  return each_lane([=, &in](Warp& w, int l) {
    const u32 to = w.address(in.operands[0], l), bytes = w[in.reg(2)][l];
    u32 present = bytes;  // the rest is filled with zeros
    if (is_partial) {
      const Operand& size = in.operands[3];
      present = !size.is_predicate ? w[size.reg][l] : w.holds(size, l) ? 0 : bytes;
    }
    require(present <= bytes, "cp.async reads more than it writes");
    std::array<u8, 16> data{};
    if (present) {
      memcpy(data.data(), w.memory(kGlobal, w.address(in.operands[1], l), present, bytes, kRead),
             present);
    }
    Block& block = *w.block;
    block.start_copy(to, bytes);
    w.copies[l].add([=, &block] { block.land_copy(to, data.data(), bytes); });
  });
}

// The mbarrier gets an arrival once the thread's copies so far have landed.
Action arrive_when_landed(const Instruction& in) {
  return each_lane([&in, is_counted = in.has("noinc")](Warp& w, int l) {
    const u32 barrier = w.address(in.operands[0], l);
    if (!is_counted) Mbarrier::at(*w.block, barrier).expect_arrival();
    w.block->cluster->transfers.push_back([=, &w, issued = w.copies[l].issued()] {
      w.copies[l].finish_first(issued);
      Mbarrier::at(*w.block, barrier).arrive();
    });
  });
}

}  // namespace

Action decode_async_copy(const Instruction& in) {
  const auto groups = in.has("bulk") ? &Warp::bulk_copies : &Warp::copies;
  if (in.has("commit_group")) return each_lane([=](Warp& w, int l) { ++(w.*groups)[l].committed; });
  if (in.has("wait_group") || in.has("wait_all")) {
    return each_lane([=, &in, waits_for_all = in.has("wait_all")](Warp& w, int l) {
      AsyncGroups& own = (w.*groups)[l];
      own.finish_before(waits_for_all ? INT_MAX : own.committed - int(w[in.reg(0)][l]));
    });
  }
  if (in.has("bulk")) return decode_bulk_copy(in);
  return in.has("mbarrier") ? arrive_when_landed(in) : copy(in);
}

}  // namespace gpusim
