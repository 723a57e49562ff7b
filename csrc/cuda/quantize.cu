#include "cuda/quantize.cuh"

namespace blockfp8::cuda {

void launch_quantize(const QuantizeProblem& problem, cudaStream_t stream) {
  launch_slices(QuantizeJob{problem}, stream);
}

}  // namespace blockfp8::cuda
