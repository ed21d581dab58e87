#pragma once

// The element types, described afresh, so that the tests share no conversion with the library.

#include <array>
#include <cstddef>
#include <limits>

#include "eaves/dtype.h"

namespace eaves::test {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

inline constexpr std::array kFloats{DType::f16, DType::bf16, DType::f32, DType::f64};
inline constexpr std::array kAnyFloats{DType::e4m3, DType::e5m2, DType::f16,
                                       DType::bf16, DType::f32,  DType::f64};
inline constexpr std::array kFp8{DType::e4m3, DType::e5m2};
inline constexpr std::array kIndices{DType::i32, DType::i64};
inline constexpr std::array kWidths{DType::bytes1, DType::bytes2, DType::bytes4, DType::bytes8, DType::bytes16};

constexpr bool is_float(DType type) { return type <= DType::f64; }

constexpr DType compute_type(DType a, DType b = DType::f32) {
  return a == DType::f64 || b == DType::f64 ? DType::f64 : DType::f32;
}

/// The distance from 1 to the next larger value.
double epsilon(DType type);

/// To nearest even; fp8 saturates.
double rounded(DType type, double value);

/// Reads a float, a bool or an index.
double decode(DType type, const std::byte* element);

/// Writes a float, a bool or an index, rounding if need be.
void encode(DType type, double value, std::byte* element);

}  // namespace eaves::test
