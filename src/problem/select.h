#pragma once

// The problems of top_k and sample, and the rules that both back ends follow in ranking and drawing.

#include <algorithm>
#include <bit>
#include <limits>
#include <type_traits>

#include "core/operand.h"

namespace eaves {

/// `values` has x's type.
struct TopKProblem {
  enum Array : std::uint8_t { kX, kValues, kIndices };
  Input x;
  void* values;
  int64_t* indices;
  int k;
  int64_t columns;
  int64_t column_stride[3];
  Axes<3> rows;
};

/// order_key() of a value that is not -0, and whose NaN is always the same positive one.
template <class C>
constexpr auto canonical_order_key(C value) {
  using Key = std::conditional_t<sizeof(C) == 4, std::uint32_t, std::uint64_t>;
  constexpr int kSignBit = 8 * sizeof(C) - 1;
  const auto bits = std::bit_cast<std::make_signed_t<Key>>(value);
  return static_cast<Key>(bits) ^ (static_cast<Key>(bits >> kSignBit) | Key{1} << kSignBit);
}

/// An integer that orders as values rank: both zeros are equal, and so are all NaNs, above everything.
template <class C>
constexpr auto order_key(C value) {
  return canonical_order_key(value != value ? std::numeric_limits<C>::quiet_NaN() : value + C{0});
}

template <class C, class Key>
constexpr C value_of_key(Key key) {
  constexpr Key kSign = Key{1} << (8 * sizeof(C) - 1);
  return std::bit_cast<C>((key & kSign) != 0 ? key ^ kSign : ~key);
}

/// A probability in fixed point, rounded up. Sums of integers do not depend on their order, so a token does
/// not depend on how its row was divided among threads.
using Mass = std::uint64_t;

/// One row's options, within their ranges.
struct SampleRow {
  double uniform;
  double temperature;
  int64_t top_k;
  double top_p;
  double min_p;

  /// `unit` / temperature. It is finite and not 0, so that it turns neither 0 nor -inf into NaN.
  template <class C>
  [[nodiscard]] constexpr C scale(double unit) const {
    using Limits = std::numeric_limits<C>;
    return static_cast<C>(std::clamp<double>(unit / temperature, Limits::denorm_min(), Limits::max()));
  }
  /// The mass that the tokens kept by top_p must reach.
  [[nodiscard]] constexpr Mass nucleus(Mass total) const {
    return top_p == 1 ? total : std::clamp<Mass>(ceiling(top_p * static_cast<double>(total)), 1, total);
  }
  /// The least mass that min_p keeps.
  [[nodiscard]] constexpr Mass least_mass(double peak_mass) const { return ceiling(min_p * peak_mass); }
  /// The mass that the running sum must exceed.
  [[nodiscard]] constexpr Mass target(Mass total) const {
    return std::min(static_cast<Mass>(uniform * static_cast<double>(total)), total - 1);
  }

 private:
  static constexpr Mass ceiling(double value) {
    const auto floor = static_cast<Mass>(value);
    return floor + (static_cast<double>(floor) < value ? 1 : 0);
  }
};

/// What a SampleProblem holds apart from its loop over the rows.
struct SampleArrays {
  enum Array : std::uint8_t { kLogits, kOut, kUniform, kTemperature, kTopK, kTopP, kMinP, kArrays };
  /// `number`, unless the array is present.
  struct Option {
    Input array;
    double number = 0;
  };
  Input logits;
  int64_t* out;
  Option uniform;
  Option temperature;
  Option top_k;
  Option top_p;
  Option min_p;
  int64_t columns;
  int64_t column_stride;
  /// The mass of a row's likeliest token: a power of two, so small that no row's total passes 2^62.
  double peak_mass;

  /// `at` holds each array's offset. A top_k of all is the number of columns.
  template <class Offsets>
  [[nodiscard]] constexpr SampleRow row(const Offsets& at) const {
    const auto k = static_cast<int64_t>(read(top_k, at[kTopK], static_cast<double>(columns)));
    return {.uniform = read(uniform, at[kUniform], 1),
            .temperature = read(temperature, at[kTemperature], std::numeric_limits<double>::max()),
            .top_k = k == 0 ? columns : k,
            .top_p = read(top_p, at[kTopP], 1),
            .min_p = read(min_p, at[kMinP], 1)};
  }

 private:
  static constexpr double read(const Option& option, int64_t offset, double most) {
    const auto [data, type] = option.array;
    const double value = data == nullptr      ? option.number
                         : type == DType::f32 ? static_cast<const float*>(data)[offset]
                         : type == DType::f64 ? static_cast<const double*>(data)[offset]
                         : type == DType::i32 ? static_cast<const std::int32_t*>(data)[offset]
                                              : static_cast<double>(static_cast<const int64_t*>(data)[offset]);
    return value > 0 ? std::min(value, most) : 0;
  }
};

struct SampleProblem : SampleArrays {
  Axes<kArrays> rows;
};

/// The token of a row whose largest logit is not finite, or whose temperature is 0.
template <class C>
constexpr int64_t greedy_token(C peak, int64_t column) {
  return peak > -std::numeric_limits<C>::infinity() ? column : -1;
}

}  // namespace eaves
