// libcuda, as far as torch, Triton and vLLM use it. What they load as a cubin is PTX text here.
#include <cstring>
#include <fstream>
#include <sstream>

#include "api/kernels.h"
#include "machine/card.h"
#include "machine/global_memory.h"
#include "machine/tensor_map.h"
#include "ptx/module.h"

namespace gpusim {
namespace {

constexpr u64 kOnlyContext = 1;

Kernel* kernel_of(CUfunction function) { return reinterpret_cast<Kernel*>(function); }

template <class Function>
Status refusing_faults(int error, Function function) {
  try {
    function();
    return {};
  } catch (const std::exception& fault) {
    return {refuse(error, fault.what())};
  }
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle*) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
CUresult cuDeviceGetCount(int* count) { return answer(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int) { return answer(device, 0); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return answer(context, kOnlyContext);
}
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, kOnlyContext); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, 0); }
CUresult cuGetErrorString(CUresult error, const char** text) {
  return answer(text, error_text(error));
}
CUresult cuGetErrorName(CUresult error, const char** text) {
  return answer(text, error_text(error));
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return answer(value, device_attribute(which));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, true);
}

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* is_missing) {
  *function = driver_function(name);
  return is_missing ? answer(is_missing, !*function) : Status{};
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  if (!is_mapped(reinterpret_cast<void*>(pointer))) return CUDA_ERROR_INVALID_VALUE;
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  return answer(static_cast<CUdeviceptr*>(value), pointer);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return refusing_faults(CUDA_ERROR_INVALID_PTX,
                         [&] { answer(module, new Module(static_cast<const char*>(image))); });
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  return cuModuleLoadData(module,
                          (std::stringstream() << std::ifstream(path).rdbuf()).str().c_str());
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }  // a graph may still hold its kernels

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return refusing_faults(CUDA_ERROR_INVALID_PTX, [&] {
    answer(function, reinterpret_cast<Module*>(module)->kernel(name));
    if (!*function) throw Fault("the module has no PTX for " + std::string(name));
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  return answer(value, function_attribute(*kernel_of(function), which));
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  return Status{set_function_attribute(kernel_of(function), which, value)};
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction, const CUlaunchConfig* config) {
  return answer(clusters, max_active_clusters(config->attrs, config->numAttrs));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  return Status{launch(kernel_of(function), *config, arguments)};
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void** arguments, void**) {
  const CUlaunchConfig config{grid_x,  grid_y, grid_z, block_x, block_y,
                              block_z, shared, stream, nullptr, 0};
  return cuLaunchKernelEx(&config, function, arguments, nullptr);
}

// Holds its arguments to the limits that cuda.h gives.
CUresult cuTensorMapEncodeTiled(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  return refusing_faults(CUDA_ERROR_INVALID_VALUE, [&] {
    constexpr u32 kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
    require(type < std::size(kElementBytes) && !interleave &&
                swizzle <= CU_TENSOR_MAP_SWIZZLE_128B && !fill,
            "the simulator lacks this kind of tensor map");
    require(u64(result) % 64 == 0 && u64(address) % 16 == 0, "a misaligned tensor map or tensor");
    require(rank >= 1 && rank <= 5, "a tensor map's rank is out of range");
    TensorMap map{.address = u64(address),
                  .strides = {kElementBytes[type]},
                  .rank = rank,
                  .swizzle_bytes = swizzle ? 16u << swizzle : 0,
                  .mark = TensorMap::kMark};
    for (u32 axis = 0; axis < rank; ++axis) {
      require(extents[axis] && extents[axis] <= u64{1} << 32 && box[axis] && box[axis] <= 256 &&
                  steps[axis] == 1,
              "a tensor map's extent or box is out of range");
      map.extents[axis] = extents[axis];
      map.box[axis] = box[axis];
      if (!axis) continue;
      map.strides[axis] = strides[axis - 1];
      require(map.strides[axis] % 16 == 0 && map.strides[axis] < u64{1} << 40,
              "a tensor map's stride is no multiple of 16 bytes");
    }
    const u32 row_bytes = box[0] * kElementBytes[type];
    require(row_bytes % 16 == 0 && (!swizzle || row_bytes <= map.swizzle_bytes),
            "the rows of a tensor map's box do not fit 16 bytes or the swizzle");
    memcpy(result, &map, sizeof map);
  });
}

}  // extern "C"
}  // namespace gpusim
