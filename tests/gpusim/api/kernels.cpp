#include "api/kernels.h"

#include <dlfcn.h>

#include <cstring>
#include <fstream>
#include <span>

#include "machine/launch.h"

namespace gpusim {
namespace {

constexpr size_t kLongestName = 120;  // in a message; CUTLASS's have thousands of characters
// An H100 and a B200 take the larger cluster from a kernel that has asked for it.
constexpr u64 kLargestPortableCluster = 8, kLargestCluster = 16;

void apply(std::span<const CUlaunchAttribute> attributes, LaunchShape& shape) {
  for (const auto& [id, padding, value] : attributes) {
    if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      shape.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
    } else if (id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      shape.starts_early = value.programmaticStreamSerializationAllowed;
    }
  }
}

// Why a card would not launch it, or null.
const char* objection(const Kernel& kernel, const LaunchShape& shape) {
  if (!volume(shape.block) || volume(shape.block) > kernel.max_threads)
    return "a bad number of threads";
  if (volume(kernel.required_block) && shape.block != kernel.required_block)
    return "not the block that it requires";
  if (!volume(shape.grid) || shape.grid[1] > 65535 || shape.grid[2] > 65535) return "a bad grid";
  const bool may_be_large = kernel.allows_large_clusters && card().major <= 10;
  const u64 most_blocks = card().major < 9 ? 1
                          : may_be_large   ? kLargestCluster
                                           : kLargestPortableCluster;
  if (!volume(shape.cluster) || volume(shape.cluster) > most_blocks) return "a bad size of cluster";
  for (int axis = 0; axis < 3; ++axis) {
    if (shape.grid[axis] % shape.cluster[axis]) return "the grid is not whole clusters";
  }
  const u32 most_shared =
      function_attribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  return shape.dynamic_shared > most_shared ? "more dynamic shared memory than it asked for"
                                            : nullptr;
}

}  // namespace

void trace(const std::string& name, const LaunchShape& shape, const Traffic& traffic) {
  const char* file = getenv("GPUSIM_TRACE");
  if (!file) return;
  const auto [x, y, z] = shape.grid;
  std::ofstream(file, std::ios::app)
      << name << ' ' << x << 'x' << y << 'x' << z << ' ' << volume(shape.block) << ' '
      << shape.dynamic_shared << (shape.starts_early ? " early " : " - ") << traffic.bytes[kRead]
      << ' ' << traffic.bytes[kWrite] << ' ' << traffic.read_of_largest << ' '
      << traffic.multiplying_blocks << '\n';
}

int launch(Kernel* kernel, const CUlaunchConfig& config, void** arguments) {
  if (!kernel) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  LaunchShape shape{.grid = {config.gridDimX, config.gridDimY, config.gridDimZ},
                    .block = {config.blockDimX, config.blockDimY, config.blockDimZ},
                    .dynamic_shared = config.sharedMemBytes};
  apply({config.attrs, config.numAttrs}, shape);
  if (volume(kernel->required_cluster)) shape.cluster = kernel->required_cluster;
  const std::string name = kernel->name.substr(0, kLongestName);
  if (const char* why = objection(*kernel, shape))
    return refuse(CUDA_ERROR_INVALID_VALUE, name + ": " + why);

  std::vector<u8> packed(kernel->argument_bytes);
  for (const auto& [offset, bytes] : kernel->parameters)
    memcpy(&packed[offset], *arguments++, bytes);
  return submit_kernel(config.hStream, [=] {
    try {
      Launch running(*kernel, shape);
      running.run(packed);
      trace(kernel->name, shape, running.traffic);
    } catch (const std::exception& fault) {
      throw Fault(fault.what() + ("\n  in " + name));
    }
  });
}

int set_function_attribute(Kernel* kernel, int which, int value) {
  if (!kernel) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  if (which == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return 0;  // a hint
  if (which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
    kernel->allows_large_clusters = value;
    return 0;
  }
  // With no message: this is how Triton asks whether a driver has some newer attribute.
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  if (value + kernel->static_shared > card().shared_per_block) {
    return refuse(CUDA_ERROR_INVALID_VALUE, "more shared memory than this card has");
  }
  kernel->dynamic_limit = value;
  return 0;
}

int function_attribute(const Kernel& kernel, int which) {
  switch (which) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return kernel.max_threads;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
      return kernel.static_shared;
    case CU_FUNC_ATTRIBUTE_NUM_REGS:  // which only ptxas knows
      return 32;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      return kernel.dynamic_limit >= 0 ? kernel.dynamic_limit
                                       : kDefaultShared - kernel.static_shared;
  }
  return 0;
}

int max_active_clusters(const CUlaunchAttribute* attributes, unsigned count) {
  LaunchShape shape{};
  apply({attributes, count}, shape);
  return card().sms / volume(shape.cluster);
}

int device_attribute(int which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return card().major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return card().minor;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return card().sms;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return kDefaultShared;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return card().shared_per_block;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return card().shared_per_sm();
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
      return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return kThreadsPerSm;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return kWarpSize;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return 50 << 20;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
      return 2'000'000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
      return 5120;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
      return 1;
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
      return card().major >= 9;
  }
  return 0;
}

void* driver_function(const std::string& name) {
  void* revised = dlsym(RTLD_DEFAULT, (name + "_v2").c_str());
  return revised ? revised : dlsym(RTLD_DEFAULT, name.c_str());
}

}  // namespace gpusim
