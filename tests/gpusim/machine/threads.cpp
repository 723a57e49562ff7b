#include "machine/threads.h"

#include <cstring>

#include "machine/launch.h"

namespace gpusim {

const int seed = getenv("GPUSIM_SEED") ? atoi(getenv("GPUSIM_SEED")) : 0;
std::mt19937 chance(seed);
u64 progress = 0;

u8* Warp::memory(Space space, u64 address, size_t bytes, size_t alignment, Access access,
                 int lane) {
  if (space == kGeneric) {
    const u64 window = address >> 40 << 40;
    space = window == kSharedWindow ? kClusterShared : window == kLocalWindow ? kLocal : kGlobal;
  }
  if (space == kShared) return block->shared(address, bytes, alignment);
  if (space == kClusterShared) {
    return block->cluster->block_of_rank(rank_of(address)).shared(address, bytes, alignment);
  }
  require((address & (alignment - 1)) == 0, "a misaligned address");
  if (space == kLocal) {
    const size_t lane_bytes = local.size() / kWarpSize;
    require(u32(address) + bytes <= lane_bytes, "local memory is out of bounds");
    return &local[lane * lane_bytes + u32(address)];
  }
  if (space == kGlobal) block->check_global(address, bytes, access);
  if (space == kConstant) check_bounds(address, bytes, access);
  return reinterpret_cast<u8*>(address);
}

void Block::give_shared_memory(size_t bytes) {
  shared_.assign(bytes, kPoison);
  copies_in_flight_.assign(bytes, 0);
}

u32 Block::offset_of(u32 address, size_t bytes, size_t alignment) const {
  const u32 offset = address & ((1u << kRankShift) - 1);
  if (offset < kReservedShared || offset + bytes > shared_.size()) {
    throw Fault("shared memory at " + hex(offset) + " is out of bounds");
  }
  require((offset & (alignment - 1)) == 0, "a misaligned address in shared memory");
  return offset;
}

u8* Block::shared(u32 address, size_t bytes, size_t alignment) {
  const u32 offset = offset_of(address, bytes, alignment);
  u8 copies = 0;
  for (size_t i = 0; i < bytes; ++i) copies |= copies_in_flight_[offset + i];
  require(!copies, "a race: nothing has waited for the copy into this shared memory");
  return &shared_[offset];
}

void Block::start_copy(u32 address, size_t bytes) {
  u8* copies = &copies_in_flight_[offset_of(address, bytes, bytes)];
  for (size_t i = 0; i < bytes; ++i) ++copies[i];
  memset(&shared_[offset_of(address, bytes, bytes)], kPoison, bytes);
}

void Block::land_copy(u32 address, const u8* data, size_t bytes) {
  const u32 offset = offset_of(address, bytes, bytes);
  u8* copies = &copies_in_flight_[offset];
  for (size_t i = 0; i < bytes; ++i) --copies[i];
  memcpy(&shared_[offset], data, bytes);
  ++progress;
}

void Block::check_global(u64 address, size_t bytes, Access access) const {
  const u64 allocation_bytes = check_bounds(address, bytes, access);
  cluster->launch->note_access(*this, address, bytes, access, allocation_bytes);
}

void Block::release_if_full(Barrier& barrier) {
  const u32 needed = barrier.needed ? barrier.needed : kWarpSize * live_warps;
  if (!barrier.arrived || barrier.arrived < needed) return;
  barrier = {
      .phase = barrier.phase + 1, .last_votes = barrier.votes, .last_voters = barrier.voters};
}

Block& Cluster::block_of_rank(u32 rank) {
  require(rank < blocks.size(), "the cluster has no such block");
  require(blocks[rank].live_warps, "this reaches the shared memory of a block that has ended");
  return blocks[rank];
}

void Cluster::release_if_full() {
  if (!arrived || arrived < live_warps) return;
  arrived = 0;
  ++phase;
}

}  // namespace gpusim
