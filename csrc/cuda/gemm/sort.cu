// Lists the routes by expert, where they are too many for each block of a GEMM to sort.
//
// It is a counting sort by one cluster, whose blocks read each other's counts. The order within an
// expert differs from run to run, but no row's result depends on its place.
#include <algorithm>

#include "cuda/dependent_launch.cuh"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/problem.h"

namespace blockfp8::cuda::gemm {
namespace {

constexpr int kSortThreads = kMostExperts;  // one for each
constexpr int kLeastRoutesPerThread = 2;

// The sum of the values of the threads before this one.
__device__ int sum_before(int value) {
  __shared__ int of_warp[kSortThreads / 32];
  int so_far = value;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(~0u, so_far, distance);
    if (lane_index() >= distance) so_far += below;
  }
  if (lane_index() == 31) of_warp[threadIdx.x / 32] = so_far;
  __syncthreads();
  return so_far - value +
         __reduce_add_sync(~0u, lane_index() < threadIdx.x / 32 ? of_warp[lane_index()] : 0);
}

template <class Visit>
__device__ void for_each_route(const Routes& routes, Visit visit) {
#pragma unroll 4
  for (int64_t route = blockIdx.x * kSortThreads + threadIdx.x; route < routes.count;
       route += gridDim.x * kSortThreads) {
    if (const int expert = routes.expert_of(route); routes.is_here(expert)) visit(route, expert);
  }
}

__global__ void __launch_bounds__(kSortThreads)
    sort_routes(const Routes routes, int32_t* sorted, int32_t* counts) {
  __shared__ int own_counts[kMostExperts], next_slots[kMostExperts];
  const int expert = threadIdx.x;
  own_counts[expert] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  for_each_route(routes, [&](int, int chosen) { atomicAdd(own_counts + chosen, 1); });
  __syncthreads();
  sync_cluster(gridDim.x);

  int count = 0, in_earlier_blocks = 0;
  for (int rank = 0; rank < gridDim.x; ++rank) {
    if (rank == blockIdx.x) in_earlier_blocks = count;
    count += *static_cast<const int*>(__cluster_map_shared_rank(own_counts + expert, rank));
  }
  if (blockIdx.x == 0 && expert < routes.experts) counts[expert] = count;
  next_slots[expert] = sum_before(count) + in_earlier_blocks;
  __syncthreads();
  for_each_route(routes,
                 [&](int route, int chosen) { sorted[atomicAdd(next_slots + chosen, 1)] = route; });
  sync_cluster(gridDim.x);
}

}  // namespace

void launch_sort(const Routes& routes, int32_t* sorted, int32_t* counts, cudaStream_t stream) {
  const int blocks = std::min<int64_t>(
      kPortableCluster, ceil_div(routes.count, kLeastRoutesPerThread * kSortThreads));
  DependentLaunch(blocks, kSortThreads, stream, 0, blocks)
      .run("sorting", sort_routes, routes, sorted, counts);
}

}  // namespace blockfp8::cuda::gemm
