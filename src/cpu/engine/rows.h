#pragma once

// The engine of the operations that reduce each row to statistics and may then rewrite it. A kernel has
//   measure(work, statistics)            the statistics of a tile's rows,
//   merge(into, from, rows)              those of two stretches together,
//   conclude(work, statistics)           once per row, with the final ones, and
//   write(work, statistics, measured)    a tile's output; if `measured`, the buffers are as measure left them.
// Rows that fit one tile are read once, and longer ones twice. For rows of unit stride, the tiles and the order
// of every sum follow from the row's length alone, which makes a kernel batch invariant.
// A kernel whose keeps() is true is given room for each tile of a row that is not too long, to spare work in
// write. column_sums.h adds sums over the rows.

#include "cpu/engine/pairwise.h"
#include "cpu/engine/tile.h"
#include "cpu/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// Values for each row of a tile. Most kernels have two; one that declares kStatistics numbers its own.
template <class C>
struct Statistics {
  C* peak;
  C* total;

  C* operator[](int value) const { return peak + value * (total - peak); }
};

/// Statistics for several tiles, zeroed so that the lanes past the last row stay harmless.
template <class C>
class StatisticsBuffer {
 public:
  StatisticsBuffer(int64_t count, int64_t rows, int values = 2)
      : pitch_(round_up(rows, kLineBytes / kBytes<C>)), step_(values * pitch_), buffer_(count * step_) {
    fill<C>(buffer_.data(), count * step_, 0);
  }

  Statistics<C> operator[](int64_t i) const {
    return {buffer_.data() + i * step_, buffer_.data() + i * step_ + pitch_};
  }

 private:
  int64_t pitch_;
  int64_t step_;
  Buffer<C> buffer_;
};

/// A thread's current tile, the offsets of its first row, and its buffers.
template <class C, int Arrays>
struct TileWork {
  Tile<C> tile;
  PerArray<Arrays> offsets;
  /// From this tile to the next, which is further along the row or on the next rows.
  Extent step;
  TileBuffer<C> values;
  TileBuffer<C> others;
  /// For arrays that all rows share. They have room only if the tiling was asked for them.
  TileBuffer<C> weights;
  TileBuffer<C> biases;
  /// Room that the tile has to itself until it is written, for a buffer's worth and then a value per row. Or
  /// null.
  C* kept = nullptr;

  [[nodiscard]] Upcoming next_tile(Input rows, Strides strides) const {
    return tile.upcoming(advance(rows, step.rows * strides.row + step.columns * strides.column), strides);
  }
};

/// How rows of some length are cut into batches of rows, and those into tiles.
template <class C, int Arrays>
class RowTiling {
 public:
  /// `columns` is at least 1. Of the `matrices`, the main one is first. The kernel uses so many of TileWork's
  /// `buffers`.
  RowTiling(const Axes<Arrays>& rows, int64_t columns, std::initializer_list<Strides> matrices, int buffers = 2)
      : batches_(rows), run_(rows.inner_size()), columns_(columns), buffers_(buffers) {
    // A tile of 8 KiB stays in L1 with its neighbours. One of 128 KiB, in L2, still beats reading twice.
    constexpr int64_t kSmall = (8 << 10) / kBytes<C>;
    constexpr int64_t kLarge = (128 << 10) / kBytes<C>;
    constexpr int64_t kRowsAcross = 64;
    // The direction sets the order of a sum, so for rows of unit stride it follows their length alone.
    across_ = matrices.begin()->transposed() ? run_ >= kLanes<C> / 2 : columns < 2 * kLanes<C>;
    if (across_) {
      shape_.rows =
          std::min(run_, std::clamp(kSmall / columns / kRowsAcross * kRowsAcross, kRowsAcross, kMostTileRows));
      pitch_ = round_up(shape_.rows, kLanes<C>);
      shape_.columns =
          columns <= std::min<int64_t>(kLarge / pitch_, 512) ? columns : std::min(columns, 2 * kSmall / pitch_);
    } else {
      shape_.columns = columns <= kLarge ? columns : kSmall;
      pitch_ = round_up(shape_.columns, kLanes<C>);
      // With fewer rows, a transposed matrix would use little of each line that it fetches.
      const int64_t least_rows = std::ranges::any_of(matrices, &Strides::transposed)
                                     ? std::clamp<int64_t>(4 * kLarge / pitch_, 16, 32)
                                     : 1;
      shape_.rows = std::min(run_, std::clamp(kSmall / pitch_, least_rows, kMostTileRows));
    }
    cut_into_blocks(batches_, batches_.rank - 1, shape_.rows);
  }

