// Runs one warp: its guards and branches, and the paths that they divide it into.
#include <algorithm>
#include <climits>

#include "instructions/decode.h"
#include "machine/launch.h"

namespace gpusim {
namespace {

constexpr int kInstructionsPerTurn = 20000;

void exit_lanes(Warp& warp, Mask lanes) {
  ++progress;
  warp.live &= ~lanes;
  if (warp.live) return;

  // Barriers no longer wait for this warp.
  Block& block = *warp.block;
  Cluster& cluster = *block.cluster;
  --block.live_warps;
  --cluster.live_warps;
  for (Block::Barrier& barrier : block.barriers) block.release_if_full(barrier);
  cluster.arrived -= warp.awaited_cluster_phase > cluster.phase;
  cluster.release_if_full();
}

Mask guarded_lanes(const Warp& warp, const Instruction& in) {
  const u64* guard = warp[in.guard];
  Mask holds = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) holds |= Mask(guard[lane] & 1) << lane;
  return in.is_guard_negated ? ~holds : holds;
}

void diverge(Warp& warp, const Instruction& in, Mask lanes) {
  if (in.flow == Instruction::kExit) return exit_lanes(warp, lanes);
  if (in.flow == Instruction::kBranch) return warp.paths.push_back({in.targets[0], lanes});
  for (int lane : SetBits{lanes}) {
    warp.paths.push_back({in.targets.at(u32(warp[in.reg(0)][lane])), 1u << lane});
  }
}

// Until it waits or divides, or comes to `limit`, where another path is.
void follow(Warp& warp, Kernel& kernel, Warp::Path& path, int limit, int& budget) {
  for (warp.together = path.lanes; path.pc < limit && --budget > 0;) {
    Instruction& in = kernel.code[path.pc];
    const Mask lanes = in.is_guarded ? path.lanes & guarded_lanes(warp, in) : path.lanes;
    if (!lanes) {
      ++path.pc;
    } else if (in.flow == Instruction::kPlain) {
      if (!in.action) in.action = decode(in);
      const Step step = in.action(warp, lanes);
      path.pc += step != kRetry;
      path.has_yielded = step != kNext;
      if (path.has_yielded) return;
    } else if (in.flow == Instruction::kBranch && lanes == path.lanes) {
      path.pc = in.targets[0];
    } else {
      diverge(warp, in, lanes);
      path.lanes &= ~lanes;
      ++path.pc;
      return;
    }
  }
}

void sort_and_merge(std::vector<Warp::Path>& paths) {
  std::ranges::sort(paths, {}, &Warp::Path::pc);
  for (size_t i = paths.size() - 1; i; --i) {
    if (paths[i].pc != paths[i - 1].pc) continue;
    paths[i - 1] = {paths[i].pc, paths[i].lanes | paths[i - 1].lanes};
    paths.erase(paths.begin() + i);
  }
}

}  // namespace

// The path that is furthest back runs, so that they meet again.
void advance(Warp& warp, Kernel& kernel) {
  auto& paths = warp.paths;
  for (Warp::Path& path : paths) path.has_yielded = false;
  for (int budget = kInstructionsPerTurn; !paths.empty();) {
    if (paths.size() > 1) sort_and_merge(paths);
    const auto next = std::ranges::find(paths, false, &Warp::Path::has_yielded);
    if (next == paths.end()) return;
    const int limit = next + 1 == paths.end() ? INT_MAX : next[1].pc;
    Warp::Path path = *next;
    paths.erase(next);
    try {
      follow(warp, kernel, path, limit, budget);
    } catch (const std::exception& fault) {
      throw Fault(fault.what() + describe(warp, kernel, path.pc));
    }
    if (path.lanes) paths.push_back(path);
    if (budget <= 0) {
      ++progress;
      return;
    }
  }
}

std::string describe(const Warp& warp, const Kernel& kernel, int pc) {
  return "\n  rank " + std::to_string(warp.block->rank) + ", warp " + std::to_string(warp.index) +
         ", instruction " + std::to_string(pc) + ": " + kernel.code[pc].text;
}

}  // namespace gpusim
