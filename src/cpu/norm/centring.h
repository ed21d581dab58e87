#pragma once

// The statistics of layer_norm and of both backward passes. Each tile's Moments are taken in a Frame of its
// own.

#include "core/moments.h"
#include "cpu/engine/rows.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

template <class C>
class MergesMoments {
 protected:
  enum Measured : std::uint8_t { kScale, kPivot, kDeviations, kSquares, kPulls, kPulledDeviations, kCount };
  /// What conclude() puts in their places: a Normaliser.
  enum Concluded : std::uint8_t { kFactor = kDeviations, kShift, kMeanPull, kProjection, kGain };

 public:
  static constexpr int kStatistics = kCount + 1;

  MergesMoments(int64_t columns, double eps, bool centred) : constants_(columns, eps), centred_(centred) {}

  /// Both parts move to the lower scale, and to a pivot at their joint mean.
  static void merge(Statistics<C> into, Statistics<C> from, int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) {
      const C scale = std::min(into[kScale][row], from[kScale][row]);
      const auto pivot_of = [&](Statistics<C> part) { return part[kPivot][row] * (scale / part[kScale][row]); };
      const C count = into[kCount][row] + from[kCount][row];
      const C pivot = pivot_of(into) + (pivot_of(from) - pivot_of(into)) * (from[kCount][row] / count);
      Moments<C> sums{};
      for (const Statistics<C>& part : {into, from}) {
        const C ratio = scale / part[kScale][row];
        const C shift = pivot_of(part) - pivot;
        const C before = part[kDeviations][row] * ratio;
        const C after = before + part[kCount][row] * shift;
        sums.deviations += after;
        sums.squares += part[kSquares][row] * ratio * ratio + shift * (before + after);
        sums.pulls += part[kPulls][row];
        sums.pulled_deviations += part[kPulledDeviations][row] * ratio + shift * part[kPulls][row];
      }
      put(into, row, {scale, pivot, sums.deviations, sums.squares, sums.pulls, sums.pulled_deviations, count});
    }
  }

  template <class Work>
  void conclude(const Work& work, Statistics<C> statistics) const {
    for (int64_t row = 0; row < work.tile.extent.rows; ++row) {
      const auto of = [&](int value) { return statistics[value][row]; };
      const Moments<C> sums{of(kDeviations), of(kSquares), of(kPulls), of(kPulledDeviations)};
      const Normaliser<C> found =
          constants_.normaliser({of(kScale), of(kPivot)}, sums, centred_, [](C x) { return 1 / std::sqrt(x); });
      put(statistics, row,
          {found.scale, found.pivot, found.factor, found.shift, found.mean_pull, found.projection, found.gain});
    }
  }

 protected:
  void find_frames(const Tile<C>& tile, const C* x, Statistics<C> statistics, Upcoming next) const {
    const auto count = static_cast<C>(tile.extent.columns);
    tile.sum_together({statistics[kPivot], statistics[kScale]},
                      [x, next, share = 1 / (2 * count)](auto spot, Vec<C>* sums) {
                        spot.fetch(next);
                        sums[0] = hn::MulAdd(spot.get(x), splat(share), sums[0]);
                        sums[1] = hn::MulAdd(hn::Abs(spot.get(x)), splat(share), sums[1]);
                      });
    for (int64_t row = 0; row < tile.extent.rows; ++row) {
      const Frame<C> frame = constants_.frame(centred_ ? statistics[kPivot][row] : 0, statistics[kScale][row]);
      put(statistics, row, {frame.scale, frame.pivot, 0, 0, 0, 0, count});
    }
  }

  template <class Spot>
  static HWY_INLINE Vec<C> deviation(Spot spot, const C* x, Statistics<C> statistics) {
    return hn::MulSub(spot.get(x), spot.of_row(statistics[kScale]), spot.of_row(statistics[kPivot]));
  }

  template <class Spot>
  static HWY_INLINE Vec<C> normalised(Spot spot, const C* x, Statistics<C> statistics) {
    return hn::MulAdd(deviation(spot, x, statistics), spot.of_row(statistics[kFactor]),
                      spot.of_row(statistics[kShift]));
  }

 private:
  static void put(Statistics<C> statistics, int64_t row, const C (&values)[kStatistics]) {
    HWY_UNROLL(8)
    for (int value = 0; value < kStatistics; ++value) statistics[value][row] = values[value];
  }

  NormConstants<C> constants_;
  bool centred_;
};

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
