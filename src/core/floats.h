#pragma once

// The narrow formats, and the step from a DType to a C++ type.

#include <stdexcept>
#include <type_traits>

#include "eaves/dtype.h"

namespace eaves {

template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// ops/ refuses the types that no kernel takes, so reaching this is a fault in eaves.
[[noreturn, gnu::cold, gnu::noinline]] inline void refuse_unlisted_type() {
  throw std::logic_error("eaves: a kernel was given a type that it does not list");
}

/// Calls body(std::type_identity<T>{}) for the T among `Types` that has this DType.
template <class First, class... Types, class Body>
decltype(auto) with_type(DType type, Body&& body) {
  if (type != dtype_of<First>) {
    if constexpr (sizeof...(Types) > 0) {
      return with_type<Types...>(type, body);
    } else {
      refuse_unlisted_type();
    }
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

}  // namespace eaves
