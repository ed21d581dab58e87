#pragma once

#include <cmath>
#include <initializer_list>

#include "support/case.h"

namespace eaves::test {

/// A reference sum, more exact than any that it judges.
class Sum {
 public:
  static Sum of_products(const double* a, const double* b, int64_t count);

  void add(double term) {
    total_ += term;
    magnitude_ += std::abs(term);
  }
  [[nodiscard]] double value() const { return static_cast<double>(total_); }
  /// The sum of the terms' sizes, to which rounding errors are proportional.
  [[nodiscard]] double magnitude() const { return magnitude_; }

 private:
  long double total_ = 0;
  double magnitude_ = 0;
};

/// The error allowed to a blocked sum of any length, in epsilons of its magnitude.
inline constexpr double kSumEpsilons = 16;

/// The relative error allowed to a sum of products of these arrays. In a long sum that error could hide a
/// lost term, so half the cases refill the arrays with small integers, and must be exact.
double sum_error(Case& c, DType compute, std::initializer_list<Array> factors);

}  // namespace eaves::test
