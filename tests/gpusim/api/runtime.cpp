// libcudart's device and kernels, as far as torch, vLLM and CUTLASS use them.
#include <cuda_runtime_api.h>

#include <cstring>
#include <unordered_map>
#include <utility>

#include "api/fat_binary.h"
#include "api/kernels.h"
#include "machine/card.h"

namespace gpusim {
namespace {

struct Registered {
  FatBinary* binary;
  const char* name;
};

// By the address of a kernel's stub on the host. Libraries register as they load, in any order.
std::unordered_map<const void*, Registered>& registered() {
  static auto* all = new std::unordered_map<const void*, Registered>;
  return *all;
}

Kernel* kernel_of(const void* stub) {
  const auto [binary, name] = registered().at(stub);
  const std::string short_name = std::string(name).substr(0, 300);
  try {
    if (Kernel* kernel = binary->kernel(name)) return kernel;
    refuse(cudaErrorNoKernelImageForDevice, "there is no PTX for this card of " + short_name);
  } catch (const std::exception& fault) {
    refuse(cudaErrorInvalidPtx, short_name + ": " + fault.what());
  }
  return nullptr;
}

CUlaunchAttribute* attributes_of(const cudaLaunchConfig_t* config) {
  static_assert(sizeof(cudaLaunchAttribute) == sizeof(CUlaunchAttribute));
  return reinterpret_cast<CUlaunchAttribute*>(config->attrs);
}

thread_local std::vector<cudaLaunchConfig_t> pushed_configs;  // of kernel<<<...>>>

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(const u8** wrapper) {
  return reinterpret_cast<void**>(new FatBinary(wrapper[1]));
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
void __cudaRegisterManagedVar() {}

void __cudaRegisterFunction(FatBinary* binary, const void* stub, char*, const char* name) {
  registered()[stub] = {binary, name};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed_configs.push_back({grid, block, shared, stream, nullptr, 0});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  const cudaLaunchConfig_t config = pushed_configs.back();
  pushed_configs.pop_back();
  *grid = config.gridDim;
  *block = config.blockDim;
  *shared = config.dynamicSmemBytes;
  return answer(stream, config.stream);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return answer(kernel, stub); }

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub,
                                void** arguments) {
  const dim3 grid = config->gridDim, block = config->blockDim;
  const CUlaunchConfig same{grid.x,
                            grid.y,
                            grid.z,
                            block.x,
                            block.y,
                            block.z,
                            u32(config->dynamicSmemBytes),
                            config->stream,
                            attributes_of(config),
                            config->numAttrs};
  return Status{launch(kernel_of(stub), same, arguments)};
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  const cudaLaunchConfig_t config{grid, block, shared, stream, nullptr, 0};
  return cudaLaunchKernelExC(&config, stub, arguments);
}
decltype(cudaLaunchKernel) __cudaLaunchKernel __attribute__((alias("cudaLaunchKernel")));

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute which, int value) {
  return Status{set_function_attribute(kernel_of(stub), which, value)};
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* result, const void* stub) {
  const Kernel* kernel = kernel_of(stub);
  if (!kernel) return cudaErrorNoKernelImageForDevice;
  *result = {};
  result->sharedSizeBytes = kernel->static_shared;
  result->maxThreadsPerBlock = kernel->max_threads;
  result->numRegs = function_attribute(*kernel, CU_FUNC_ATTRIBUTE_NUM_REGS);
  result->ptxVersion = result->binaryVersion = card().capability();
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return answer(blocks, 1);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return answer(blocks, 1);
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void*,
                                           const cudaLaunchConfig_t* config) {
  return answer(clusters, max_active_clusters(attributes_of(config), config->numAttrs));
}

cudaError_t cudaGetLastError() {
  return Status{sticky_error ? sticky_error : std::exchange(last_error, 0)};
}
cudaError_t cudaPeekAtLastError() { return Status{sticky_error ? sticky_error : last_error}; }
const char* cudaGetErrorString(cudaError_t error) { return error_text(error); }
const char* cudaGetErrorName(cudaError_t error) { return error_text(error); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, kCudaVersion); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* is_missing) {
  *function = driver_function(name);
  return is_missing ? answer(is_missing, !*function) : Status{};
}

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }

cudaError_t cudaSetDevice(int device) {
  return Status{device ? refuse(cudaErrorInvalidDevice, "there is one device") : 0};
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return answer(value, device_attribute(which));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* result, int) {
  cudaDeviceProp& p = *result = {};
  strcpy(p.name, card().name);
  p.major = card().major;
  p.minor = card().minor;
  p.multiProcessorCount = card().sms;
  p.totalGlobalMem = kDeviceBytes;
  p.sharedMemPerBlock = kDefaultShared;
  p.sharedMemPerBlockOptin = card().shared_per_block;
  p.sharedMemPerMultiprocessor = card().shared_per_sm();
  p.warpSize = kWarpSize;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] =
      device_attribute(cudaDevAttrMaxThreadsPerBlock);
  p.maxThreadsDim[2] = 64;
  p.maxThreadsPerMultiProcessor = kThreadsPerSm;
  p.maxGridSize[0] = 0x7fffffff;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.regsPerBlock = p.regsPerMultiprocessor = device_attribute(cudaDevAttrMaxRegistersPerBlock);
  p.l2CacheSize = device_attribute(cudaDevAttrL2CacheSize);
  p.unifiedAddressing = p.canMapHostMemory = 1;
  return cudaSuccess;
}

}  // extern "C"
}  // namespace gpusim
