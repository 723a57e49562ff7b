// An mbarrier, as it lies in shared memory. The real layout is opaque, so this one is our own.
#pragma once

#include "machine/threads.h"

namespace gpusim {

class Mbarrier {
 public:
  static void init(Block& block, u32 address, u32 arrivals) {
    require(arrivals && arrivals < 1 << 20, "an mbarrier's count is out of range");
    Mbarrier& barrier = unchecked(block, address);
    barrier = {};
    barrier.expected_ = barrier.pending_ = arrivals;
    barrier.mark_ = kMark;
    ++progress;
  }

  static Mbarrier& at(Block& block, u32 address) {
    Mbarrier& barrier = unchecked(block, address);
    require(barrier.mark_ == kMark, "the mbarrier is not initialised");
    return barrier;
  }

  u64 parity() const { return parity_; }
  void invalidate() { mark_ = 0; }
  void expect_arrival() { ++pending_; }

  void arrive(u32 count = 1) {
    require(pending_ >= count, "more arrivals than the mbarrier expects");
    pending_ -= count;
    settle();
  }

  void expect_bytes(int bytes) {
    bytes_ += bytes;
    settle();
  }
  void complete_bytes(int bytes) { expect_bytes(-bytes); }

 private:
  static constexpr u64 kMark = 1;  // neither zeros nor poison have it

  static Mbarrier& unchecked(Block& block, u32 address) {
    return *reinterpret_cast<Mbarrier*>(block.shared(address, 8, 8));
  }

  void settle() {
    if (!pending_ && !bytes_) {
      parity_ ^= 1;
      pending_ = expected_;
    }
    ++progress;
  }

  u64 parity_ : 1, expected_ : 20, pending_ : 20;
  i64 bytes_ : 21;
  u64 mark_ : 2;
};
static_assert(sizeof(Mbarrier) == 8);

}  // namespace gpusim