  [[nodiscard]] int64_t batches() const { return batches_.count(); }
  [[nodiscard]] int64_t tiles_per_batch() const { return divide_up(columns_, shape_.columns); }
  [[nodiscard]] int64_t rows() const { return shape_.rows; }
  [[nodiscard]] int64_t columns() const { return shape_.columns; }
  /// The traffic that takes as long as a tile's arithmetic.
  [[nodiscard]] int64_t tile_cost() const { return 3 * kBytes<C> * shape_.rows * shape_.columns; }

  /// The elements of a buffer.
  [[nodiscard]] int64_t size() const { return pitch_ * (across_ ? shape_.columns : shape_.rows); }

  [[nodiscard]] TileWork<C, Arrays> make_work() const {
    const int64_t count = size();
    const Extent step = shape_.columns < columns_ ? Extent{0, shape_.columns} : Extent{shape_.rows, 0};
    return {{shape_, 0, across_, pitch_},
            {},
            step,
            TileBuffer<C>(count),
            TileBuffer<C>(count),
            TileBuffer<C>(buffers_ > 2 ? count : 0),
            TileBuffer<C>(buffers_ > 3 ? count : 0)};
  }

  [[nodiscard]] Cursor<Arrays> cursor(int64_t batch) const { return {batches_, batch}; }

  void aim(TileWork<C, Arrays>& work, const Cursor<Arrays>& batch, int64_t tile) const {
    work.offsets = batch.offsets();
    work.tile.first_column = tile * shape_.columns;
    work.tile.extent = {std::min(shape_.rows, run_ - batch.index(batches_.rank - 1) * shape_.rows),
                        std::min(shape_.columns, columns_ - work.tile.first_column)};
  }

  /// Calls body(work, batch) for every tile, in parallel.
  template <class Body>
  void for_each_tile(const Body& body) const {
    const int64_t tiles = tiles_per_batch();
    parallel_for(batches() * tiles, tile_cost(), [&](int64_t begin, int64_t end) {
      auto work = make_work();
      for (int64_t i = begin; i < end; ++i) {
        aim(work, cursor(i / tiles), i % tiles);
        body(work, i / tiles);
      }
    });
  }

 private:
  Axes<Arrays> batches_;
  int64_t run_;
  int64_t columns_;
  int buffers_;
  bool across_;
  Extent shape_{};
  int64_t pitch_;
};

/// Runs a kernel. A row's tiles are merged pairwise. Threads that share a row take whole subtrees, its
/// segments.
template <class C, int Arrays, class Kernel>
class RowEngine {
 public:
  RowEngine(const RowTiling<C, Arrays>& tiling, const Kernel& kernel, bool writes)
      : tiling_(tiling),
        kernel_(kernel),
        writes_(writes),
        tiles_(tiling.tiles_per_batch()),
        segment_(std::max<int64_t>(4, int64_t{1} << pairwise_slots((tiles_ - 1) / 64))),
        segments_(divide_up(tiles_, segment_)) {}

  void run() const {
    if (segments_ > 1 && tiling_.batches() < 4 * int64_t{thread_count()} - 3) {
      share_each_batch();
    } else {
      parallel_for(tiling_.batches(), tiles_ * tiling_.tile_cost(),
                   [&](int64_t begin, int64_t end) { take_batches(begin, end); });
    }
  }

 protected:
  using Work = TileWork<C, Arrays>;

  [[nodiscard]] StatisticsBuffer<C> make_statistics(int64_t count) const {
    if constexpr (requires { Kernel::kStatistics; }) {
      return {count, tiling_.rows(), Kernel::kStatistics};
    } else {
      return {count, tiling_.rows()};
    }
  }

  [[nodiscard]] int64_t kept_size() const {
    return tiling_.size() + round_up(tiling_.rows(), kLineBytes / kBytes<C>);
  }

  [[nodiscard]] bool keeps_tiles() const {
    // A core's share of the last cache, on most CPUs.
    constexpr int64_t kMostBytes = 2 << 20;
    if constexpr (requires { kernel_.keeps(); }) {
      return kernel_.keeps() && tiles_ > 1 && tiles_ * kept_size() * kBytes<C> <= kMostBytes;
    } else {
      return false;
    }
  }

  /// Slot 0 of the pairwise sum is `result`, and the others are in `slots`.
  HWY_NOINLINE void measure_tiles(Work& work, const Cursor<Arrays>& batch, int64_t tile, int64_t end,
                                  Statistics<C> result, const StatisticsBuffer<C>& slots) const {
    const auto slot = [&](int i) { return i == 0 ? result : slots[i]; };
    sum_pairwise(
        [&](int i) {
          tiling_.aim(work, batch, tile);
          kernel_.measure(work, slot(i));
          if (work.kept != nullptr) work.kept += kept_size();
          return ++tile < end;
        },
        [&](int into, int from) { kernel_.merge(slot(into), slot(from), work.tile.extent.rows); });
  }

