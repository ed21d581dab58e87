#pragma once

// Words of codes as pairs of X, which is f16 or bf16, for the tensor cores. Every code is exact there, once
// divided by a power of two, its kUnit. Scales come after the product, so no weight is ever rounded.

#include "core/codes.h"
#include "cuda/device/mma.cuh"
#include "cuda/device/pack.cuh"
#include "cuda/device/pairs.cuh"

namespace eaves::cuda {

/// A byte, read as the bits of an X, is that multiple of the least subnormal. One fma by X's largest power of
/// two lifts it to byte / kUnit, and takes the zero off.
template <class X>
struct SmallIntegers {
  static constexpr float kUnit = 1 << (FloatFormat<X>::kMantissa - 1);
  static constexpr uint32_t kLift = power_bits<X>(FloatFormat<X>::kBias);

  static EAVES_DEVICE uint32_t offset_of(uint32_t zero) {
    return fma_pairs<X>(both_halves(zero), both_halves(kLift | FloatFormat<X>::kSign), 0);
  }
};

/// pairs(word, offset) gives the word's columns in order.
template <class X, Code Kind>
struct Codes;

template <class X>
struct Codes<X, Code::uint4> : SmallIntegers<X> {
  static EAVES_DEVICE std::array<uint32_t, 4> pairs(uint32_t word, uint32_t offset) {
    // The odd columns stay where they are, 16 times too large, and are lifted less.
    constexpr uint32_t kLifts = SmallIntegers<X>::kLift | power_bits<X>(FloatFormat<X>::kBias - 4) << 16;
    std::array<uint32_t, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] =
          fma_pairs<X>(permute_bytes(word & 0x0F0F0F0F, word & 0xF0F0F0F0, 0x8480 + 0x101 * i), kLifts, offset);
    return pairs;
  }
};

template <class X>
struct Codes<X, Code::int8> : SmallIntegers<X> {
  static EAVES_DEVICE std::array<uint32_t, 2> pairs(uint32_t word, uint32_t /*offset*/) {
    const auto lifted = [&](uint32_t selector) {
      return fma_pairs<X>(permute_bytes(word ^ 0x80808080, 0, selector), both_halves(SmallIntegers<X>::kLift),
                          SmallIntegers<X>::offset_of(128));
    };
    return {lifted(0x4140), lifted(0x4342)};
  }
};

/// The exponent's bits go to the bottom of X's, which keeps the subnormal 0.5 right.
template <class X>
struct Codes<X, Code::e2m1> {
  /// f16 can stay that small, but a product with such a bf16 would underflow.
  static constexpr bool kLifts = std::is_same_v<X, bf16>;
  static constexpr float kUnit = kLifts ? 1 : 0x1p14F;

  static EAVES_DEVICE std::array<uint32_t, 4> pairs(uint32_t word, uint32_t /*offset*/) {
    using Format = FloatFormat<X>;
    std::array<uint32_t, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t sign_extended = permute_bytes(word << 4, word, 0xC480 + 0x1111 * i);
      pairs[i] =
          sign_extended << (Format::kMantissa - 5) & both_halves(Format::kSign | 7 << (Format::kMantissa - 1));
      if constexpr (kLifts) pairs[i] = fma_pairs<X>(pairs[i], both_halves(power_bits<X>(Format::kBias - 1)), 0);
    }
    return pairs;
  }
};

template <class X>
struct Codes<X, Code::e4m3> {
  static constexpr float kUnit = 1;

  static EAVES_DEVICE std::array<uint32_t, 2> pairs(uint32_t word, uint32_t /*offset*/) {
    return {widen_fp8_pair<X, e4m3>(word), widen_fp8_pair<X, e4m3>(word >> 16)};
  }
};

}  // namespace eaves::cuda
