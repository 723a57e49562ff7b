#include "machine/global_memory.h"

#include <array>
#include <cstring>
#include <map>
#include <mutex>

namespace gpusim {
namespace {

constexpr size_t kAlignment = 512;
constexpr size_t kMostPoisonedBytes = 64 << 20;  // larger ones, such as a KV cache, stay untouched

struct Range {
  u64 start = 0, end = 0;
  bool holds(u64 address, size_t bytes) const { return start <= address && address + bytes <= end; }
};

std::mutex lock;
std::array<Range, 8> recent;

// Never destroyed, since libraries free their memory as the process ends.
std::map<u64, u64>& ends_by_start() {
  static auto* all = new std::map<u64, u64>;
  return *all;
}

Range range_before(u64 address) {
  const std::lock_guard hold(lock);
  const auto after = ends_by_start().upper_bound(address);
  if (after == ends_by_start().begin()) return {};
  return {std::prev(after)->first, std::prev(after)->second};
}

}  // namespace

void* allocate(size_t bytes) {
  // With a gap after it, so that an access just past its end is in no other allocation.
  void* start = aligned_alloc(kAlignment, round_up(bytes, kAlignment) + 4 * kAlignment);
  if (!start) return nullptr;
  if (bytes <= kMostPoisonedBytes) memset(start, kPoison, bytes);
  map_range(start, bytes);
  return start;
}

void release(void* start) {
  unmap_range(start);
  free(start);
}

void map_range(const void* start, size_t bytes) {
  const std::lock_guard hold(lock);
  ends_by_start()[u64(start)] = u64(start) + bytes;
}

void unmap_range(const void* start) {
  const std::lock_guard hold(lock);
  ends_by_start().erase(u64(start));
}

bool is_mapped(const void* address) { return range_before(u64(address)).holds(u64(address), 1); }

u64 check_bounds(u64 address, size_t bytes, Access access) {
  for (const Range& range : recent) {
    if (range.holds(address, bytes)) return range.end - range.start;
  }
  const Range range = range_before(address);
  if (!range.holds(address, bytes)) {
    throw Fault((access == kRead ? "a read of " : "a write of ") + std::to_string(bytes) +
                " bytes at " + hex(address) + " is outside every allocation; the one before is " +
                hex(range.start) + " to " + hex(range.end));
  }
  static size_t oldest = 0;
  recent[oldest++ % recent.size()] = range;
  return range.end - range.start;
}

void forget_recent_ranges() { recent = {}; }

}  // namespace gpusim
