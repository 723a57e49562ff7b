// NVML, by which torch and vLLM learn of the card before they start CUDA.
#include "api/errors.h"
#include "machine/card.h"

namespace gpusim {

constexpr int kNotSupported = 3;
constexpr u64 kOnlyDevice = 1;

struct MemoryInfo {
  u64 total, free, used;
};

extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlShutdown() { return 0; }
const char* nvmlErrorString(int) { return "gpusim lacks this"; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return answer(version, kCudaVersion); }
int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, 1); }
int nvmlDeviceGetHandleByIndex_v2(unsigned, void** device) { return answer(device, kOnlyDevice); }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) {
  return answer(device, kOnlyDevice);
}
int nvmlDeviceGetMemoryInfo(void*, MemoryInfo* memory) {
  return answer(memory, MemoryInfo{kDeviceBytes, kDeviceBytes, 0});
}

int nvmlDeviceGetCudaComputeCapability(void*, int* major, int* minor) {
  *major = card().major;
  return answer(minor, card().minor);
}

int nvmlDeviceGetName(void*, char* name, unsigned size) {
  snprintf(name, size, "%s", card().name);
  return 0;
}

int nvmlDeviceGetUUID(void*, char* uuid, unsigned size) {
  snprintf(uuid, size, "GPU-00000000-0000-0000-0000-000000000000");
  return 0;
}

// torch looks these up, though it needs no answer.
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
int nvmlDeviceGetComputeRunningProcesses() { return kNotSupported; }

}  // extern "C"
}  // namespace gpusim
