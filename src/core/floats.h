#pragma once

// Scalar conversion on the host, and the step from a DType to a C++ type.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "eaves/dtype.h"

namespace eaves {

template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// Calls body(std::type_identity<T>{}) for the T among `Types` that has this DType; the last is the default.
template <class First, class... Types, class Body>
decltype(auto) with_type(DType type, Body&& body) {
  if constexpr (sizeof...(Types) > 0) {
    if (type != dtype_of<First>) return with_type<Types...>(type, body);
  }
  return body(std::type_identity<First>{});
}

template <class Body>
decltype(auto) with_float(DType type, Body&& body) {
  return with_type<f16, bf16, float, double>(type, body);
}

template <class Body>
decltype(auto) with_any_float(DType type, Body&& body) {
  return with_type<e4m3, e5m2, f16, bf16, float, double>(type, body);
}

template <class T>
struct FloatFormat {
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr int kMantissa = std::is_same_v<T, e4m3>   ? 3
                                   : std::is_same_v<T, e5m2> ? 2
                                   : std::is_same_v<T, f16>  ? 10
                                                             : 7;
  static constexpr int kBias = (1 << (kBits - 2 - kMantissa)) - 1;
  static constexpr unsigned kSign = 1U << (kBits - 1);
  static constexpr unsigned kNan = kSign - 1;
  /// The first magnitude that is not finite: infinity, or in e4m3, which has none, NaN.
  static constexpr unsigned kNotFinite = std::is_same_v<T, e4m3> ? kNan : kNan >> kMantissa << kMantissa;
  static constexpr unsigned kOverflow = kBits == 8 ? kNotFinite - 1 : kNotFinite;
};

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
