#include "machine/launch.h"

#include <sys/mman.h>

#include <algorithm>

namespace gpusim {
namespace {

// After so many rounds in which nothing happens, a cluster is taken to wait for another.
constexpr int kMostIdleRounds = 40;
// And so it is after so many polls, though its loop may pass barriers and store what it read.
constexpr int kMostPolls = 64;

size_t register_file_bytes(const Kernel& kernel) { return (kernel.registers + 1) * sizeof(Lanes); }

void finish_some_async_work(Cluster& cluster) {
  auto& transfers = cluster.transfers;
  auto& products = cluster.tensor_products;
  if (transfers.empty() && products.empty()) return;
  Work work;
  if (!products.empty() && (transfers.empty() || chance() % 2)) {
    work = std::move(products.front());
    products.pop_front();
  } else {
    std::swap(transfers[chance() % transfers.size()], transfers.back());
    work = std::move(transfers.back());
    transfers.pop_back();
  }
  work();
  ++progress;
}

}  // namespace

Launch::Launch(Kernel& kernel, const LaunchShape& shape)
    : kernel(kernel),
      shape(shape),
      dynamic_shared_start(
          round_up(kReservedShared + kernel.static_shared, kernel.dynamic_alignment)) {
  for (int axis = 0; axis < 3; ++axis) clusters_[axis] = shape.grid[axis] / shape.cluster[axis];
}

Launch::~Launch() {
  for (Lanes* file : register_files_) munmap(file, register_file_bytes(kernel));
}

// One cluster runs at a time, until it must wait for another. The newest goes first.
void Launch::run(const std::vector<u8>& arguments) {
  const std::lock_guard hold(device_lock);
  std::ranges::copy(arguments, kernel.arguments);
  forget_recent_ranges();
  map_range(kernel.arguments, sizeof kernel.arguments);
  start_clusters();
  while (!resident_.empty()) {
    const u64 before = progress;
    for (Cluster& cluster : resident_) {
      advance(cluster);
      if (!cluster.live_warps) retire(cluster);
    }
    resident_.remove_if([](const Cluster& cluster) { return !cluster.live_warps; });
    start_clusters();
    if (progress == before) throw Fault("a deadlock" + whereabouts());
  }
  if (overlaps_both_neighbours_) footprint_.add(unfinished);
  unfinished = std::move(footprint_);
}

std::optional<Triple> Launch::take_next_cluster() {
  if (started_ == volume(clusters_)) return std::nullopt;
  Triple first_block = unravel(started_++, clusters_);
  for (int axis = 0; axis < 3; ++axis) first_block[axis] *= shape.cluster[axis];
  return first_block;
}

void Launch::note_access(const Block& block, u64 address, size_t bytes, Access access,
                         u64 allocation_bytes) {
  const bool is_argument = address - u64(kernel.arguments) < sizeof kernel.arguments;
  if (!is_argument) traffic.bytes[access] += bytes;
  if (!is_argument && access == kRead && allocation_bytes >= traffic.largest_size) {
    if (allocation_bytes > traffic.largest_size) traffic.read_of_largest = 0;
    traffic.largest_size = allocation_bytes;
    traffic.read_of_largest += bytes;
  }
  if (shape.starts_early && !block.has_waited) {
    require(!unfinished.conflicts_with(address, bytes, access),
            "a race: this touches what an earlier kernel uses, and has not waited for that kernel");
  }
  if (kernel.lets_dependents_start) footprint_.add(address, bytes, access);
}

void Launch::note_dependents_may_start(const Block& block) {
  overlaps_both_neighbours_ |= shape.starts_early && !block.has_waited;
}

// With an odd seed, as many as the card holds, so that later blocks run before earlier ones.
void Launch::start_clusters() {
  while (started_ < volume(clusters_) && resident_.size() < resident_limit()) {
    start_cluster();
    if (seed % 2 == 0) return;
  }
}

size_t Launch::resident_limit() const {
  const u64 by_memory = card().shared_per_sm() / (dynamic_shared_start + shape.dynamic_shared);
  const u64 per_sm = std::clamp<u64>(by_memory, 1, kThreadsPerSm / volume(shape.block));
  return std::max<u64>(1, card().sms * per_sm / volume(shape.cluster));
}

void Launch::start_cluster() {
  const Triple first_block = *take_next_cluster();
  const u32 threads = volume(shape.block);
  Cluster& cluster = resident_.emplace_front();
  cluster.launch = this;
  for (u32 rank = 0; rank < volume(shape.cluster); ++rank) {
    Block& block = cluster.blocks.emplace_back();
    block.cluster = &cluster;
    block.rank = rank;
    block.give_shared_memory(dynamic_shared_start + shape.dynamic_shared);
    block.warps.resize(round_up(threads, kWarpSize) / kWarpSize);
    block.live_warps = block.warps.size();
    cluster.live_warps += block.live_warps;
    for (u32 index = 0; index < block.warps.size(); ++index) {
      Warp& warp = block.warps[index];
      warp.block = &block;
      warp.index = index;
      warp.live = kAllLanes >> (kWarpSize - std::min<u32>(kWarpSize, threads - kWarpSize * index));
      warp.registers = take_register_file();
      warp.constants = kernel.constants.data();
      warp.paths = {{0, warp.live}};
      warp.local.resize(kWarpSize * round_up(kernel.local_bytes, 64), kPoison);
      fill_special_registers(warp, *this, first_block);
    }
  }
  ++progress;
}

// Mapped, since a warp touches few of PTX's thousands of registers.
Lanes* Launch::take_register_file() {
  if (spare_register_files_.empty()) {
    void* file = mmap(nullptr, register_file_bytes(kernel), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return register_files_.emplace_back(static_cast<Lanes*>(file));
  }
  Lanes* file = spare_register_files_.back();
  spare_register_files_.pop_back();
  return file;
}

void Launch::retire(Cluster& cluster) {
  require(cluster.transfers.empty(), "a block ended with a copy into its shared memory in flight");
  for (Block& block : cluster.blocks) {
    traffic.multiplying_blocks += block.has_multiplied;
    require(!std::ranges::count(block.tensor_columns, true),
            "a block ended with tensor memory allocated");
    for (Warp& warp : block.warps) {
      require(warp.products.pending.empty(), "a block ended without waiting for its wgmma");
      // A card lets these finish: CUTLASS's own epilogue for sm100 does not wait for its last ones.
      for (auto& [lane, stores] : warp.bulk_copies) stores.finish_first(stores.issued());
      spare_register_files_.push_back(warp.registers);
    }
  }
}

// Asynchronous work finishes only when no warp can go on, so that a missing wait always shows.
void Launch::advance(Cluster& cluster) {
  std::vector<Warp*> order;
  for (Block& block : cluster.blocks) {
    for (Warp& warp : block.warps) order.push_back(&warp);
  }
  cluster.idle_rounds = cluster.polls = 0;
  while (cluster.live_warps && cluster.idle_rounds < kMostIdleRounds) {
    const u64 before = progress;
    std::ranges::shuffle(order, chance);
    for (Warp* warp : order) gpusim::advance(*warp, kernel);
    if (progress == before) finish_some_async_work(cluster);
    cluster.idle_rounds = progress == before ? cluster.idle_rounds + 1 : 0;
    if (!cluster.idle_rounds && cluster.polls >= kMostPolls) return;
  }
}

std::string Launch::whereabouts() const {
  std::string all;
  for (const Block& block : resident_.back().blocks) {
    for (const Warp& warp : block.warps) {
      for (const Warp::Path& path : warp.paths) all += describe(warp, kernel, path.pc);
    }
  }
  return all;
}

}  // namespace gpusim
