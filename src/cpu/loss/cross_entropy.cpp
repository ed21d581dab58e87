#include <cmath>

#include "cpu/engine/rows.h"
#include "cpu/simd/tanh.h"
#include "problem/loss.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

template <class C>
class CrossEntropy {
  using enum CrossEntropyProblem::Array;
  using Work = TileWork<C, 5>;
  /// After the peak and the total. conclude() puts the row's weight, alpha times its scale, in the last.
  enum Statistic : std::uint8_t { kMean = 2, kTargetScore, kWeight = kTargetScore };

 public:
  static constexpr int kStatistics = 4;

  explicit CrossEntropy(const CrossEntropyProblem& problem)
      : problem_(problem),
        cap_(static_cast<C>(problem.softcap)),
        smoothing_(static_cast<C>(problem.smoothing)),
        inverse_columns_(static_cast<C>(1 / static_cast<double>(problem.columns))) {}

  void run() const {
    RowEngine(RowTiling<C, 5>(problem_.rows, problem_.columns, {strides(kLogits), strides(kGradient)}), *this,
              problem_.gradient != nullptr)
        .run();
  }

  /// Leaves exponentials in `values`, and with a cap the logits in `others`.
  void measure(Work& work, Statistics<C> statistics) const {
    const Tile<C>& tile = work.tile;
    C* values = score(work);
    for (int64_t row = 0; row < tile.extent.rows; ++row) {
      const C* hit = target_in(work, row);
      statistics[kTargetScore][row] = hit != nullptr ? *hit : 0;
    }
    tile.template reduce<Peak, 4>(statistics.peak, [=](auto spot) { return spot.get(values); });
    alignas(kLineBytes) C shifts[kMostTileRows];
    find_shifts(statistics.peak, shifts, tile.extent.rows);
    if (smoothing_ > 0) sum_shares(tile, values, shifts, statistics[kMean]);
    const Upcoming next = work.next_tile(logits_of(work), strides(kLogits));
    tile.template reduce<Sum, 1>(statistics.total, [=, shift = &shifts[0]](auto spot) {
      spot.fetch(next);
      const Vec<C> exponential = exp_of_shifted(spot.get(values), spot.of_row(shift));
      spot.set(values, exponential);
      return exponential;
    });
  }

  static void merge(Statistics<C> into, Statistics<C> from, int64_t rows) {
    MergesExponentials<C>::merge(into, from, rows);
    for (const int sum : {kMean, kTargetScore}) add_to(into[sum], from[sum], rows);
  }

  /// Writes the loss. The gradient is then exp(score - peak) * total - mean, away from the target.
  void conclude(const Work& work, Statistics<C> statistics) const {
    for (int64_t row = 0; row < work.tile.extent.rows; ++row) {
      const C peak = statistics.peak[row];
      const C total = std::isfinite(peak) ? statistics.total[row] : kNan<C>;
      C gap = peak - statistics[kTargetScore][row];
      if (smoothing_ > 0) gap = smoothing_ * (peak - statistics[kMean][row]) + (1 - smoothing_) * gap;
      static_cast<C*>(problem_.loss)[offset(work, kLoss, row)] =
          is_ignored(work, row) ? 0 : gap + std::log(total);
      C weight = value_of<C>(problem_.alpha);
      if (problem_.row_scale != nullptr)
        weight *= static_cast<const C*>(problem_.row_scale)[offset(work, kRowScale, row)];
      statistics.total[row] = weight / total;
      statistics[kMean][row] = weight * (smoothing_ * inverse_columns_);
      statistics[kWeight][row] = weight;
    }
  }

