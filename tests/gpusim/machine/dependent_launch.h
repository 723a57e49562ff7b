// Under programmatic dependent launch, a kernel starts while the one before it still runs. Here
// they run in turn, and what each touches is kept, to find the accesses that would have raced.
#pragma once

#include <mutex>
#include <unordered_set>

#include "machine/global_memory.h"

namespace gpusim {

// In lines of 128 bytes.
class Footprint {
 public:
  void add(u64 address, size_t bytes, Access access) {
    for (u64 line = line_of(address); line <= line_of(address + bytes - 1); ++line) {
      lines_[access].insert(line);
    }
  }

  void add(const Footprint& other) {
    for (const Access access : {kRead, kWrite}) {
      lines_[access].insert(other.lines_[access].begin(), other.lines_[access].end());
    }
  }

  bool conflicts_with(u64 address, size_t bytes, Access access) const {
    for (u64 line = line_of(address); line <= line_of(address + bytes - 1); ++line) {
      if (lines_[kWrite].contains(line)) return true;
      if (access == kWrite && lines_[kRead].contains(line)) return true;
    }
    return false;
  }

 private:
  static u64 line_of(u64 address) { return address / 128; }

  std::unordered_set<u64> lines_[2];
};

// Of the kernels that may still be running. Any other work on the device waits for them.
inline Footprint unfinished;
inline std::mutex device_lock;  // is held while a kernel runs

inline void forget_unfinished_kernels() {
  const std::lock_guard hold(device_lock);
  unfinished = {};
}

}  // namespace gpusim
