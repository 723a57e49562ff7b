// narrow.cu and wide.cu are compiled once for each family of GPUs, with its own `Arch`:
//
//   constants           its shared memory, its registers, and which features it has
//   first_row(warp)     of a math warp's 16, on the side of a tile that has 128 rows
//   Engine::accumulate  adds a tile's scaled products to a math warp's totals
//   Engine::issue       the last warp's part in that, if it has one
//
// Of every eight columns, a thread's totals hold two neighbours, at 2 * (lane % 4), in two rows:
// lane / 4 of its warp's, and eight below that. Total i is in row i / 2 % 2 and column i % 2 of
// those.
#pragma once

#if BLOCKFP8_SM == 90
#include "cuda/gemm/sm90.cuh"
#elif BLOCKFP8_SM == 100
#include "cuda/gemm/sm100.cuh"
#else
#include "cuda/gemm/sm120.cuh"
#endif
