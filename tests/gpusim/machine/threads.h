// The state of a launch's warps, blocks and clusters.
#pragma once

#include <deque>
#include <map>
#include <random>

#include "machine/card.h"
#include "machine/global_memory.h"
#include "ptx/kernel.h"

namespace gpusim {

// Generic addresses of the two windows. As on hardware, bits 24 and up of a shared address hold
// the block's rank in its cluster.
constexpr u64 kSharedWindow = 0x7ff0'0000'0000'0000, kLocalWindow = 0x7fe0'0000'0000'0000;
constexpr u32 kRankShift = 24;
constexpr u32 rank_of(u32 shared_address) { return shared_address >> kRankShift; }

enum Space { kGeneric, kGlobal, kShared, kClusterShared, kLocal, kConstant };

extern const int seed;  // GPUSIM_SEED
extern std::mt19937 chance;
// Counts whatever another warp could notice. While it stands still, every warp is waiting.
extern u64 progress;

struct Block;
struct Cluster;
class Launch;

// Work that was committed in groups, and is finished only when something waits for it.
struct AsyncGroups {
  std::deque<std::pair<int, Work>> pending;
  int committed = 0;
  size_t finished = 0;

  void add(Work work) { pending.emplace_back(committed, std::move(work)); }
  size_t issued() const { return finished + pending.size(); }
  void finish_first(size_t count) {
    for (; finished < count; ++finished, pending.pop_front()) pending[0].second();
  }
  void finish_before(int group) {
    while (!pending.empty() && pending[0].first < group) finish_first(finished + 1);
  }
};

struct Warp {
  // Lanes that are at one instruction. A warp has several after a divergent branch.
  struct Path {
    int pc;
    Mask lanes;
    bool has_yielded = false;
  };

  Block* block;
  u32 index;
  Lanes *registers, *constants;
  std::vector<Path> paths;
  Mask live;      // lanes that have not exited
  Mask together;  // lanes at the current instruction, whatever their guard
  std::vector<u8> local;
  i64 awaited_barrier_phase = -1, awaited_cluster_phase = 0;
  Mask at_warp_barrier = 0, past_warp_barrier = 0, carry = 0;
  std::map<int, AsyncGroups> copies, bulk_copies;  // by lane
  AsyncGroups products;

  u64* operator[](int reg) const { return reg >= 0 ? registers[reg].of : constants[~reg].of; }
  bool awaits_lanes(Mask members) const { return members & live & ~together; }
  u64 address(const Operand& of, int lane) const { return (*this)[of.reg][lane] + of.offset; }
  bool holds(const Operand& predicate, int lane) const {
    return ((*this)[predicate.reg][lane] & 1) != predicate.is_negated;
  }
  // Checks an access, and gives its place on the host.
  u8* memory(Space space, u64 address, size_t bytes, size_t alignment, Access access, int lane = 0);
};

struct Block {
  struct Barrier {
    i64 phase = 0;
    u32 arrived = 0, needed = 0;  // threads; none needed means all that live
    u32 votes = 0, voters = 0, last_votes = 0, last_voters = 0;
  };

  Cluster* cluster;
  u32 rank;
  std::vector<Warp> warps;
  int live_warps;
  std::array<Barrier, 16> barriers;
  bool has_waited = false;      // for the kernel before it
  bool has_multiplied = false;  // on the tensor cores
  std::vector<u32> tensor_memory;
  std::array<bool, 16> tensor_columns{};  // which runs of 32 are allocated

  void give_shared_memory(size_t bytes);
  u8* shared(u32 address, size_t bytes, size_t alignment);
  // Between these two, any access to an asynchronous copy's destination is a race.
  void start_copy(u32 address, size_t bytes);
  void land_copy(u32 address, const u8* data, size_t bytes);

  void check_global(u64 address, size_t bytes, Access access) const;
  void release_if_full(Barrier& barrier);

 private:
  u32 offset_of(u32 address, size_t bytes, size_t alignment) const;

  std::vector<u8> shared_, copies_in_flight_;
};

struct Cluster {
  Launch* launch;
  std::deque<Block> blocks;
  std::vector<Work> transfers;       // in flight; they land in any order
  std::deque<Work> tensor_products;  // in flight; they finish in order
  i64 phase = 0;
  int arrived = 0, live_warps = 0, idle_rounds = 0;
  int polls = 0;  // in this turn: reads of memory that another cluster may be about to write

  Block& block_of_rank(u32 rank);
  void release_if_full();
};

}  // namespace gpusim
