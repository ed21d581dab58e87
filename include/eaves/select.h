#pragma once

// Both operations work along the last axis. They rank by value, the larger first and NaN above all; among
// equals, the lower index comes first.

#include <cstdint>
#include <optional>

#include "eaves/view.h"

namespace eaves {

inline constexpr int kMaxTopK = 2048;

/// The first k of each row, in rank order. `indices` is i64.
void top_k(const View& x, std::int64_t k, const MutableView& values, const MutableView& indices,
           const Context& context = {});

/// A number for all rows, or an array with one for each that is read when the kernel runs.
template <class Number>
class PerRow {
 public:
  PerRow(Number number) : number_(number) {}
  PerRow(const View& array) : array_(array) {}
  PerRow(const MutableView& array) : array_(array) {}

  /// 0 for an array.
  [[nodiscard]] Number number() const { return number_; }
  [[nodiscard]] const std::optional<View>& array() const { return array_; }

 private:
  Number number_ = 0;
  std::optional<View> array_;
};

/// They apply in this order. As an array, `top_k` is of indices and the others are f32.
struct SampleOptions {
  /// Divides the logits. 0 gives the first in rank.
  PerRow<double> temperature = 1;
  /// Keeps the first so many; 0 keeps all.
  PerRow<std::int64_t> top_k = 0;
  /// Keeps the fewest that hold this share of the probability.
  PerRow<double> top_p = 1;
  /// Keeps those with at least this share of the largest probability.
  PerRow<double> min_p = 0;
};

/// Gives, as i64, each row's first kept index at which the running share of the kept probability exceeds the
/// row's `uniform`. A row with a NaN, or with only -inf, gives -1.
void sample(const View& logits, const View& uniform, const MutableView& out, const SampleOptions& options = {},
            const Context& context = {});

}  // namespace eaves
