// Which wider instructions the cpu backend and the host platform may use here.
#pragma once

#include <cstdlib>
#include <string_view>

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

namespace blockfp8 {

// Like torch's own kernels, ours obey ATEN_CPU_CAPABILITY.
inline bool is_held_to(std::string_view capability) {
  const char* named = std::getenv("ATEN_CPU_CAPABILITY");
  return named != nullptr && named == capability;
}

#ifdef __aarch64__
inline bool uses_neon_dot_products() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

#ifdef __x86_64__
// Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask for.
inline bool uses_avx2() {
  static const bool uses =
      !is_held_to("default") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return uses;
}

inline bool uses_avx512() {
  static const bool uses = uses_avx2() && !is_held_to("avx2") &&
                           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return uses;
}

inline bool uses_avx512_vnni() { return uses_avx512() && __builtin_cpu_supports("avx512vnni"); }

inline bool uses_avx512_bf16() {
  return uses_avx512_vnni() && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_supports("avx512vbmi");
}
#endif

}  // namespace blockfp8
