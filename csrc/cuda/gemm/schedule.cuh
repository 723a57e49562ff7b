// Which tiles there are, and in which order the clusters take them. The kernels are persistent:
// every warp of a cluster walks the same tiles, and works each one out for itself.
#pragma once

#include <cuda.h>

#include "cuda/dependent_launch.cuh"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/problem.h"

namespace blockfp8::cuda::gemm {

// A kernel's one argument.
struct Plan {
  // One map covers the weights of all experts. Only dense wide kernels have one for the tokens.
  CUtensorMap weight_map, token_map;
  Problem problem;
  Tiling tiling;
  int cluster_tokens, feature_tiles;  // the rows of a cluster's tile; the tiles across the result
  int stages, epilogue_offset, schedule_offset;  // in shared memory
};

struct Tile {
  int expert, feature_tile;
  int first_row, rows;  // among its expert's
};

class Schedule {
 public:
  static constexpr int shared_bytes(const Problem& p) {
    const int lists = p.routing.kind == Routing::kUnsorted ? 2 * p.routing.routes.count : 0;
    return sizeof(int) * (2 * (p.weights.experts + 1) + lists);
  }

  __device__ Schedule(const Plan& plan, uint8_t* shared)
      : plan_(plan), first_tiles_(reinterpret_cast<int*>(shared + plan.schedule_offset)) {}

  // By the whole block, which must synchronise before it takes a tile.
  __device__ void build() const {
    const Routing& routing = plan_.problem.routing;
    if (routing.kind == Routing::kDense) {
      if (threadIdx.x < 2) {
        const int rows = threadIdx.x * plan_.problem.out.routes;
        first_slots()[threadIdx.x] = rows;
        first_tiles_[threadIdx.x] = tiles_for(rows);
      }
      return;
    }
    if (!routing.is_settled) cudaGridDependencySynchronize();
    const bool sorts = routing.kind == Routing::kUnsorted;
    int* counts = first_slots();
    for (int expert = threadIdx.x; expert < experts(); expert += kThreads) {
      counts[expert] = sorts ? 0 : min(max(routing.counts[expert], 0), routing.capacity);
    }
    const int unsorted = sorts ? routing.routes.count : 0;
    for (int route = threadIdx.x; route < unsorted; route += kThreads) {
      const int expert = routing.routes.expert_of(route);
      keys()[route] = routing.routes.is_here(expert) ? expert : kSkipped;
    }
    __syncthreads();
    if (warp_index() == 0) {
      rank_routes(unsorted, counts);
      lay_out(counts);
    }
    __syncthreads();
    for (int route = threadIdx.x; route < unsorted; route += kThreads) {
      const int key = keys()[route];
      if (key != kSkipped)
        own_list()[first_slots()[key % kMostExperts] + key / kMostExperts] = route;
    }
  }

  // Calls `visit(tile)` on this cluster's.
  template <class Visit>
  __device__ void for_each_tile(Visit visit) const {
    const int count = first_tiles_[experts()] * plan_.feature_tiles;
    const int cluster = plan_.tiling.cluster, clusters = gridDim.x / cluster;
    for (int index = blockIdx.x / cluster; index < count; index += clusters) visit(tile_at(index));
  }

  // The route of a tile's row, and so its row of the result.
  __device__ int route(const Tile& tile, int row) const {
    const Routing& routing = plan_.problem.routing;
    row += tile.first_row;
    if (routing.kind == Routing::kUnsorted) return own_list()[first_slots()[tile.expert] + row];
    if (routing.kind == Routing::kSorted) return routing.sorted[first_slots()[tile.expert] + row];
    return tile.expert * routing.capacity + row;
  }

  // Its row of the input.
  __device__ int source(const Tile& tile, int row) const {
    return unsigned(route(tile, row)) / plan_.problem.routing.routes_per_row;
  }

 private:
  // So many rows of tiles run side by side, down one column and then the next. A wave then reads
  // about as many bytes of tokens as of weights, and both stay in L2.
  static constexpr unsigned kBand = 16;

  __device__ int experts() const { return plan_.problem.weights.experts; }
  __device__ int tiles_for(int rows) const {
    return unsigned(rows + plan_.cluster_tokens - 1) / plan_.cluster_tokens;
  }
  __device__ int* first_slots() const { return first_tiles_ + experts() + 1; }
  __device__ int* keys() const { return first_slots() + experts() + 1; }
  __device__ int* own_list() const { return keys() + plan_.problem.routing.routes.count; }

  // Adds to each key how many earlier routes have its expert. Atomics would be quicker, but every
  // block must come to the same order.
  __device__ void rank_routes(int routes, int* counts) const {
    for (int first = 0; first < routes; first += 32) {
      const int route = first + lane_index(), expert = route < routes ? keys()[route] : kSkipped;
      const unsigned alike = __match_any_sync(~0u, expert);
      const int earlier = __popc(alike & ((1u << lane_index()) - 1));
      const int before = expert == kSkipped ? 0 : counts[expert];
      __syncwarp();
      if (expert != kSkipped) {
        keys()[route] = (before + earlier) * kMostExperts + expert;
        if (earlier == 0) counts[expert] = before + __popc(alike);
      }
      __syncwarp();
    }
  }

  // Turns the counts into first slots and first tiles. Each lane takes a run of experts.
  __device__ void lay_out(const int* counts) const {
    const int run = (experts() + 31) / 32;
    const int begin = min(lane_index() * run, experts()), end = min(begin + run, experts());
    int2 own{};  // slots and tiles
    for (int expert = begin; expert < end; ++expert) {
      own.x += counts[expert];
      own.y += tiles_for(counts[expert]);
    }
    int2 so_far = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int2 below{__shfl_up_sync(~0u, so_far.x, distance),
                       __shfl_up_sync(~0u, so_far.y, distance)};
      if (lane_index() >= distance) so_far = {so_far.x + below.x, so_far.y + below.y};
    }
    int slot = so_far.x - own.x, tile = so_far.y - own.y;
    for (int expert = begin; expert < end; ++expert) {
      const int count = counts[expert];
      first_slots()[expert] = slot;
      first_tiles_[expert] = tile;
      slot += count;
      tile += tiles_for(count);
    }
    if (lane_index() == 31) first_slots()[experts()] = slot, first_tiles_[experts()] = tile;
  }

  __device__ Tile tile_at(unsigned index) const {
    const unsigned across = plan_.feature_tiles;
    const int row_of_tiles = index / across;
    int expert = 0;  // the last whose tiles begin no later
    for (int end = experts(); end - expert > 1;) {
      const int middle = (expert + end) / 2;
      if (first_tiles_[middle] <= row_of_tiles) {
        expert = middle;
      } else {
        end = middle;
      }
    }
    index -= first_tiles_[expert] * across;
    const unsigned top = (row_of_tiles - first_tiles_[expert]) / kBand * kBand;
    const unsigned height = min(kBand, first_tiles_[expert + 1] - first_tiles_[expert] - top);
    index -= top * across;
    const int first_row = (top + index % height) * plan_.cluster_tokens;
    const int rows = first_slots()[expert + 1] - first_slots()[expert] - first_row;
    return {expert, int(index / height), first_row, min(rows, plan_.cluster_tokens)};
  }

  const Plan& plan_;
  int* first_tiles_;  // [experts + 1], in rows of tiles
};

}  // namespace blockfp8::cuda::gemm
