#pragma once

// The conversion instructions, which take two elements at a time. Like intrinsics.cuh, this has a host version
// in the tests.

#include <cuda_fp8.h>

#include "cuda/device/fp8_bits.cuh"

namespace eaves::cuda {

template <class T>
EAVES_DEVICE std::array<float, 2> widen_pair(std::uint32_t bits);

/// Two fp8 elements, from the low bits of a word, as two of f16 or bf16, which hold them exactly.
template <class X, class Fp8>
EAVES_DEVICE std::uint32_t widen_fp8_pair(std::uint32_t bits) {
  if constexpr (std::is_same_v<Fp8, e5m2>) {
    static_assert(std::is_same_v<X, f16>);
    return __byte_perm(bits, 0, 0x1404);
  } else {
#if __CUDA_ARCH__ >= 890
    if constexpr (std::is_same_v<X, f16>) {
      std::uint32_t halves;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<std::uint16_t>(bits)));
      return halves;
    } else {
      const auto [low, high] = widen_pair<e4m3>(bits);
      return permute_bytes(__float_as_uint(low), __float_as_uint(high), 0x7632);
    }
#else
    return widen_e4m3_by_bits<X>(bits);
#endif
  }
}

/// Two neighbouring f16, bf16 or fp8 elements, from the low bits of a word.
template <class T>
EAVES_DEVICE std::array<float, 2> widen_pair(std::uint32_t bits) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000U)};
  } else if constexpr (sizeof(T) == 1) {
    return widen_pair<f16>(widen_fp8_pair<f16, T>(bits));
  } else {
    // Through __half2, the word is split and joined again, which doubles the instructions.
    float low;
    float high;
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(low), "=f"(high)
        : "r"(bits));
    return {low, high};
  }
}

/// The reverse, to nearest even; fp8 saturates. The unused bits are zero.
template <class T>
EAVES_DEVICE std::uint32_t narrow_pair(float low, float high) {
  if constexpr (sizeof(T) == 1) {
#if __CUDA_ARCH__ >= 890
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE,
                                    std::is_same_v<T, e4m3> ? __NV_E4M3 : __NV_E5M2);
#else
    return __byte_perm(narrow_to_fp8_by_bits<T>(low), narrow_to_fp8_by_bits<T>(high), 0x40) & 0xFFFF;
#endif
  } else {
    std::uint32_t bits;
    if constexpr (std::is_same_v<T, f16>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    }
    return bits;
  }
}

}  // namespace eaves::cuda
