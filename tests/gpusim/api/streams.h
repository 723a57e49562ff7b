// Work runs at once, in the order of the calls, unless its stream is being captured.
#pragma once

#include <cuda.h>

#include <vector>

#include "api/errors.h"

namespace gpusim {

struct Graph {
  std::vector<Work> nodes;
  std::vector<CUstream> streams;  // that are captured into it
  u64 id;
  bool is_invalidated = false;
};

extern std::vector<Graph*> captures;
Graph* capture_of(CUstream stream);

int submit_kernel(CUstream stream, Work work);
int submit(CUstream stream, Work work);  // other work, which waits for every kernel before it
int synchronise(CUstream stream);

}  // namespace gpusim
