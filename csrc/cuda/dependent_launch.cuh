// Our kernels start while the one before them still runs, and wait for it only where they must.
#pragma once

#include "cuda/launch.h"

namespace blockfp8::cuda {

// The next kernel is let in only after the wait. So once a kernel that follows one of ours has
// started, every kernel before those two has finished.
__device__ __forceinline__ void wait_for_previous_kernel() {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
}

class DependentLaunch {
 public:
  DependentLaunch(int64_t blocks, int threads, cudaStream_t stream, size_t shared_bytes = 0,
                  unsigned cluster = 1)
      : config{dim3(blocks), dim3(threads), shared_bytes, stream, attributes_, 1u + (cluster > 1)} {
    attributes_[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes_[0].val.programmaticStreamSerializationAllowed = uses_dependent_launch();
    attributes_[1].id = cudaLaunchAttributeClusterDimension;
    attributes_[1].val.clusterDim = {cluster, 1, 1};
  }
  DependentLaunch(const DependentLaunch&) = delete;

  // `kernel` must call wait_for_previous_kernel.
  template <class Kernel, class... Arguments>
  void run(const char* name, Kernel kernel, const Arguments&... arguments) const {
    check_launch(name, cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  cudaLaunchConfig_t config;

 private:
  cudaLaunchAttribute attributes_[2]{};
};

}  // namespace blockfp8::cuda
