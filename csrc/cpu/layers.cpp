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

// Multiplies slots first_slots[e] up to first_slots[e + 1] by expert e. A slot's input is row
// sources[slot] of `input`, or row `slot` if there are no sources.
void multiply_slots(const Kernels& kernels, const Quantized& input, const int64_t* sources,
                    const std::vector<int64_t>& first_slots, const Projection& weight, void* out,
                    Dtype dtype) {
  const int64_t slots = first_slots.back(), groups = weight.groups;
  const auto operands = uninitialized<char>(slots * weight.depth() * kernels.operand_bytes);
  const auto scales = uninitialized<float>(slots * groups);
  const GemmProblem problem{slots, operands.get(), scales.get(), weight, out, dtype};
  for_token_ranges(slots, groups, [&](TokenRange range) {
    kernels.decode_activations(problem, input, sources, range);
  });

  std::vector<std::pair<int64_t, TokenRange>> chunks;
  for (int64_t expert = 0; expert + 1 < int64_t(first_slots.size()); ++expert) {
    const int64_t first = first_slots[expert], count = first_slots[expert + 1] - first;
    for (int64_t i = 0, n = ceil_div(count, kMaxTaskTokens); i < n; ++i) {
      chunks.push_back({expert, {first + count * i / n, first + count * (i + 1) / n}});
    }
  }
  const int64_t panels = weight.features / kPanel;
  for_each_task(chunks.size() * panels, [&](int64_t task) {
    const auto [expert, range] = chunks[task / panels];
    kernels.multiply(problem, range, expert, task % panels);
  });
}

// Quantizes a matrix into memory of its own.
class QuantizedCopy {
 public:
  QuantizedCopy(const Kernels& kernels, QuantizeProblem problem, Dtype dtype)
      : tokens_(problem.tokens),
        codes_(uninitialized<uint8_t>(tokens_ * problem.groups * kGroup)),
        scales_(uninitialized<float>(scale_pitch(tokens_) * problem.groups)) {
    problem.codes = codes_.get();
    problem.scales = scales_.get();
    run_quantize(kernels, problem, dtype);
  }
  operator Quantized() const { return {codes_.get(), scales_.get(), tokens_}; }

 private:
  int64_t tokens_;
  std::unique_ptr<uint8_t[]> codes_;
  std::unique_ptr<float[]> scales_;
};

// The routes, sorted by expert.
struct Routing {
  std::vector<int64_t> first_slots;  // [experts + 1]
  std::vector<int64_t> slots;        // of each route
  std::vector<int64_t> tokens;       // of each slot

  explicit Routing(const ExpertsProblem& p)
      : first_slots(p.experts + 1), slots(p.routes(), kSkipped) {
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

// activation(gate(x)) * up(x) for each slot, quantized.
template <class Element>
QuantizedCopy gated_products(const Kernels& kernels, const ExpertsProblem& p,
                             const Routing& routing, Dtype dtype) {
  const int64_t slots = routing.tokens.size(), width = p.down.depth();
  const QuantizedCopy x(kernels,
                        {p.x, p.tokens, p.columns, p.row_stride, p.column_stride, /*lead=*/0,
                         p.gate_up.groups, p.pow2, nullptr, nullptr},
                        dtype);
  const auto products = uninitialized<Element>(slots * 2 * width);
  multiply_slots(kernels, x, routing.tokens.data(), routing.first_slots, p.gate_up, products.get(),
                 dtype);

  const auto gated = uninitialized<float>(slots * width);
  constexpr int kCostOfExp = 16;  // against quantizing an element
  for_token_ranges(slots, kCostOfExp * p.down.groups, [&](TokenRange range) {
    for (int64_t slot = range.begin; slot < range.end; ++slot) {
      const Element *gate = &products[slot * 2 * width], *up = gate + width;
      for (int64_t i = 0; i < width; ++i) {
        gated[slot * width + i] = activate(p.activation, float(gate[i])) * float(up[i]);
      }
    }
  });
  return {
      kernels,
      {gated.get(), slots, width, width, 1, /*lead=*/0, p.down.groups, p.pow2, nullptr, nullptr},
      Dtype::kFloat32};
}

template <class Element>
void combine(const ExpertsProblem& p, const Routing& routing, const Element* products) {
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
  multiply_slots(kernels, input, /*sources=*/nullptr, {0, input.tokens}, weight, out, dtype);
}

void run_linear(const Kernels& kernels, const QuantizeProblem& input, const Projection& weight,
                void* out, Dtype dtype) {
  run_gemm(kernels, QuantizedCopy(kernels, input, dtype), weight, out, dtype);
}

void run_experts(const Kernels& kernels, const ExpertsProblem& problem, Dtype dtype) {
  const Routing routing(problem);
  with_element_type(dtype, [&](auto element) {
    using Element = decltype(element);
    const QuantizedCopy gated = gated_products<Element>(kernels, problem, routing, dtype);
    const auto products = uninitialized<Element>(routing.tokens.size() * problem.down.features);
    multiply_slots(kernels, gated, /*sources=*/nullptr, routing.first_slots, problem.down,
                   products.get(), dtype);
    combine(problem, routing, products.get());
  });
}

}  // namespace blockfp8::cpu
