#include "cpu/layers.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <numeric>
#include <vector>

#include "cpu/elements.h"

namespace blockfp8::cpu {
namespace {

template <class T>
std::unique_ptr<T[]> uninitialized(int64_t count) {
  return std::unique_ptr<T[]>(new T[count]);
}

// Light work on `tokens` rows of `groups` groups each.
template <class Work>
void for_token_ranges(int64_t tokens, int64_t groups, const Work& work) {
  constexpr int64_t kGroupsWorthAThread = 256;
  const int64_t grain = ceil_div(kGroupsWorthAThread, std::max<int64_t>(groups, 1));
  torch::stable::parallel_for(0, tokens, grain,
                              [&](int64_t begin, int64_t end) { work(TokenRange{begin, end}); });
}

// Threads take runs of tasks as they come free, so a core that is slow or shared holds up no other.
// The runs start long, which keeps each thread's reading sequential, and end short.
template <class Work>
void for_each_task(int64_t tasks, const Work& work) {
  std::atomic<int64_t> next{0};
  const int64_t threads = std::min<int64_t>(tasks, torch::stable::get_num_threads());
  torch::stable::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    for (int64_t left; (left = tasks - next) > 0;) {
      const int64_t run = ceil_div(left, 2 * threads), first = next.fetch_add(run);
      for (int64_t task = first; task < std::min(first + run, tasks); ++task) work(task);
    }
  });
}

// Slots first[e] up to first[e + 1] are multiplied by expert e.
struct Slots {
  const std::vector<int64_t>& first;
  const int64_t* sources = nullptr;  // each one's row of the input, unless that is its own number
};

// Calls multiply(problem, slots, expert, panel) until all of `problem` is done.
template <class Problem, class Multiply>
void multiply_panels(const Problem& problem, const Slots& slots, Multiply multiply) {
  std::vector<std::pair<int64_t, TokenRange>> chunks;
  for (int64_t expert = 0; expert + 1 < int64_t(slots.first.size()); ++expert) {
    const int64_t first = slots.first[expert], count = slots.first[expert + 1] - first;
    for (int64_t i = 0, n = ceil_div(count, kMaxTaskTokens); i < n; ++i) {
      chunks.push_back({expert, {first + count * i / n, first + count * (i + 1) / n}});
    }
  }
  const int64_t panels = problem.weight.features / kPanel;
  for_each_task(chunks.size() * panels, [&](int64_t task) {
    const auto [expert, range] = chunks[task / panels];
    multiply(problem, range, expert, task % panels);
  });
}

// `fill` is one of the kernels that fill in a GemmProblem's operands from `input`.
template <class Fill, class Input>
void multiply_fp8(const Kernels& kernels, Fill fill, const Input& input, const Slots& slots,
                  const E4m3Weight& weight, void* out, Dtype dtype) {
  const int64_t count = slots.first.back();
  // Rows that straddle cache lines would halve a matrix unit's rate of loading.
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  const int64_t rows = count * weight.groups + kOperandPadding;
  const auto operands = uninitialized<Line>(rows * kGroup * kernels.operand_bytes / kCacheLine);
  const auto scales = uninitialized<float>(count * weight.groups);
  const GemmProblem problem{count, operands.get(), scales.get(), weight, out, dtype};
  for_token_ranges(count, weight.groups,
                   [&](TokenRange range) { fill(problem, input, slots.sources, range); });
  multiply_panels(problem, slots, weight.is_mx ? kernels.multiply_mx : kernels.multiply);
}

void multiply_slots(const Kernels& kernels, const Quantized& input, const Slots& slots,
                    const Projection& weight, void* out, Dtype dtype) {
  multiply_fp8(kernels, kernels.decode_activations, input, slots, {weight, false, false}, out,
               dtype);
}

void multiply_slots(const Kernels& kernels, const Rows& input, const Slots& slots,
                    const E4m3Weight& weight, void* out, Dtype dtype) {
  if (weight.is_weight_only || weight.is_mx) {
    const auto fill =
        weight.is_weight_only ? kernels.copy_activations : kernels.round_mx_activations;
    return multiply_fp8(kernels, fill, input, slots, weight, out, dtype);
  }
  const auto codes = uninitialized<uint8_t>(input.tokens * weight.depth());
  const auto scales = uninitialized<float>(scale_pitch(input.tokens) * weight.groups);
  run_quantize(kernels,
               {input.x, input.tokens, input.columns, input.row_stride, input.column_stride,
                input.lead, weight.groups, input.pow2, codes.get(), scales.get()},
               input.dtype);
  multiply_slots(kernels, Quantized{codes.get(), scales.get(), input.tokens}, slots, weight, out,
                 dtype);
}

void multiply_slots(const Kernels& kernels, const Rows& input, const Slots& slots,
                    const q3k::Projection& weight, void* out, Dtype dtype) {
  const int64_t count = slots.first.back();
  const auto operands = uninitialized<q3k::Operand>(count * weight.blocks * q3k::kGroups);
  const Q3kProblem problem{count, operands.get(), weight, out, dtype};
  for_token_ranges(count, weight.depth() / kGroup, [&](TokenRange range) {
    kernels.q3k.quantize(problem, input, slots.sources, range);
  });
  multiply_panels(problem, slots, kernels.q3k.multiply);
}

