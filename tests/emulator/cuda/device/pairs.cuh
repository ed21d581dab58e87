#pragma once

// Stands in for src/cuda/device/pairs.cuh, which says what each function means.

#include "cuda/device/fp8_bits.cuh"

namespace eaves::cuda {

// Not inlined, because every unrolled loop of every kernel would hold many copies.
template <class T>
[[gnu::noinline, gnu::const]] std::array<float, 2> widen_pair(std::uint32_t bits) {
  using Bits = decltype(T::bits);
  return {to_compute(T{static_cast<Bits>(bits)}), to_compute(T{static_cast<Bits>(bits >> 8 * sizeof(T))})};
}

template <class T>
[[gnu::noinline, gnu::const]] std::uint32_t narrow_pair(float low, float high) {
  return round_to<T>(low).bits | std::uint32_t{round_to<T>(high).bits} << 8 * sizeof(T);
}

template <class X, class Fp8>
std::uint32_t widen_fp8_pair(std::uint32_t bits) {
  const auto [low, high] = widen_pair<Fp8>(bits);
  return narrow_pair<X>(low, high);
}

}  // namespace eaves::cuda
