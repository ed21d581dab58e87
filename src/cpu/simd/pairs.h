#pragma once

// AVX-512's product of bf16 pairs. Where the terms are neighbours, a pair travels as one f32 would.
// The instruction takes a subnormal operand or sum as zero, so a kernel must make sure that this cannot show.

#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// It doubles the rate of products on an AMD EPYC (Zen 5). No Intel core was measured.
inline bool multiplies_pairs() {
#ifdef EAVES_FOR_AVX512
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_supports("avx512vbmi");
#else
  return false;
#endif
}

template <bool Pairs, class V>
HWY_API V add_product(V a, V b, V sum) {
#ifdef EAVES_FOR_AVX512
  if constexpr (Pairs) {
    // In assembly, since the rest of this instruction set must run without the extension.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
#endif
  return hn::MulAdd(a, b, sum);
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
