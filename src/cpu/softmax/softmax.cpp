// softmax and its logarithms.

#include "problem/softmax.h"

#include <cmath>

#include "cpu/engine/rows.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

template <class C>
class Softmax : public MergesExponentials<C> {
  using enum SoftmaxProblem::Array;
  using Work = TileWork<C, 5>;

 public:
  explicit Softmax(const SoftmaxProblem& problem)
      : problem_(problem),
        x_strides_{problem.rows.inner_stride(kX), problem.x_column_stride},
        out_strides_{problem.rows.inner_stride(kOut), problem.out_column_stride},
        mask_strides_{problem.rows.inner_stride(kMask), problem.scoring.mask_column_stride} {}

  void run() const {
    const RowTiling<C, 5> tiling(problem_.rows, std::max<int64_t>(problem_.columns, 1),
                                 {x_strides_, out_strides_, mask_strides_});
    RowEngine(tiling, *this, problem_.form != SoftmaxForm::logsumexp).run();
  }

  [[nodiscard]] bool keeps() const { return problem_.form == SoftmaxForm::softmax; }

  void measure(Work& work, Statistics<C> statistics) const {
    if (problem_.columns == 0) {
      this->clear(statistics, work.tile.extent.rows);
      return;
    }
    const bool reads_once = work.step.columns == 0 || work.kept != nullptr;
    exponentiate(work, statistics, reads_once && problem_.form != SoftmaxForm::logsumexp);
    if (work.kept != nullptr)
      std::copy_n(statistics.peak, round_up(work.tile.extent.rows, kLanes<C>), kept_peaks(work));
  }

  /// Turns the peak into a shift, and the total into a factor or its logarithm.
  void conclude(const Work& work, Statistics<C> statistics) const {
    const int64_t rows = work.tile.extent.rows;
    find_shifts(statistics.peak, statistics.peak, rows);
    if (problem_.form == SoftmaxForm::softmax) {
      for (int64_t i = 0; i < rows; i += kLanes<C>)
        store(inverse_of(load<C>(statistics.total + i)), statistics.total + i);
    } else if (problem_.form == SoftmaxForm::log_softmax) {
      for (C* total = statistics.total; total < statistics.total + rows; ++total) {
        if (*total != 0) *total = *total == kInfinity<C> ? kNan<C> : std::log(*total);
      }
    } else {
      for (int64_t i = 0; i < rows; ++i) statistics.peak[i] += std::log(statistics.total[i]);
      narrow(statistics.peak, out_of(work), out_strides_.row, rows);
    }
  }

  void write(Work& work, Statistics<C> statistics, bool measured) const {
    C* values = work.values.data();
    const auto [shift, total] = statistics;
    const auto write_terms = [&](const auto& term) {
      work.tile.write_terms(term, values, out_of(work), out_strides_);
    };
    if (problem_.form == SoftmaxForm::log_softmax) {
      if (!measured) pad(work, score(work, nullptr), values, -kInfinity<C>);
      write_terms([values, shift = shift, total = total](auto spot) {
        return hn::Sub(hn::Sub(spot.get(values), spot.of_row(shift)), spot.of_row(total));
      });
    } else {
      alignas(kLineBytes) C factors[kMostTileRows];
      if (!measured) find_factors(work, statistics, factors);
      write_terms([from = exponentials(work), factor = measured ? total : &factors[0]](auto spot) {
        return hn::Mul(spot.get(from), spot.of_row(factor));
      });
    }
  }

 private:
  [[nodiscard]] Input x_of(const Work& work) const { return advance(problem_.x, work.offsets[kX]); }
  [[nodiscard]] Output out_of(const Work& work) const { return advance(problem_.out, work.offsets[kOut]); }
  [[nodiscard]] Upcoming upcoming_out(const Work& work) const {
    return work.tile.upcoming(as_input(out_of(work)), out_strides_);
  }

  static C* exponentials(const Work& work) { return work.kept != nullptr ? work.kept : work.values.data(); }
  static C* kept_peaks(const Work& work) { return work.kept + work.tile.lines().rows * work.tile.pitch; }

