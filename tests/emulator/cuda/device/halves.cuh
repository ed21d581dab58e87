#pragma once

// Stands in for src/cuda/device/halves.cuh, which says what each function means.

#include "cuda/device/intrinsics.cuh"

namespace eaves::cuda {

[[gnu::noinline, gnu::const]] inline std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high,
                                                                 std::uint32_t selector) {
  std::uint32_t result = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i) {
    const std::uint32_t byte = 0xFFU << 8 * i;
    if ((selector >> 4 * i & 8) != 0) result = (result >> 8 * i & 0x80) != 0 ? result | byte : result & ~byte;
  }
  return result;
}

template <class T>
[[gnu::noinline, gnu::const]] std::uint32_t fma_pairs(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  const auto half = [&](int shift) -> std::uint32_t {
    const auto value = [&](std::uint32_t pair) -> double {
      return to_compute(T{static_cast<std::uint16_t>(pair >> shift)});
    };
    return round_to<T>(value(a) * value(b) + value(c)).bits;
  };
  return half(0) | half(16) << 16;
}

}  // namespace eaves::cuda
