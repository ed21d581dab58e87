#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

namespace eaves {

/// Storage for the floats that C++20 lacks. They have no arithmetic: `copy` converts them.
struct e4m3 {
  std::uint8_t bits;
};
struct e5m2 {
  std::uint8_t bits;
};
struct f16 {
  std::uint16_t bits;
};
struct bf16 {
  std::uint16_t bits;
};

/// The `bytesN` types stand for any other element of that width, which can only be moved.
/// `dtype_of` gives bytes1 for a one-byte integer, so name u8 or i8 where its value is meant.
enum class DType : std::uint8_t {
  e4m3,
  e5m2,
  f16,
  bf16,
  f32,
  f64,
  boolean,
  i32,
  i64,
  bytes1,
  bytes2,
  bytes4,
  bytes8,
  bytes16,
  u8,
  i8,
};

/// The width of one element in bytes.
constexpr int size_of(DType type) {
  // clang-format off
  switch (type) {
    using enum DType;
    case e4m3: case e5m2: case boolean: case bytes1: case u8: case i8: return 1;
    case f16: case bf16: case bytes2: return 2;
    case f32: case i32: case bytes4: return 4;
    case f64: case i64: case bytes8: return 8;
    case bytes16: return 16;
  }
  // clang-format on
  return 0;
}

/// The name that NumPy and PyTorch use, such as "bfloat16".
std::string_view name_of(DType type);

/// The DType of a C++ type. Specialise it to pass your own 16-bit and 8-bit float types.
template <class T>
inline constexpr DType dtype_of = [] {
  if constexpr (std::is_same_v<T, e4m3>) return DType::e4m3;
  if constexpr (std::is_same_v<T, e5m2>) return DType::e5m2;
  if constexpr (std::is_same_v<T, f16>) return DType::f16;
  if constexpr (std::is_same_v<T, bf16>) return DType::bf16;
  if constexpr (std::is_same_v<T, float>) return DType::f32;
  if constexpr (std::is_same_v<T, double>) return DType::f64;
  if constexpr (std::is_same_v<T, bool>) return DType::boolean;
  constexpr bool is_index = std::is_integral_v<T> && std::is_signed_v<T>;
  constexpr auto width = sizeof(T);
  static_assert(width <= 16 && (width & (width - 1)) == 0, "elements have 1, 2, 4, 8 or 16 bytes");
  if constexpr (width == 1) return DType::bytes1;
  if constexpr (width == 2) return DType::bytes2;
  if constexpr (width == 4) return is_index ? DType::i32 : DType::bytes4;
  if constexpr (width == 8) return is_index ? DType::i64 : DType::bytes8;
  return DType::bytes16;
}();

}  // namespace eaves
