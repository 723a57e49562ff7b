// The choice of a CUTLASS kernel, which is plain C++, for ctypes.
#include "cuda/choice.h"

using namespace blockfp8;
using namespace blockfp8::cuda;

#pragma GCC visibility push(default)
extern "C" {

int gemm_major(int index) { return kGemms[index].arch; }
int gemm_is_grouped(int index) { return kGemms[index].work == kGrouped; }
const char* gemm_name(int index) { return kGemms[index].name(); }

int chosen_dense(int major, int sms, int invariant, int tokens, int features, int depth) {
  return choose_dense({Arch(major), sms, bool(invariant)}, tokens, features, depth / kGroup);
}

int chosen_grouped(int major, int sms, int invariant, int routes, int experts) {
  return choose_grouped({Arch(major), sms, bool(invariant)}, routes, experts);
}
}
#pragma GCC visibility pop
