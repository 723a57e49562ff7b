// Barriers of a warp, a block and a cluster, mbarriers, and the wait for the kernel before.
#include <bit>

#include "instructions/decode.h"
#include "machine/launch.h"
#include "machine/mbarrier.h"

namespace gpusim {
namespace {

Step warp_barrier(Warp& w, Mask lanes, Mask members) {
  w.at_warp_barrier |= lanes & ~w.past_warp_barrier;
  if (!(members & w.live & ~w.at_warp_barrier)) {
    w.past_warp_barrier |= members & w.live;
    w.at_warp_barrier &= ~members;
    ++progress;
  }
  if (lanes & ~w.past_warp_barrier) return kRetry;
  w.past_warp_barrier &= ~lanes;
  return kNext;
}

Action block_barrier(const Instruction& in) {
  const bool reduces = in.has("red"), waits = !in.has("arrive");
  const bool has_count = in.operands.size() > (reduces ? 3 : 1);
  return [=, &in](Warp& w, Mask lanes) {
    if (w.awaits_lanes(kAllLanes)) return kRetry;
    const int first = std::countr_zero(lanes);
    Block::Barrier& barrier = w.block->barriers.at(u32(w[in.reg(reduces)][first]));
    if (w.awaited_barrier_phase < 0) {
      for (int l : SetBits{reduces ? lanes : 0}) {
        ++barrier.voters;
        barrier.votes += w.holds(in.operands.back(), l);
      }
      w.awaited_barrier_phase = barrier.phase;
      barrier.arrived += kWarpSize;
      barrier.needed = has_count ? u32(w[in.reg(reduces + 1)][first]) : 0;
      w.block->release_if_full(barrier);
      ++progress;
    }
    if (waits && barrier.phase == w.awaited_barrier_phase) return kRetry;
    w.awaited_barrier_phase = -1;
    for (int l : SetBits{reduces ? lanes : 0}) {
      const u32 votes = barrier.last_votes;
      w[in.reg(0)][l] = in.has("popc") ? votes
                        : in.has("or") ? votes > 0
                                       : votes == barrier.last_voters;
    }
    return kNext;
  };
}

Action cluster_barrier(const Instruction& in) {
  if (in.has("wait")) {
    return [](Warp& w, Mask) {
      return w.block->cluster->phase >= w.awaited_cluster_phase ? kNext : kRetry;
    };
  }
  return whole_warp([](Warp& w) {
    Cluster& cluster = *w.block->cluster;
    w.awaited_cluster_phase = cluster.phase + 1;
    ++cluster.arrived;
    cluster.release_if_full();
    ++progress;
  });
}

}  // namespace

Action decode_barrier(const Instruction& in) {
  if (in.has("cluster")) return cluster_barrier(in);
  if (!in.has("warp")) return block_barrier(in);
  return [&in](Warp& w, Mask lanes) {
    return warp_barrier(w, lanes, w[in.reg(0)][std::countr_zero(lanes)]);
  };
}

Action decode_mbarrier(const Instruction& in) {
  const std::string& verb = in.words[1];
  const bool has_result = !in.operands[0].is_address;
  const Operand& place = in.operands[has_result];
  const auto barrier_of = [&place, space = space_of(in)](Warp& w, int l) -> Mbarrier& {
    const u32 address = w.address(place, l);
    Block& block = space == kShared ? *w.block : w.block->cluster->block_of_rank(rank_of(address));
    return Mbarrier::at(block, address);
  };
  const bool has_value = in.operands.size() > has_result + 1u;
  const auto value = [=, reg = in.reg(has_result + 1)](Warp& w, int l) -> u32 {
    return has_value ? w[reg][l] : 1;
  };

  if (verb == "init") {
    return each_lane([=, &place](Warp& w, int l) {
      Mbarrier::init(*w.block, w.address(place, l), value(w, l));
    });
  }
  if (verb == "inval") return each_lane([=](Warp& w, int l) { barrier_of(w, l).invalidate(); });
  if (verb == "expect_tx")
    return each_lane([=](Warp& w, int l) { barrier_of(w, l).expect_bytes(value(w, l)); });
  if (verb == "complete_tx")
    return each_lane([=](Warp& w, int l) { barrier_of(w, l).complete_bytes(value(w, l)); });
  if (verb == "arrive") {
    return each_lane([=, result = in.reg(0), expects_bytes = in.has("expect_tx")](Warp& w, int l) {
      Mbarrier& barrier = barrier_of(w, l);
      const u64 state = barrier.parity();
      if (expects_bytes) barrier.expect_bytes(value(w, l));
      barrier.arrive(expects_bytes ? 1 : value(w, l));
      if (has_result) w[result][l] = state;
    });
  }
  // A state that `arrive` gave is a parity too, so one wait serves both forms.
  return [=, result = in.reg(0)](Warp& w, Mask lanes) {
    bool are_all_done = true;
    for (int l : SetBits{lanes}) {
      w[result][l] = barrier_of(w, l).parity() != (value(w, l) & 1);
      are_all_done &= w[result][l];
    }
    return are_all_done ? kNext : kYield;
  };
}

Action decode_grid_dependency(const Instruction& in) {
  if (in.has("launch_dependents")) {
    return [](Warp& w, Mask) {
      w.block->cluster->launch->note_dependents_may_start(*w.block);
      return kNext;
    };
  }
  // The wait lasts until every warp that does not wait has got as far as it can.
  return [](Warp& w, Mask) {
    Block& block = *w.block;
    if (block.has_waited) return kNext;
    if (block.cluster->launch->shape.starts_early && block.cluster->idle_rounds < 2) return kRetry;
    block.has_waited = true;
    ++progress;
    return kNext;
  };
}

}  // namespace gpusim
