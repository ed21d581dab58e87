#pragma once

// Making pairs of f16 or bf16 from narrower codes. Like intrinsics.cuh, this has a host version in the tests.

#include "cuda/device/intrinsics.cuh"

namespace eaves::cuda {

/// __byte_perm(), except that a selector of 8 or more gives its byte's sign in all eight bits.
EAVES_DEVICE std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
  std::uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

/// a * b + c in both halves, rounded once. Subnormals are kept.
template <class T>
EAVES_DEVICE std::uint32_t fma_pairs(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t result;
  if constexpr (std::is_same_v<T, f16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

}  // namespace eaves::cuda
