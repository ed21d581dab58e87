#pragma once

// The reference for everything that takes a softmax.

#include <optional>
#include <span>

#include "support/case.h"

namespace eaves::test {

/// What a row of scores comes to. With nothing visible, the peak is -inf and the total 0.
struct RowTotal {
  /// NaN if any score is.
  double peak;
  /// NaN if the peak is NaN or +inf.
  double total;

  static RowTotal of(std::span<const double> scores);
  [[nodiscard]] double logsumexp() const;
  [[nodiscard]] double log_probability(double score) const;
  [[nodiscard]] double probability(double score) const;
};

/// The relative error allowed to exp(score - peak) / total, where scores reach this size.
double exp_error(DType compute, double largest_score);

/// Fast exponentials flush results that are smaller to zero.
double least_probability(DType compute);

/// Hides stretches and whole rows, and plants spikes and, if `poison`, NaN and +inf.
void spoil_rows(Case& c, const Array& x, int axis, bool poison = true);

/// The options that turn inputs into scores.
struct Masking {
  double scale = 1;
  std::optional<Array> mask;
  bool causal = false;
  std::optional<Array> lengths;

  static Masking draw(Case& c, const Shape& shape, int axis, DType type, DType compute);
  /// Takes and returns the elements of `shape` with the axis moved to the end.
  [[nodiscard]] Values apply(Values inputs, const Shape& shape, int axis) const;
};

enum class Form : std::uint8_t { softmax, log_softmax, logsumexp };

/// `score_error` bounds how wrong each score may be already.
Expected softmax_reference(Form form, const Values& scores, int64_t rows, DType compute,
                           double score_error = 0);

}  // namespace eaves::test
