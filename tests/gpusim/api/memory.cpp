// libcudart's allocations and copies.
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>

#include "api/kernels.h"
#include "api/streams.h"
#include "machine/card.h"
#include "machine/dependent_launch.h"

namespace gpusim {
namespace {

std::map<u64, size_t>& device_allocations = *new std::map<u64, size_t>;  // outlives every library
size_t bytes_in_use = 0;

// From the pointer to the end of its allocation, or 0 if it is not on the device.
size_t device_bytes_at(const void* pointer) {
  const auto after = device_allocations.upper_bound(u64(pointer));
  if (after == device_allocations.begin()) return 0;
  const auto [start, bytes] = *std::prev(after);
  return u64(pointer) < start + bytes ? start + bytes - u64(pointer) : 0;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  *pointer = bytes_in_use + bytes > kDeviceBytes ? nullptr : allocate(bytes);
  if (!*pointer) return Status{last_error = cudaErrorMemoryAllocation};
  device_allocations[u64(*pointer)] = bytes;
  bytes_in_use += bytes;
  return cudaSuccess;
}

// It waits for the device, so whoever gets the memory next cannot race with an earlier kernel.
cudaError_t cudaFree(void* pointer) {
  if (const auto found = device_allocations.extract(u64(pointer))) {
    forget_unfinished_kernels();
    bytes_in_use -= found.mapped();
    release(pointer);
  }
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kDeviceBytes;
  return answer(free, kDeviceBytes - bytes_in_use);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return answer(pointer, allocate(bytes));
}
cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) {
  return answer(device, host);
}

cudaError_t cudaFreeHost(void* pointer) {
  release(pointer);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  map_range(pointer, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  unmap_range(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* result, const void* pointer) {
  *result = {};
  result->devicePointer = result->hostPointer = const_cast<void*>(pointer);
  if (is_mapped(pointer))
    result->type = device_bytes_at(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  for (const size_t room : {device_bytes_at(to), device_bytes_at(from)}) {
    if (room && room < bytes)
      return Status{refuse(cudaErrorInvalidValue, "a copy past an allocation's end")};
  }
  return Status{submit(stream, [=] { memmove(to, from, bytes); })};
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (bytes && !is_mapped(static_cast<u8*>(to) + bytes - 1)) {
    return Status{refuse(cudaErrorInvalidValue, "a memset outside every allocation")};
  }
  return Status{submit(stream, [=] {
    memset(to, value, bytes);
    trace("memset", {}, {.bytes = {0, bytes}});
  })};
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

}  // extern "C"
}  // namespace gpusim
