// The split form of softmax: partials, finalize and apply.

#include <vector>

#include "cpu/engine/rows.h"
#include "problem/softmax.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Treats each of the caller's tiles as a row of its own.
template <class C>
class Partials : public MergesExponentials<C> {
  using enum SoftmaxPartialsProblem::Array;
  using Work = TileWork<C, 3>;

 public:
  /// For `tiles` tiles of `columns` each, from tile `first` on.
  Partials(const SoftmaxPartialsProblem& problem, int64_t first, int64_t tiles, int64_t columns)
      : problem_(problem), columns_(columns) {
    const PerArray<3> tile_strides{problem.tile * problem.x_column_stride, problem.peak_tile_stride,
                                   problem.total_tile_stride};
    for (int array = 0; array < 3; ++array) start_[array] = first * tile_strides[array];
    const int inner = problem.rows.rank - 1;
    const bool tiles_innermost = tiles >= std::min<int64_t>(8, problem.rows.inner_size()) &&
                                 (problem.rows.inner_size() == 1 ||
                                  std::abs(tile_strides[kX]) <= std::abs(problem.rows.inner_stride(kX)));
    for (int axis = 0; axis <= inner; ++axis) {
      if (axis == inner && !tiles_innermost) push_axis(rows_, tiles, tile_strides);
      push_axis(rows_, problem.rows.size[axis], strides_of(problem.rows, axis));
    }
    if (tiles_innermost) push_axis(rows_, tiles, tile_strides);
    x_strides_ = {rows_.inner_stride(kX), problem.x_column_stride};
  }

  void run() const { RowEngine(RowTiling<C, 3>(rows_, columns_, {x_strides_}), *this, false).run(); }

  void measure(Work& work, Statistics<C> statistics) const {
    const Input x = advance(problem_.x, start_[kX] + work.offsets[kX]);
    C* values = work.values.data();
    work.tile.read(x, x_strides_, values);
    work.tile.template reduce<Peak, 4>(statistics.peak,
                                       [values, scale = static_cast<C>(problem_.scale)](auto spot) {
                                         const Vec<C> score = hn::Mul(spot.get(values), splat(scale));
                                         spot.set(values, score);
                                         return score;
                                       });
    C* shift = work.others.data();
    find_shifts(statistics.peak, shift, work.tile.extent.rows);
    work.tile.template reduce<Sum, 1>(statistics.total, [=, next = work.next_tile(x, x_strides_)](auto spot) {
      spot.fetch(next);
      return exp_of_shifted(spot.get(values), spot.of_row(shift));
    });
  }

  void conclude(const Work& work, Statistics<C> statistics) const {
    C* peaks = static_cast<C*>(problem_.peak) + start_[kPeak] + work.offsets[kPeak];
    C* totals = static_cast<C*>(problem_.total) + start_[kTotal] + work.offsets[kTotal];
    for (int64_t row = 0; row < work.tile.extent.rows; ++row) {
      // A NaN must show in the peak, or a tile that is otherwise hidden would lose it.
      const C total = statistics.total[row];
      peaks[row * rows_.inner_stride(kPeak)] = std::isnan(total) ? total : statistics.peak[row];
      totals[row * rows_.inner_stride(kTotal)] = std::isinf(total) ? kNan<C> : total;
    }
  }

  void write(Work& /*work*/, Statistics<C> /*statistics*/, bool /*measured*/) const {}

 private:
  const SoftmaxPartialsProblem& problem_;
  int64_t columns_;
  Axes<3> rows_;
  PerArray<3> start_{};
  Strides x_strides_{};
};

/// The caller's tiles are the columns here.
template <class C>
class Finalize : public MergesExponentials<C> {
  using enum SoftmaxFinalizeProblem::Array;
  using Work = TileWork<C, 4>;

 public:
  explicit Finalize(const SoftmaxFinalizeProblem& problem)
      : problem_(problem),
        peak_strides_{problem.rows.inner_stride(kPeak), problem.peak_tile_stride},
        total_strides_{problem.rows.inner_stride(kTotal), problem.total_tile_stride} {}

  void run() const {
    RowEngine(RowTiling<C, 4>(problem_.rows, std::max<int64_t>(problem_.tiles, 1), {peak_strides_}), *this,
              false)
        .run();
  }

  void measure(Work& work, Statistics<C> statistics) const {
    if (problem_.tiles == 0) {
      this->clear(statistics, work.tile.extent.rows);
      return;
    }
    const Input peak = advance(problem_.peak, work.offsets[kPeak]);
    const Input total = advance(problem_.total, work.offsets[kTotal]);
    C* peaks = work.values.data();
    C* totals = work.others.data();
    work.tile.read(peak, peak_strides_, peaks);
    work.tile.read(total, total_strides_, totals);
    work.tile.template reduce<PeakOrNan, 1>(statistics.peak, [=](auto spot) { return spot.get(peaks); });
    const Upcoming next_peaks = work.next_tile(peak, peak_strides_);
    const Upcoming next_totals = work.next_tile(total, total_strides_);
    work.tile.template reduce<Sum, 1>(statistics.total, [=, top = statistics.peak](auto spot) {
      spot.fetch(next_peaks);
      spot.fetch(next_totals);
      const Vec<C> own = spot.get(peaks);
      const Vec<C> term = hn::Mul(exp(hn::Sub(own, spot.of_row(top))), spot.get(totals));
      return hn::IfThenZeroElse(hn::Eq(own, splat(-kInfinity<C>)), term);
    });
  }

