#pragma once

// Small integers times powers of two, on which arithmetic stays exact at both ends of a type's range.

#include <algorithm>
#include <span>

#include "support/case.h"

namespace eaves::test {

/// The exponents e for which a type holds 2^e times each integer up to 3. The least gives subnormals.
struct Exponents {
  int least;
  int most;
};

inline Exponents exponents_of(DType type) {
  using enum DType;
  switch (type) {
    case e4m3:
      return {-9, 7};
    case e5m2:
      return {-16, 14};
    case f16:
      return {-24, 14};
    case bf16:
      return {-133, 126};
    case f32:
      return {-149, 126};
    default:
      return {-1074, 1022};
  }
}

/// Mostly at one end or the other of what both the type and `within` allow.
inline int draw_exponent(Case& c, DType type, Exponents within) {
  const int least = std::max(exponents_of(type).least, within.least);
  const int most = std::min(exponents_of(type).most, within.most);
  return c.note("exponent", c.pick({least, most, static_cast<int>(c.integer(least, most))}));
}

/// For two factors whose products, and sums of 2^12 of those, the compute type holds exactly.
inline std::pair<int, int> draw_exponents(Case& c, DType left, DType right) {
  const auto [least, top] = exponents_of(compute_type(left));
  const int most = top - 15;
  const int first =
      draw_exponent(c, left, {least - exponents_of(right).most, most - exponents_of(right).least});
  return {first, draw_exponent(c, right, {least - first, most - first})};
}

inline Array multiples(Case& c, const std::string& name, DType type, const Shape& shape, int exponent) {
  Values values(count_of(shape));
  for (double& value : values) value = std::ldexp(static_cast<double>(c.integer(-3, 3)), exponent);
  return c.given(name, type, shape, values);
}

/// Brings products of multiples of 2^exponent back to a few units, as far as a float can.
inline double scale_for(Case& c, int exponent) {
  return c.note("scale", std::ldexp(c.pick({1.5, -1.0}), std::min(-exponent - 5, 127)));
}

/// Keeps a row's softmax. The reference allows an error in proportion to the scores, which for huge ones would
/// pass anything.
inline void lower_huge_scores(std::span<double> row) {
  const double peak = std::ranges::max(row);
  for (double& score : row) score = score - peak < -1000 ? -kInf : std::abs(peak) > 1000 ? score - peak : score;
}

}  // namespace eaves::test
