#pragma once

// The root mean square of rows, with no overflow or underflow on the way. A row whose plain sum of squares
// leaves the safe range is summed again, scaled by a power of two, as in Blue's norm.

#include "cpu/engine/rows.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// In its statistics, `peak` is a row's gain g, which is 1 for usual rows, and `total` sums (g * g * x)^2. One
/// g then goes to x and the other to its factor, since either alone could leave the range.
template <class C>
class MergesSquares {
 public:
  explicit MergesSquares(C eps) : eps_(eps) {}

  static void merge(Statistics<C> into, Statistics<C> from, int64_t rows) {
    for (int64_t i = 0; i < rows; i += kLanes<C>) {
      const Vec<C> gain = hn::Min(load<C>(into.peak + i), load<C>(from.peak + i));
      const auto total_of = [&](Statistics<C> part) {
        return times_fourth_power(load<C>(part.total + i), hn::Div(gain, load<C>(part.peak + i)));
      };
      store(hn::Add(total_of(into), total_of(from)), into.total + i);
      store(gain, into.peak + i);
    }
  }

 protected:
  void sum_squares(const Tile<C>& tile, const C* values, Statistics<C> statistics) const {
    tile.template reduce<Sum, 4>(statistics.total, [=](auto spot) { return square(spot.get(values)); });
    // Beside a usual eps, squares that underflow count for nothing.
    const C least = eps_ * kGain * kGain * std::numeric_limits<C>::epsilon() < 1 ? 1 / (kGain * kGain) : 0;
    for (int64_t i = 0; i < tile.extent.rows; i += kLanes<C>) {
      const Vec<C> total = load<C>(statistics.total + i);
      const Vec<C> gain = hn::IfThenElse(hn::Lt(total, splat(least)), splat(kGain), splat<C>(1));
      store(hn::IfThenElse(hn::Gt(total, splat(kGain * kGain)), splat(1 / kGain), gain), statistics.peak + i);
    }
    if (!has_gains(statistics, tile.extent.rows)) return;
    tile.template reduce<Sum, 4>(statistics.total, [=](auto spot) {
      return square(hn::Mul(spot.get(values), square(spot.of_row(statistics.peak))));
    });
  }

  /// Turns the totals into factors: after apply_gains, x times its factor is x / sqrt(mean(x * x) + eps).
  void find_factors(Statistics<C> statistics, Extent whole) const {
    for (int64_t i = 0; i < whole.rows; i += kLanes<C>) {
      const Vec<C> gain = load<C>(statistics.peak + i);
      const Vec<C> mean = hn::Div(load<C>(statistics.total + i), splat(static_cast<C>(whole.columns)));
      const Vec<C> root = hn::Sqrt(hn::Add(mean, times_fourth_power(splat(eps_), gain)));
      store(hn::Div(gain, root), statistics.total + i);
    }
  }

  static void apply_gains(const Tile<C>& tile, C* values, Statistics<C> statistics) {
    if (!has_gains(statistics, tile.extent.rows)) return;
    tile.for_each(
        [=](auto spot) { spot.set(values, hn::Mul(spot.get(values), spot.of_row(statistics.peak))); });
  }

 private:
  /// Sums from 1 / kGain^2 to kGain^2 are safe, and this gain or its inverse brings any other one there.
  static constexpr auto kGain = static_cast<C>(std::is_same_v<C, float> ? 0x1p50 : 0x1p350);

  static HWY_INLINE Vec<C> square(Vec<C> x) { return hn::Mul(x, x); }
  static HWY_INLINE Vec<C> times_fourth_power(Vec<C> x, Vec<C> gain) {
    return hn::Mul(hn::Mul(x, square(gain)), square(gain));
  }

  static bool has_gains(Statistics<C> statistics, int64_t rows) {
    for (int64_t i = 0; i < rows; i += kLanes<C>) {
      const auto real = hn::FirstN(Tag<C>(), static_cast<std::size_t>(rows - i));
      if (!hn::AllFalse(Tag<C>(), hn::And(real, hn::Ne(load<C>(statistics.peak + i), splat<C>(1)))))
        return true;
    }
    return false;
  }

  C eps_;
};

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