  void take_batches(int64_t begin, int64_t end) const {
    Work work = tiling_.make_work();
    const StatisticsBuffer<C> statistics = make_statistics(pairwise_slots(tiles_));
    const bool keeps = keeps_tiles();
    const Buffer<C> kept(keeps ? tiles_ * kept_size() : 0);
    for (Cursor<Arrays> batch = tiling_.cursor(begin); begin < end; ++begin, batch.step()) {
      if (keeps) work.kept = kept.data();
      measure_tiles(work, batch, 0, tiles_, statistics[0], statistics);
      kernel_.conclude(work, statistics[0]);
      for (int64_t tile = 0; writes_ && tile < tiles_; ++tile) {
        tiling_.aim(work, batch, tile);
        if (keeps) work.kept = kept.data() + tile * kept_size();
        kernel_.write(work, statistics[0], tiles_ == 1);
      }
    }
  }

  /// Takes statistics for every segment, and leaves each batch's conclusion in its first.
  void measure_all(const StatisticsBuffer<C>& statistics) const {
    parallel_for(tiling_.batches() * segments_, segment_ * tiling_.tile_cost(),
                 [&](int64_t begin, int64_t end) {
                   Work work = tiling_.make_work();
                   const StatisticsBuffer<C> slots = make_statistics(pairwise_slots(segment_));
                   for (int64_t i = begin; i < end; ++i) {
                     const int64_t tile = i % segments_ * segment_;
                     measure_tiles(work, tiling_.cursor(i / segments_), tile, std::min(tiles_, tile + segment_),
                                   statistics[i], slots);
                   }
                 });
    Work work = tiling_.make_work();
    for (int64_t batch = 0; batch < tiling_.batches(); ++batch) {
      const int64_t first = batch * segments_;
      tiling_.aim(work, tiling_.cursor(batch), 0);
      join_pairwise(segments_, [&](int64_t into, int64_t from) {
        kernel_.merge(statistics[first + into], statistics[first + from], work.tile.extent.rows);
      });
      kernel_.conclude(work, statistics[first]);
    }
  }

  void share_each_batch() const {
    const StatisticsBuffer<C> statistics = make_statistics(tiling_.batches() * segments_);
    measure_all(statistics);
    if (!writes_) return;
    tiling_.for_each_tile(
        [&](Work& own, int64_t batch) { kernel_.write(own, statistics[batch * segments_], false); });
  }

  const RowTiling<C, Arrays>& tiling_;
  const Kernel& kernel_;
  bool writes_;
  int64_t tiles_;
  int64_t segment_;
  int64_t segments_;
};

/// The merge of kernels whose only statistic is a sum.
template <class C>
struct MergesSums {
  static void merge(Statistics<C> into, Statistics<C> from, int64_t rows) {
    add_to(into.total, from.total, rows);
  }
};

/// The merge of peaks and of totals of exp(score - shift_for(peak)).
template <class C>
struct MergesExponentials {
  /// The statistics of no scores at all.
  static void clear(Statistics<C> statistics, int64_t rows) {
    fill(statistics.peak, rows, -kInfinity<C>);
    fill<C>(statistics.total, rows, 0);
  }

  static HWY_NOINLINE void merge(Statistics<C> into, Statistics<C> from, int64_t rows) {
    for (int64_t i = 0; i < rows; i += kLanes<C>) {
      const Vec<C> peak = max_or_nan(load<C>(into.peak + i), load<C>(from.peak + i));
      Vec<C> total = splat<C>(0);
      for (const Statistics<C>& part : {into, from}) {
        total =
            hn::MulAdd(exp(hn::Sub(load<C>(part.peak + i), shift_for(peak))), load<C>(part.total + i), total);
      }
      store(peak, into.peak + i);
      store(total, into.total + i);
    }
  }
};

/// One over a total: 0 for a row with nothing visible, and NaN for one that holds +inf.
template <class V>
HWY_API V inverse_of(V total) {
  using C = hn::TFromV<V>;
  const V inverse = hn::IfThenZeroElse(hn::Eq(total, splat<C>(0)), hn::Div(splat<C>(1), total));
  return hn::IfThenElse(hn::Eq(total, splat(kInfinity<C>)), splat(kNan<C>), inverse);
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