void multiply_slots(const Kernels& kernels, const Rows& input, const Slots& slots,
                    const Weight& weight, void* out, Dtype dtype) {
  std::visit([&](const auto& packed) { multiply_slots(kernels, input, slots, packed, out, dtype); },
             weight.packed);
}

// The routes, sorted by expert.
struct Routing {
  std::vector<int64_t> first_slots;  // [experts + 1]
  std::vector<int64_t> slots;        // of each route
  std::vector<int64_t> tokens;       // of each slot

  explicit Routing(const Experts& p) : first_slots(p.experts + 1), slots(p.routes(), kSkipped) {
    for (int64_t route = 0; route < p.routes(); ++route) {
      if (p.is_expert(p.ids[route])) slots[route] = first_slots[p.ids[route]]++;
    }
    std::exclusive_scan(first_slots.begin(), first_slots.end(), first_slots.begin(), int64_t{0});
    tokens.resize(first_slots.back());
    for (int64_t route = 0; route < p.routes(); ++route) {
      if (slots[route] == kSkipped) continue;
      slots[route] += first_slots[p.ids[route]];
      tokens[slots[route]] = route / p.top_k;
    }
  }
};

// activation(gate(x)) * up(x) for each slot.
template <class Element>
std::unique_ptr<float[]> gated_products(const Kernels& kernels, const Experts& p,
                                        const Routing& routing, Dtype dtype) {
  const int64_t slots = routing.tokens.size(), width = p.down.depth();
  const Rows x{p.x, dtype, p.tokens, p.columns, p.row_stride, p.column_stride, /*lead=*/0, p.pow2};
  const auto products = uninitialized<Element>(slots * 2 * width);
  multiply_slots(kernels, x, {routing.first_slots, routing.tokens.data()}, p.gate_up,
                 products.get(), dtype);

  auto gated = uninitialized<float>(slots * width);
  const auto* down = std::get_if<E4m3Weight>(&p.down.packed);
  const bool is_weight_only = down && down->is_weight_only;
  for_token_ranges(slots, 2 * width / kGroup, [&](TokenRange range) {
    for (int64_t slot = range.begin; slot < range.end; ++slot) {
      float* row = &gated[slot * width];
      kernels.gate(p.activation, &products[slot * 2 * width], dtype, width, row);
      if (!is_weight_only) continue;
      for (int64_t i = 0; i < width; ++i) row[i] = float(Element(row[i]));
    }
  });
  return gated;
}

template <class Element>
void combine(const Experts& p, const Routing& routing, const Element* products) {
  const int64_t features = p.down.features;
  for_token_ranges(p.tokens, p.top_k * ceil_div(features, kGroup), [&](TokenRange range) {
    std::vector<float> totals;
    for (int64_t token = range.begin; token < range.end; ++token) {
      totals.assign(features, 0.0f);
      for (int64_t route = token * p.top_k; route < (token + 1) * p.top_k; ++route) {
        if (const int64_t slot = routing.slots[route]; slot == kSkipped) {
          const float nothing = p.without_expert(route);
          for (float& total : totals) total += nothing;
        } else {
          const float weight = p.weights[route];
          const Element* row = products + slot * features;
          for (int64_t i = 0; i < features; ++i) totals[i] += weight * float(row[i]);
        }
      }
      Element* out = static_cast<Element*>(p.out) + token * features;
      for (int64_t i = 0; i < features; ++i) out[i] = Element(totals[i]);
    }
  });
}

}  // namespace

void run_quantize(const Kernels& kernels, const QuantizeProblem& problem, Dtype dtype) {
  for_token_ranges(scale_pitch(problem.tokens), problem.groups,
                   [&](TokenRange tokens) { kernels.quantize(problem, dtype, tokens); });
}

void run_gemm(const Kernels& kernels, const Quantized& input, const Projection& weight, void* out,
              Dtype dtype) {
  multiply_slots(kernels, input, {{0, input.tokens}}, weight, out, dtype);
}

void run_linear(const Kernels& kernels, const Rows& input, const Weight& weight, void* out) {
  multiply_slots(kernels, input, {{0, input.tokens}}, weight, out, input.dtype);
}

void run_experts(const Kernels& kernels, const Experts& problem, Dtype dtype) {
  const Routing routing(problem);
  const int64_t slots = routing.tokens.size(), width = problem.down.depth();
  with_element_type(dtype, [&](auto element) {
    using Element = decltype(element);
    const auto gated = gated_products<Element>(kernels, problem, routing, dtype);
    const Rows input{gated.get(), Dtype::kFloat32, slots,       width, width,
                     1,           /*lead=*/0,      problem.pow2};
    const auto products = uninitialized<Element>(slots * problem.down.features);
    multiply_slots(kernels, input, {routing.first_slots}, problem.down, products.get(), dtype);
    combine(problem, routing, products.get());
  });
}

}  // namespace blockfp8::cpu
