// The paged attention ops: checks their arguments, and shares the work among threads.
#include <torch/csrc/stable/library.h>

#include <atomic>
#include <cmath>
#include <optional>
#include <vector>

#include "host/attention_kernel.h"
#include "host/tensors.h"

namespace blockfp8::host {
namespace {

void attend(const Task& task) {
#ifdef __x86_64__
  if (uses_avx2()) return attend_avx2(task);
#endif
  attend_portable(task);
}

// vLLM allocates [pages, kv_heads, page_tokens, 2 * head_size]; within a page the order is ours.
struct CacheShape {
  int64_t pages, kv_heads, page_tokens, head_size;
};

CacheShape check_cache(const Tensor& cache, ScalarType dtype) {
  check_tensor("kv_cache", cache, dtype, {kAnySize, kAnySize, kAnySize, kAnySize});
  STD_TORCH_CHECK(cache.numel() > 0, "kv_cache must not be empty");
  STD_TORCH_CHECK(cache.size(2) % kTile == 0 && cache.size(3) % (2 * kTile) == 0,
                  "the block size and the head size must be multiples of ", kTile);
  STD_TORCH_CHECK(cache.stride(2) == cache.size(3), "the pages of kv_cache must be contiguous");
  return {cache.size(0), cache.size(1), cache.size(2), cache.size(3) / 2};
}

void write_kv_cache(Tensor kv_cache, Tensor key, Tensor value, Tensor slot_mapping) {
  const ScalarType dtype = key.scalar_type();
  const CacheShape shape = check_cache(kv_cache, dtype);
  check_tensor("key", key, dtype, {kAnySize, shape.kv_heads, shape.head_size});
  const int64_t tokens = key.size(0);
  check_tensor("value", value, dtype, {tokens, shape.kv_heads, shape.head_size});
  check_tensor("slot_mapping", slot_mapping, ScalarType::Long, {tokens});
  const int64_t* slots = slot_mapping.const_data_ptr<int64_t>();
  for (int64_t token = 0; token < tokens; ++token) {
    STD_TORCH_CHECK(slots[token] < shape.pages * shape.page_tokens, "slot ", slots[token],
                    " is outside the cache");
  }

  dispatch_float("key", key, [&](auto zero) {
    using T = decltype(zero);
    const Vectors<const T> keys(key), values(value);
    const Vectors<T> pages(kv_cache);
    const int64_t head_size = shape.head_size;
    parallel_for_each(tokens, shape.kv_heads * head_size, [&](int64_t token) {
      const int64_t slot = slots[token];
      if (slot < 0) return;  // padding
      const int64_t lane = slot % kTile, tile_start = slot % shape.page_tokens - lane;
      for (int64_t head = 0; head < shape.kv_heads; ++head) {
        T* tile = pages(slot / shape.page_tokens, head) + tile_start * 2 * head_size;
        T* key_column = tile + stored_index(kElement<T>, lane);
        T* value_row = tile + (kTile + lane) * head_size;
        for (int64_t d = 0; d < head_size; ++d) {
          key_column[d * kTile] = keys(token, head)[d];
          value_row[stored_index(kElement<T>, d)] = values(token, head)[d];
        }
      }
    });
  });
}

// Up to kMaxRows rows of one request. Row i of the batch is token i / group, and head i % group of
// the query heads that share a KV head. So those heads read their keys and values together.
struct Chunk {
  int64_t request;
  int64_t first_row;
  int num_rows;
  int64_t token_to_position;
};

int64_t first_key(int64_t position, std::optional<int64_t> window) {
  return window ? std::max<int64_t>(position + 1 - *window, 0) : 0;
}

// Cuts the batch into chunks, and checks every index that the kernel will follow.
std::vector<Chunk> plan_chunks(const Tensor& query_start_loc, const Tensor& seq_lens,
                               const Tensor& block_table, const CacheShape& shape, int64_t tokens,
                               int64_t group, std::optional<int64_t> window) {
  check_tensor("seq_lens", seq_lens, ScalarType::Int, {kAnySize});
  const int64_t requests = seq_lens.size(0);
  check_tensor("query_start_loc", query_start_loc, ScalarType::Int, {requests + 1});
  check_tensor("block_table", block_table, ScalarType::Int, {requests, kAnySize});
  const int32_t* starts = query_start_loc.const_data_ptr<int32_t>();
  const int32_t* lengths = seq_lens.const_data_ptr<int32_t>();
  const Vectors<const int32_t> page_ids(block_table);
  const int64_t capacity = block_table.size(1) * shape.page_tokens;
  STD_TORCH_CHECK(
      starts[0] == 0 && starts[requests] == tokens && std::is_sorted(starts, starts + requests + 1),
      "query_start_loc must rise from 0 to the number of tokens");

  std::vector<Chunk> chunks;
  for (int64_t request = 0; request < requests; ++request) {
    const int64_t start = starts[request], end = starts[request + 1], length = lengths[request];
    STD_TORCH_CHECK(end - start <= length && length <= capacity, "request ", request,
                    " has length ", length, ", which must cover its queries and fit block_table");
    const int64_t first_page = first_key(length - (end - start), window) / shape.page_tokens;
    for (int64_t page = first_page; page * shape.page_tokens < length; ++page) {
      const int32_t id = page_ids(request)[page];
      STD_TORCH_CHECK(0 <= id && id < shape.pages, "block ", id, " is outside the cache");
    }
    for (int64_t row = start * group; row < end * group; row += kMaxRows) {
      const int num_rows = std::min<int64_t>(kMaxRows, end * group - row);
      chunks.push_back({request, row, num_rows, length - end});
    }
  }
  return chunks;
}

const float* per_head(const char* name, const std::optional<Tensor>& tensor, int64_t heads) {
  if (!tensor) return nullptr;
  check_tensor(name, *tensor, ScalarType::Float, {heads});
  return tensor->const_data_ptr<float>();
}

void paged_attention(Tensor output, Tensor query, Tensor kv_cache, Tensor query_start_loc,
                     Tensor seq_lens, Tensor block_table, double scale,
                     std::optional<int64_t> window, std::optional<double> soft_cap,
                     std::optional<Tensor> alibi_slopes, std::optional<Tensor> sinks) {
  const ScalarType dtype = query.scalar_type();
  const CacheShape shape = check_cache(kv_cache, dtype);
  const int64_t head_size = shape.head_size;
  check_tensor("query", query, dtype, {kAnySize, kAnySize, head_size});
  const int64_t tokens = query.size(0), heads = query.size(1), group = heads / shape.kv_heads;
  check_tensor("output", output, dtype, {tokens, heads, head_size});
  STD_TORCH_CHECK(heads % shape.kv_heads == 0, "the query heads must be a multiple of the ",
                  shape.kv_heads, " KV heads");
  STD_TORCH_CHECK(window.value_or(1) > 0, "window must be positive");
  const float* slopes = per_head("alibi_slopes", alibi_slopes, heads);
  const float* sink_logits = per_head("sinks", sinks, heads);
  const std::vector<Chunk> chunks =
      plan_chunks(query_start_loc, seq_lens, block_table, shape, tokens, group, window);
  const Vectors<const int32_t> page_ids(block_table);
  const int64_t page_stride = kv_cache.stride(0);

  dispatch_float("query", query, [&](auto zero) {
    using T = decltype(zero);
    const Vectors<const T> queries(query), pages(kv_cache);
    const Vectors<T> outputs(output);

    const auto run = [&](const Chunk& chunk, int64_t kv_head, float* inputs, float* results) {
      const auto token_of = [&](int r) { return (chunk.first_row + r) / group; };
      const auto head_of = [&](int r) { return kv_head * group + (chunk.first_row + r) % group; };
      Row rows[kMaxRows];
      for (int r = 0; r < chunk.num_rows; ++r) {
        const int64_t position = token_of(r) + chunk.token_to_position, head = head_of(r);
        rows[r] = {first_key(position, window), position, slopes ? slopes[head] : 0,
                   sink_logits ? sink_logits[head] : -INFINITY};
        const T* source = queries(token_of(r), head);
        std::transform(source, source + head_size, inputs + r * head_size,
                       [factor = float(scale)](float x) { return x * factor; });
      }
      attend({kElement<T>, head_size, float(soft_cap.value_or(0)), pages(0, kv_head), page_stride,
              shape.page_tokens, page_ids(chunk.request), chunk.num_rows, rows, inputs, results});
      for (int r = 0; r < chunk.num_rows; ++r) {
        std::copy_n(results + r * head_size, head_size, outputs(token_of(r), head_of(r)));
      }
    };

    // Tasks differ in cost, so threads take them from a queue. It runs through the batch one KV
    // head at a time, which keeps a prefix that the requests share in each core's cache.
    const int64_t num_chunks = chunks.size(), num_tasks = num_chunks * shape.kv_heads;
    std::atomic<int64_t> next = 0;
    torch::stable::parallel_for(0, num_tasks, 1, [&](int64_t, int64_t) {
      std::vector<float> inputs(kMaxRows * head_size), results(kMaxRows * head_size);
      for (int64_t task = next++; task < num_tasks; task = next++) {
        run(chunks[task % num_chunks], task / num_chunks, inputs.data(), results.data());
      }
    });
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockfp8_host, m) {
  m.def("write_kv_cache(Tensor(a!) kv_cache, Tensor key, Tensor value, Tensor slot_mapping) -> ()");
  m.def(
      "paged_attention(Tensor(a!) output, Tensor query, Tensor kv_cache, Tensor query_start_loc, "
      "Tensor seq_lens, Tensor block_table, float scale, int? window=None, float? soft_cap=None, "
      "Tensor? alibi_slopes=None, Tensor? sinks=None) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockfp8_host, CPU, m) {
  m.impl("write_kv_cache", TORCH_BOX(&write_kv_cache));
  m.impl("paged_attention", TORCH_BOX(&paged_attention));
}

}  // namespace blockfp8::host
