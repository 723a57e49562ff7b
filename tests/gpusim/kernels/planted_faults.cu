// One tile of a Hopper GEMM, which has the fault that its argument names, or else is sound.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <algorithm>
#include <cstdint>
#include <string>

#include "operands.cuh"

enum Fault {
  kNone,
  kNoBarrierWait,
  kTooManyBytes,
  kTooFewBytes,
  kEarlyRead,
  kRowTooFar,
  kWrongSwizzle,
  kEarlyReuse,
  kNoProductWait,
  kSyncInCapture,
  kUnknownInstruction,
  kUnknownQualifier,
};
const std::string kNames[] = {"none",
                              "no-barrier-wait",
                              "too-many-bytes",
                              "too-few-bytes",
                              "early-read",
                              "row-too-far",
                              "wrong-swizzle",
                              "early-reuse",
                              "no-product-wait",
                              "sync-in-capture",
                              "unknown-instruction",
                              "unknown-qualifier"};

constexpr int kM = 64, kN = 8, kK = 128;

__device__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

__device__ void load(void* tile, const CUtensorMap& map, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %3}], [%2];" ::"r"(shared_address(tile)),
      "l"(&map), "r"(barrier), "r"(0)
      : "memory");
}

__device__ void wait(uint32_t barrier) {
  for (uint32_t is_done = 0; !is_done;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
        : "=r"(is_done)
        : "r"(barrier)
        : "memory");
  }
}

__device__ uint64_t descriptor(const void* tile, Fault fault) {
  const uint64_t swizzle = fault == kWrongSwizzle ? 2 : 1;  // of 64 bytes, or of 128
  return swizzle << 62 | uint64_t{8 * kK / 16} << 32 | shared_address(tile) / 16;
}

// Stands for a quantizer, which lets the GEMM start at once.
__global__ void produce(const __nv_fp8_e4m3* from, __nv_fp8_e4m3* to) {
  cudaTriggerProgrammaticLaunchCompletion();
  for (int index = threadIdx.x; index < kM * kK; index += blockDim.x) to[index] = from[index];
}

__global__ void multiply(const __grid_constant__ CUtensorMap a_map,
                         const __grid_constant__ CUtensorMap b_map, float* out, Fault fault) {
  __shared__ alignas(1024) uint8_t a[kM * kK], b[kN * kK];
  __shared__ uint64_t full;
  const uint32_t barrier = shared_address(&full);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(barrier));
    const int bytes =
        sizeof a + (fault == kTooFewBytes ? 0 : sizeof b) + (fault == kTooManyBytes ? 16 : 0);
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes));
    load(b, b_map, barrier);  // no kernel writes this one
    if (fault != kEarlyRead) cudaGridDependencySynchronize();
    load(a, a_map, barrier);
  }
  __syncthreads();
  if (fault != kNoBarrierWait) wait(barrier);

  float sums[4] = {};
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  for (int k = 0; k < kK; k += 32) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0, %1, %2, %3}, %4, %5, 1, 1, 1;"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "l"(descriptor(a + k, fault)), "l"(descriptor(b + k, fault)));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  if (fault == kEarlyReuse) b[threadIdx.x] = 1;
  if (fault == kNoProductWait) return;
  asm volatile("wgmma.wait_group.sync.aligned 0;"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])::"memory");

  if (fault == kUnknownInstruction) asm volatile("pmevent 1;");
  if (fault == kUnknownQualifier) asm volatile("min.xorsign.abs.f32 %0, %0, %0;" : "+f"(sums[0]));
  const int lane = threadIdx.x % 32, top = threadIdx.x / 32 * 16 + lane / 4 + (fault == kRowTooFar);
  for (int i = 0; i < 4; ++i) out[(top + i / 2 * 8) * kN + lane % 4 * 2 + i % 2] = sums[i];
}

CUtensorMap map_of(void* matrix, uint32_t rows) {
  void* encode;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000,
                                         cudaEnableDefault));
  const uint64_t extents[] = {kK, rows}, stride = kK;
  const uint32_t box[] = {kK, rows}, steps[] = {1, 1};
  CUtensorMap map;
  check(cudaError_t(PFN_cuTensorMapEncodeTiled_v12000(encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, matrix, extents, &stride, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)));
  return map;
}

int main(int count, char** arguments) {
  const auto* name = std::find(std::begin(kNames), std::end(kNames), arguments[count - 1]);
  if (name == std::end(kNames)) return 2;
  const Fault fault = Fault(name - kNames);

  const Operands operands{.m = kM, .n = kN, .k = kK};
  auto *source = on_device(operands.a), *a = on_device(decltype(operands.a)(kM * kK));
  const CUtensorMap a_map = map_of(a, kM), b_map = map_of(on_device(operands.b), kN);

  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  cudaLaunchAttribute start_early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  start_early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{1, 128, 0, stream, &start_early, 1};

  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  produce<<<1, 32, 0, stream>>>(source, a);
  if (fault == kSyncInCapture) check(cudaStreamSynchronize(stream));
  check(cudaLaunchKernelEx(&config, multiply, a_map, b_map, operands.out, fault));
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiateWithFlags(&replay, graph, 0));
  check(cudaGraphLaunch(replay, stream));
  check(cudaStreamSynchronize(stream));
  return operands.judge();
}
