// The card that GPUSIM_SM and GPUSIM_SMS ask for.
#pragma once

#include "base.h"

namespace gpusim {

constexpr size_t kDeviceBytes = size_t{8} << 30;
constexpr int kCudaVersion = 13000;
constexpr u32 kThreadsPerSm = 2048;
constexpr u32 kReservedShared = 1024;     // at the start of each block's shared memory
constexpr u32 kDefaultShared = 48 << 10;  // that a block may have without asking

struct Card {
  const char* name;
  int major, minor, sms;
  u32 shared_per_block;

  int capability() const { return 10 * major + minor; }
  u32 shared_per_sm() const { return shared_per_block + kReservedShared; }
};

const Card& card();

}  // namespace gpusim
