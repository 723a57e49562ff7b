#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/kernels.h"

namespace blockfp8::cpu {

// Linux saves the tiles only for a process that has asked, and refuses where the CPU has none.
bool request_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace blockfp8::cpu
