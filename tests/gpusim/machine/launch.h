// One launch of a kernel: starts its clusters, and gives their warps turns until all have ended.
#pragma once

#include <list>
#include <optional>

#include "machine/dependent_launch.h"
#include "machine/threads.h"

namespace gpusim {

struct LaunchShape {
  Triple grid, block, cluster = {1, 1, 1};
  u32 dynamic_shared = 0;
  bool starts_early = false;  // programmatic dependent launch
};

inline Triple unravel(u64 index, const Triple& sizes) {
  return {u32(index % sizes[0]), u32(index / sizes[0] % sizes[1]),
          u32(index / sizes[0] / sizes[1])};
}

// What a launch did, for GPUSIM_TRACE. Bytes are of global memory, as if there were no caches.
struct Traffic {
  u64 bytes[2] = {};  // by Access
  // The largest allocation that was read, which for a GEMM in decode is its weight.
  u64 largest_size = 0, read_of_largest = 0;
  u64 multiplying_blocks = 0;
};

class Launch {
 public:
  Launch(Kernel& kernel, const LaunchShape& shape);
  ~Launch();

  void run(const std::vector<u8>& arguments);  // throws Fault

  // The first block of a cluster that has not started, and now never will by itself.
  std::optional<Triple> take_next_cluster();
  void note_access(const Block& block, u64 address, size_t bytes, Access access,
                   u64 allocation_bytes);
  void note_dependents_may_start(const Block& block);

  Kernel& kernel;
  const LaunchShape shape;
  const u32 dynamic_shared_start;
  Traffic traffic;

 private:
  size_t resident_limit() const;
  void start_clusters();
  void start_cluster();
  Lanes* take_register_file();
  void retire(Cluster& cluster);
  void advance(Cluster& cluster);
  std::string whereabouts() const;

  Triple clusters_;
  u64 started_ = 0;
  std::list<Cluster> resident_;
  std::vector<Lanes*> register_files_, spare_register_files_;
  Footprint footprint_;
  bool overlaps_both_neighbours_ = false;
};

// Runs a warp until each of its paths waits, yields or ends.
void advance(Warp& warp, Kernel& kernel);
std::string describe(const Warp& warp, const Kernel& kernel, int pc);

void fill_special_registers(Warp& warp, const Launch& launch, const Triple& first_block);

}  // namespace gpusim
