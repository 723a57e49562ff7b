// Device memory is host memory. A kernel may touch only the ranges that are mapped here.
#pragma once

#include "base.h"

namespace gpusim {

constexpr u8 kPoison = 0xff;  // NaN in every float format
enum Access { kRead, kWrite };

void* allocate(size_t bytes);  // mapped and poisoned, or null
void release(void* start);
void map_range(const void* start, size_t bytes);
void unmap_range(const void* start);
bool is_mapped(const void* address);

// For kernels, which run one at a time. Each must first call `forget_recent_ranges`.
// The first returns the size of the allocation.
u64 check_bounds(u64 address, size_t bytes, Access access);
void forget_recent_ranges();

}  // namespace gpusim
