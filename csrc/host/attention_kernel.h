// Attention of a few query rows over one KV head of one request. Nothing here knows about torch.
#pragma once

#include "host/element.h"

namespace blockfp8::host {

// A page of the cache is a run of tiles. A tile holds kTile tokens: their keys as
// [head_size][kTile], then their values as [kTile][head_size]. Both of attention's products then
// multiply a scalar by kTile consecutive elements, and neither sums across lanes.
constexpr int kTile = 16;
constexpr int kMaxRows = 32;

// One query head of one token.
struct Row {
  int64_t first_key;
  int64_t position;  // also the last key that the row sees
  float alibi_slope;
  float sink;  // a logit that only joins the softmax's denominator; -inf for none
};

struct Task {
  Element element;
  int64_t head_size;  // a multiple of kTile
  float soft_cap;     // 0 for none

  const void* pages;  // of this KV head
  int64_t page_stride;
  int64_t page_tokens;  // a multiple of kTile
  const int32_t* page_ids;

  int num_rows;
  const Row* rows;       // ordered by position
  const float* queries;  // [num_rows][head_size], already scaled
  float* outputs;        // [num_rows][head_size]
};

// attention_kernel.cpp is compiled once for each of these.
void attend_portable(const Task& task);
void attend_avx2(const Task& task);

}  // namespace blockfp8::host