  /// Leaves exponentials for softmax, which are relative to the tile's own peaks, and scores for its logarithm.
  HWY_NOINLINE void exponentiate(Work& work, Statistics<C> statistics, bool fetches_out) const {
    const Tile<C> seen = score(work, statistics.peak);
    alignas(kLineBytes) C shifts[kMostTileRows];
    find_shifts(statistics.peak, shifts, seen.extent.rows);
    const Upcoming next = work.next_tile(x_of(work), x_strides_);
    const Upcoming out = fetches_out ? upcoming_out(work) : next;
    C* to = exponentials(work);
    seen.template reduce<Sum, 1>(
        statistics.total, [=, values = work.values.data(), shift = &shifts[0], stores = keeps()](auto spot) {
          spot.fetch(next);
          spot.fetch(out);
          const Vec<C> exponential = exp_of_shifted(spot.get(values), spot.of_row(shift));
          if (stores) spot.set(to, exponential);
          return exponential;
        });
    if (fetches_out) pad(work, seen, to, keeps() ? 0 : -kInfinity<C>);
  }

  /// For the exponentials of one of a row's several tiles. If they were not kept they are made again, to the
  /// bit.
  void find_factors(Work& work, Statistics<C> row, C* factors) const {
    const int64_t rows = work.tile.extent.rows;
    const StatisticsBuffer<C> again(work.kept != nullptr ? 0 : 1, rows);
    if (work.kept == nullptr) exponentiate(work, again[0], true);
    const C* peaks = work.kept != nullptr ? kept_peaks(work) : again[0].peak;
    for (int64_t i = 0; i < rows; i += kLanes<C>)
      store(hn::Mul(exp_of_shifted(load<C>(peaks + i), load<C>(row.peak + i)), load<C>(row.total + i)),
            factors + i);
  }

  /// How many of the tile's columns a row sees.
  [[nodiscard]] int64_t visible(const Work& work, int64_t row) const {
    const Scoring& scoring = problem_.scoring;
    const auto offset = [&](int array) {
      return work.offsets[array] + row * problem_.rows.inner_stride(array);
    };
    int64_t end = problem_.columns;
    if (scoring.causal) end = std::min(end, offset(kCausalRow) + scoring.causal_offset);
    if (scoring.lengths.data != nullptr) end = std::min(end, index_at(scoring.lengths, offset(kLengths)));
    const int64_t first = work.tile.first_column;
    return std::clamp(end, first, first + work.tile.extent.columns) - first;
  }

  /// Fills the buffer with scores, and `peaks`, if given, with each row's largest. Returns the part of
  /// the tile that was filled: no row sees beyond it.
  HWY_NOINLINE Tile<C> score(Work& work, C* peaks) const {
    const Scoring& scoring = problem_.scoring;
    const bool hides = scoring.causal || scoring.lengths.data != nullptr;
    Tile<C> seen = work.tile;
    if (hides) {
      seen.extent.columns = 1;
      for (int64_t row = 0; row < seen.extent.rows; ++row)
        seen.extent.columns = std::max(seen.extent.columns, visible(work, row));
    }
    C* values = work.values.data();
    seen.read(x_of(work), x_strides_, values);
    const auto scale = static_cast<C>(scoring.scale);
    if (scoring.mask.data != nullptr) {
      const C* masks = work.others.read_once(seen, advance(scoring.mask, work.offsets[kMask]), mask_strides_);
      seen.for_each([=](auto spot) {
        const Vec<C> mask = spot.get(masks);
        const Vec<C> sum = hn::MulAdd(spot.get(values), splat(scale), mask);
        spot.set(values, hn::IfThenElse(hn::Eq(mask, splat(-kInfinity<C>)), mask, sum));
      });
    } else if (scale != 1) {
      seen.for_each([=](auto spot) { spot.set(values, hn::Mul(spot.get(values), splat(scale))); });
    }
    for (int64_t row = 0; hides && row < seen.extent.rows; ++row)
      seen.fill_from(row, visible(work, row), values, -kInfinity<C>);
    if (peaks != nullptr) seen.template reduce<Peak, 4>(peaks, [=](auto spot) { return spot.get(values); });
    return seen;
  }

  static void pad(const Work& work, const Tile<C>& seen, C* values, C value) {
    if (seen.extent.columns == work.tile.extent.columns) return;
    for (int64_t row = 0; row < seen.extent.rows; ++row)
      work.tile.fill_from(row, seen.extent.columns, values, value);
  }

  const SoftmaxProblem& problem_;
  Strides x_strides_;
  Strides out_strides_;
  Strides mask_strides_;
};

}  // namespace

void run(const SoftmaxProblem& problem) {
  with_compute_type(compute_type(problem.x.type, problem.out.type),
                    [&]<class C>(std::type_identity<C>) { Softmax<C>(problem).run(); });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
