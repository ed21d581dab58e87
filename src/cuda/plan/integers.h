#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/bits.h"

namespace eaves::cuda {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;

inline constexpr int kWarp = 32;
/// The widest access that a thread can make.
inline constexpr int kPackBytes = 16;
/// The least that memory reads or writes.
inline constexpr int kSectorBytes = 32;
/// What the caches keep together.
inline constexpr int kLineBytes = 128;

template <class T>
constexpr T ceil_div(T value, std::type_identity_t<T> step) {
  return (value + step - 1) / step;
}

template <class T>
constexpr T round_up(T value, std::type_identity_t<T> step) {
  return ceil_div(value, step) * step;
}

/// A count of remaining elements, cut to what fits an int.
constexpr int at_most(int64_t count, int limit) {
  return static_cast<int>(std::clamp<int64_t>(count, 0, limit));
}

/// The least power of two that reaches `value`, kept within [low, high].
constexpr int power_of_two(int64_t value, int low, int high) {
  return 1 << bits_of(static_cast<unsigned>(std::max<int64_t>(1, std::clamp<int64_t>(value, low, high)) - 1));
}

constexpr int log2_of(int power) { return bits_of(static_cast<unsigned>(power & -power) - 1); }

}  // namespace eaves::cuda