  void conclude(const Work& work, Statistics<C> statistics) const {
    const int64_t rows = work.tile.extent.rows;
    for (int64_t i = 0; i < rows; i += kLanes<C>) {
      const auto hidden = hn::Eq(load<C>(statistics.peak + i), splat(-kInfinity<C>));
      store(hn::IfThenZeroElse(hidden, hn::Div(splat<C>(1), load<C>(statistics.total + i))),
            statistics.total + i);
    }
    narrow(statistics.peak, advance(problem_.out_peak, work.offsets[kOutPeak]),
           problem_.rows.inner_stride(kOutPeak), rows);
    narrow(statistics.total, advance(problem_.out_inverse, work.offsets[kOutInverse]),
           problem_.rows.inner_stride(kOutInverse), rows);
  }

  void write(Work& /*work*/, Statistics<C> /*statistics*/, bool /*measured*/) const {}

 private:
  const SoftmaxFinalizeProblem& problem_;
  Strides peak_strides_;
  Strides total_strides_;
};

template <class C>
void apply(const SoftmaxApplyProblem& problem) {
  using enum SoftmaxApplyProblem::Array;
  const Axes<4>& rows = problem.rows;
  const Strides x_strides{rows.inner_stride(kX), problem.x_column_stride};
  const Strides out_strides{rows.inner_stride(kOut), problem.out_column_stride};
  RowTiling<C, 4>(rows, problem.columns, {x_strides, out_strides})
      .for_each_tile([&](TileWork<C, 4>& work, int64_t /*batch*/) {
        const Tile<C>& tile = work.tile;
        alignas(kLineBytes) C peaks[kMostTileRows];
        alignas(kLineBytes) C inverses[kMostTileRows];
        widen(advance(problem.peak, work.offsets[kPeak]), rows.inner_stride(kPeak), tile.extent.rows, peaks);
        widen(advance(problem.inverse, work.offsets[kInverse]), rows.inner_stride(kInverse), tile.extent.rows,
              inverses);
        const Input x = advance(problem.x, work.offsets[kX]);
        const Output out = advance(problem.out, work.offsets[kOut]);
        C* values = work.values.data();
        tile.read(x, x_strides, values);
        const Upcoming next = work.next_tile(x, x_strides);
        const Upcoming results = tile.upcoming(as_input(out), out_strides);
        tile.for_each([=, peak = &peaks[0], inverse = &inverses[0],
                       scale = static_cast<C>(problem.scale)](auto spot) {
          spot.fetch(next);
          spot.fetch(results);
          const Vec<C> exponential = exp(hn::Sub(hn::Mul(spot.get(values), splat(scale)), spot.of_row(peak)));
          const auto hidden = hn::Eq(spot.of_row(peak), splat(-kInfinity<C>));
          spot.set(values, hn::IfThenZeroElse(hidden, hn::Mul(exponential, spot.of_row(inverse))));
        });
        tile.write(values, out, out_strides);
      });
}

/// One group, as a problem of its own.
SoftmaxFinalizeProblem group_of(const SoftmaxGroupedProblem& problem, int64_t group) {
  const auto start = [&](const SoftmaxGroupedProblem::Flat& flat) {
    return advance(flat.array, index_at(flat.offsets, group * flat.offsets_stride) * flat.stride);
  };
  const int64_t rows = index_at(problem.sizes, group * problem.sizes_stride[0]);
  const int64_t columns = index_at(problem.sizes, group * problem.sizes_stride[0] + problem.sizes_stride[1]);
  SoftmaxFinalizeProblem single{};
  if (rows <= 0 || columns <= 0) return single;
  single.out_peak = start(problem.peak);
  single.out_inverse = start(problem.total);
  single.peak = as_input(single.out_peak);
  single.total = as_input(single.out_inverse);
  single.tiles = (columns - 1) / problem.tile + 1;
  single.peak_tile_stride = rows * problem.peak.stride;
  single.total_tile_stride = rows * problem.total.stride;
  push_axis(single.rows, rows,
            {problem.peak.stride, problem.total.stride, problem.peak.stride, problem.total.stride});
  return single;
}

}  // namespace

void run(const SoftmaxPartialsProblem& problem) {
  with_compute_type(problem.x.type, [&]<class C>(std::type_identity<C>) {
    const int64_t whole = problem.columns / problem.tile;
    const int64_t rest = problem.columns % problem.tile;
    Partials<C>(problem, 0, whole, problem.tile).run();
    if (rest > 0) Partials<C>(problem, whole, 1, rest).run();
  });
}

void run(const SoftmaxFinalizeProblem& problem) {
  with_compute_type(problem.peak.type, [&]<class C>(std::type_identity<C>) { Finalize<C>(problem).run(); });
}

void run(const SoftmaxApplyProblem& problem) {
  with_compute_type(compute_type(problem.x.type, problem.peak.type, problem.inverse.type, problem.out.type),
                    [&]<class C>(std::type_identity<C>) { apply<C>(problem); });
}

void run(const SoftmaxGroupedProblem& problem) {
  // A large group is spread over the threads by itself; the small ones are dealt out whole.
  constexpr int64_t kValueCost = 12;
  std::vector<int64_t> small;
  int64_t small_cost = 0;
  for (int64_t group = 0; group < problem.groups; ++group) {
    const SoftmaxFinalizeProblem single = group_of(problem, group);
    if (single.tiles == 0) continue;
    const int64_t cost = single.tiles * single.rows.count() * kValueCost;
    if (cost >= kParallelBytes) {
      EAVES_TARGET::run(single);
    } else {
      small.push_back(group);
      small_cost += cost;
    }
  }
  if (small.empty()) return;
  parallel_for(std::ssize(small), divide_up(small_cost, std::ssize(small)), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) EAVES_TARGET::run(group_of(problem, small[i]));
  });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
