#pragma once

// What the GPU's conversion instructions do, in software.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/floats.h"

namespace eaves {

template <class T>
Compute<T> to_compute(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else {
    using Format = FloatFormat<T>;
    const unsigned magnitude = value.bits & Format::kNan;
    constexpr auto kRebias = std::bit_cast<float>((254U - Format::kBias) << 23);
    float result = std::bit_cast<float>(magnitude << (23 - Format::kMantissa)) * kRebias;
    if (magnitude >= Format::kNotFinite) {
      const bool infinite = magnitude == Format::kNotFinite && magnitude != Format::kNan;
      result = infinite ? std::numeric_limits<float>::infinity() : std::numeric_limits<float>::quiet_NaN();
    }
    return (value.bits & Format::kSign) != 0 ? -result : result;
  }
}

/// Rounds once, to nearest even. fp8 saturates. NaN becomes the positive all-ones pattern, as on the GPU.
template <class T>
T round_to(double value) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(value);
  } else {
    using Format = FloatFormat<T>;
    using Bits = decltype(T::bits);
    if (std::isnan(value)) return T{static_cast<Bits>(Format::kNan)};
    const auto raw = std::bit_cast<std::uint64_t>(value);
    const int exponent = static_cast<int>(raw >> 52 & 0x7FF) - 1023 + Format::kBias;
    const std::uint64_t significand = (raw & ((1ULL << 52) - 1)) | 1ULL << 52;
    const int dropped = std::min(63, 52 - Format::kMantissa + std::max(0, 1 - exponent));
    const std::uint64_t kept =
        (significand + (1ULL << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
    const std::uint64_t magnitude =
        kept + (static_cast<std::uint64_t>(std::max(0, exponent - 1)) << Format::kMantissa);
    const unsigned sign = std::signbit(value) ? Format::kSign : 0;
    return T{static_cast<Bits>(sign | std::min<std::uint64_t>(magnitude, Format::kOverflow))};
  }
}

}  // namespace eaves
