#pragma once

// From a row's sums to its normalised values, for both back ends. The sums are taken in a frame that is found
// from the row, so that no square leaves the range and a large mean cancels nothing.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace eaves {

/// The power of two that brings a magnitude to [1, 2), or the nearest one that is normal and has a normal
/// inverse.
template <class C>
constexpr C unit_scale(C magnitude) {
  using Bits = std::conditional_t<sizeof(C) == 4, std::uint32_t, std::uint64_t>;
  constexpr Bits kLeast = std::bit_cast<Bits>(std::numeric_limits<C>::min());
  constexpr Bits kTwiceOne = 2 * std::bit_cast<Bits>(C{1});
  const Bits power = std::bit_cast<Bits>(magnitude) & std::bit_cast<Bits>(std::numeric_limits<C>::infinity());
  return std::bit_cast<C>(kTwiceOne - std::min(std::max(power, +kLeast), kTwiceOne - kLeast));
}

/// In a frame, an element x counts as the deviation x * scale - pivot.
template <class C>
struct Frame {
  C scale;
  C pivot;
};

/// Sums over a row. The pull is dy times the weight, and only a backward pass has it.
template <class C>
struct Moments {
  C deviations;
  C squares;
  C pulls;
  C pulled_deviations;
};

/// An element's normalised value is unit = deviation * factor + shift, and its gradient is
/// (pull - mean_pull - unit * projection) * factor * gain.
template <class C>
struct Normaliser : Frame<C> {
  C factor;
  C shift;
  C mean_pull;
  C projection;
  C gain;
};

/// What all the rows of a call share.
template <class C>
struct NormConstants {
  C columns;
  C inverse_columns;
  /// A row's terms times this cannot overflow their sum.
  C share;
  C root_eps;
  C inverse_root_eps;

  NormConstants(std::int64_t count, double eps)
      : columns(static_cast<C>(count)),
        inverse_columns(static_cast<C>(1 / static_cast<double>(count))),
        share(inverse_columns / 2),
        root_eps(static_cast<C>(std::sqrt(eps))),
        inverse_root_eps(static_cast<C>(1 / std::sqrt(eps))) {}

  [[nodiscard]] constexpr C scale_for(C magnitude) const { return unit_scale(std::max(magnitude, root_eps)); }

  /// From half the mean of x, and half that of |x|.
  [[nodiscard]] constexpr Frame<C> frame(C half_mean, C half_magnitude) const {
    const C scale = scale_for(half_magnitude);
    return {scale, half_mean * scale * 2};
  }

  /// Unless the norm is `centred`, the pivot and the sums of deviations and of pulls are 0.
  template <class InverseRoot>
  [[nodiscard]] constexpr Normaliser<C> normaliser(Frame<C> frame, const Moments<C>& sums, bool centred,
                                                   InverseRoot inverse_root) const {
    // A true quotient, which is exact in a constant row.
    const C mean_deviation = centred ? sums.deviations / columns : 0;
    const C variance = (sums.squares - mean_deviation * sums.deviations) * inverse_columns;
    const C floor = root_eps * frame.scale;
    const C total = (variance < 0 ? 0 : variance) + floor * floor;
    // Only in a constant row can eps vanish in the frame with nothing beside it.
    const bool constant = total < std::numeric_limits<C>::min();
    const C factor = constant ? inverse_root_eps : inverse_root(total);
    const C mean = frame.pivot + mean_deviation;
    return {{frame.scale, mean},
            factor,
            (mean - frame.pivot - mean_deviation) * factor,
            sums.pulls * inverse_columns,
            (sums.pulled_deviations - mean_deviation * sums.pulls) * inverse_columns * factor,
            constant ? 1 : frame.scale};
  }
};

}  // namespace eaves