  void write(Work& work, Statistics<C> statistics, bool measured) const {
    const Tile<C>& tile = work.tile;
    C* values = measured ? work.values.data() : score(work);
    const Output gradient = advance(Output{problem_.gradient, problem_.logits.type}, work.offsets[kGradient]);
    const Upcoming out = tile.upcoming(as_input(gradient), strides(kGradient));
    const Upcoming next = work.next_tile(logits_of(work), strides(kLogits));
    tile.for_each([=, peak = statistics.peak, factor = statistics.total, share = statistics[kMean]](auto spot) {
      spot.fetch(out);
      spot.fetch(next);
      const Vec<C> exponential =
          measured ? spot.get(values) : exp_of_shifted(spot.get(values), spot.of_row(peak));
      spot.set(values, hn::MulSub(exponential, spot.of_row(factor), spot.of_row(share)));
    });
    for (int64_t row = 0; row < tile.extent.rows; ++row) {
      if (C* hit = target_in(work, row)) *hit -= statistics[kWeight][row] * (1 - smoothing_);
    }
    if (cap_ > 0) {
      // 1 - tanh^2 would cancel far from zero.
      tile.for_each([values, logits = work.others.data(), rate = -2 / cap_](auto spot) {
        const Vec<C> small = exp(hn::Mul(hn::Abs(spot.get(logits)), splat(rate)));
        const Vec<C> middle = hn::MulAdd(small, splat<C>(0.5), splat<C>(0.5));
        spot.set(values, hn::Mul(spot.get(values), hn::Div(small, hn::Mul(middle, middle))));
      });
    }
    for (int64_t row = 0; row < tile.extent.rows; ++row) {
      if (is_ignored(work, row)) tile.fill_from(row, 0, values, 0);
    }
    tile.write(values, gradient, strides(kGradient));
  }

 private:
  [[nodiscard]] Strides strides(int array) const {
    return {problem_.rows.inner_stride(array), problem_.column_stride[array]};
  }
  [[nodiscard]] int64_t offset(const Work& work, int array, int64_t row) const {
    return work.offsets[array] + row * problem_.rows.inner_stride(array);
  }
  [[nodiscard]] Input logits_of(const Work& work) const {
    return advance(problem_.logits, work.offsets[kLogits]);
  }
  [[nodiscard]] int64_t target_of(const Work& work, int64_t row) const {
    return index_at(problem_.targets, offset(work, kTargets, row));
  }
  [[nodiscard]] bool is_ignored(const Work& work, int64_t row) const {
    return target_of(work, row) == problem_.ignore_index;
  }

  /// A row's target in the tile's values, or null if it is not in this tile.
  [[nodiscard]] C* target_in(const Work& work, int64_t row) const {
    const int64_t target = target_of(work, row);
    const int64_t first = work.tile.first_column;
    if (target < first || target >= first + work.tile.extent.columns) return nullptr;
    return work.values.data() + work.tile.offset_of(row, target - first);
  }

  /// The tile's share of each row's mean. It sums distances from the peak, since many like terms round one way.
  void sum_shares(const Tile<C>& tile, const C* values, const C* shifts, C* means) const {
    tile.template reduce<Sum, 4>(means, [values, shifts, share = inverse_columns_](auto spot) {
      return hn::MulSub(spot.get(values), splat(share), hn::Mul(spot.of_row(shifts), splat(share)));
    });
    for (int64_t row = 0; row < tile.extent.rows; ++row)
      means[row] += shifts[row] * inverse_columns_ * static_cast<C>(tile.extent.columns);
  }

  /// Fills `values` with the capped logits.
  C* score(Work& work) const {
    C* values = work.values.data();
    C* logits = cap_ > 0 ? work.others.data() : values;
    work.tile.read(logits_of(work), strides(kLogits), logits);
    if (cap_ > 0) {
      work.tile.for_each(
          [values, logits, cap = cap_](auto spot) { spot.set(values, softcap(spot.get(logits), splat(cap))); });
    }
    return values;
  }

  const CrossEntropyProblem& problem_;
  C cap_;
  C smoothing_;
  C inverse_columns_;
};

}  // namespace

void run(const CrossEntropyProblem& problem) {
  with_compute_type(problem.logits.type,
                    [&]<class C>(std::type_identity<C>) { CrossEntropy<C>(problem).run(); });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
