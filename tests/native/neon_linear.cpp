// One linear layer on the NEON kernels, with no torch, so that qemu-user can run it.
//
// neon_linear FORMAT TOKENS FEATURES DEPTH reads x in bfloat16, and then a packed weight's codes
// and scales. It writes the result in float32, and for FP8, then x's codes.
#include <cstdio>
#include <string>
#include <vector>

#include "cpu/kernels.h"
#include "instruction_sets.h"

using namespace blockfp8;
using namespace blockfp8::cpu;

template <class T>
std::vector<T> read(size_t count) {
  std::vector<T> values(count);
  if (fread(values.data(), sizeof(T), count, stdin) != count) exit(1);
  return values;
}

int main(int, char** arguments) {
  if (!uses_neon_dot_products()) return 2;
  const std::string format = arguments[1];
  const int64_t tokens = atoi(arguments[2]), features = atoi(arguments[3]),
                depth = atoi(arguments[4]);
  const int64_t groups = depth / kGroup, blocks = depth / q3k::kBlock, panels = features / kPanel;
  const auto x = read<uint16_t>(tokens * depth);
  const Rows rows{x.data(), Dtype::kBFloat16, tokens, depth, depth, 1, 0, false};
  const TokenRange all{0, tokens};
  std::vector<float> out(tokens * features);
  std::vector<uint8_t> x_codes;

  if (format == "Q3_K") {
    const auto codes = read<uint8_t>(features * blocks * q3k::kCodeBytes);
    const auto scales = read<uint16_t>(features * blocks);
    std::vector<q3k::Operand> operands(tokens * blocks * q3k::kGroups);
    const Q3kProblem p{tokens,
                       operands.data(),
                       {codes.data(), scales.data(), features, blocks},
                       out.data(),
                       Dtype::kFloat32};
    kNeon.q3k.quantize(p, rows, nullptr, all);
    for (int64_t panel = 0; panel < panels; ++panel) kNeon.q3k.multiply(p, all, 0, panel);
  } else {
    const bool is_mx = format == "MXFP8";
    const int64_t scale_rows = is_mx ? groups : ceil_div(features, kGroup),
                  scale_columns = is_mx ? features : groups;
    const auto codes = read<uint8_t>(features * depth);
    const auto scales = read<float>(scale_rows * scale_columns);
    std::vector<float> operands(tokens * depth), token_scales(tokens * groups),
        x_scales(scale_pitch(tokens) * groups);
    const Projection weight{codes.data(), scales.data(), features,
                            groups,       scale_rows,    scale_columns};
    const GemmProblem p{tokens, operands.data(), token_scales.data(),
                        weight, out.data(),      Dtype::kFloat32};
    if (is_mx) {
      kNeon.round_mx_activations(p, rows, nullptr, all);
    } else {
      x_codes.resize(tokens * depth);
      kNeon.quantize(
          {x.data(), tokens, depth, depth, 1, 0, groups, false, x_codes.data(), x_scales.data()},
          rows.dtype, all);
      kNeon.decode_activations(p, {x_codes.data(), x_scales.data(), tokens}, nullptr, all);
    }
    for (int64_t panel = 0; panel < panels; ++panel)
      (is_mx ? kNeon.multiply_mx : kNeon.multiply)(p, all, 0, panel);
  }
  fwrite(out.data(), sizeof(float), out.size(), stdout);
  fwrite(x_codes.data(), 1, x_codes.size(), stdout);
}
