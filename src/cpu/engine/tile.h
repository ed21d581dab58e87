#pragma once

// A few rows, or a stretch of their columns, held in the compute type. Vectors run along the rows or,
// where rows are neighbours in memory or very short, across them; the arithmetic is written once for both.

#include "cpu/engine/grid.h"
#include "cpu/simd/exp.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

inline constexpr int64_t kMostTileRows = 256;
/// Along a row, a lane adds at most this many terms in turn.
inline constexpr int64_t kRowChain = 256;

struct Sum {
  static constexpr double kIdentity = 0;
  template <class V>
  static HWY_INLINE V combine(V a, V b) {
    return hn::Add(a, b);
  }
  template <class V>
  static HWY_INLINE auto of_lanes(V v) {
    return hn::ReduceSum(hn::DFromV<V>(), v);
  }
};

/// With a NaN among the terms, the result is any of them.
struct Peak {
  static constexpr double kIdentity = -kInfinity<double>;
  template <class V>
  static HWY_INLINE V combine(V a, V b) {
    return hn::Max(a, b);
  }
  template <class V>
  static HWY_INLINE auto of_lanes(V v) {
    return hn::ReduceMax(hn::DFromV<V>(), v);
  }
};

struct PeakOrNan {
  static constexpr double kIdentity = -kInfinity<double>;
  template <class V>
  static HWY_INLINE V combine(V a, V b) {
    return max_or_nan(a, b);
  }
  template <class V>
  static HWY_INLINE auto of_lanes(V v) {
    return hn::AllFalse(hn::DFromV<V>(), hn::IsNaN(v)) ? Peak::of_lanes(v) : kNan<hn::TFromV<V>>;
  }
};

/// Where a tile's counterpart in some array lies, so that a slow pass can fetch it meanwhile.
struct Upcoming {
  const std::byte* start;
  int64_t line_bytes;
  int64_t width;
};

/// One vector of a tile. A line is a row, or if `Across` a column.
template <class C, bool Across>
struct Spot {
  int64_t line;
  int64_t index;
  int64_t offset;

  [[nodiscard]] HWY_INLINE Vec<C> get(const C* values) const { return load<C>(values + offset); }
  HWY_INLINE void set(C* values, Vec<C> value) const { store(value, values + offset); }
  [[nodiscard]] HWY_INLINE Vec<C> of_row(const C* per_row) const {
    return Across ? load<C>(per_row + index) : splat(per_row[line]);
  }
  HWY_INLINE void fetch(Upcoming upcoming) const {
    prefetch_to_l2(upcoming.start + line * upcoming.line_bytes + index * upcoming.width);
  }
};

template <class C>
struct Tile {
  Extent extent;
  int64_t first_column;
  bool across;
  /// The distance between lines, in whole vectors' worth of elements.
  int64_t pitch;

  /// Lines and their length.
  [[nodiscard]] Extent lines() const { return across ? Extent{extent.columns, extent.rows} : extent; }
  [[nodiscard]] Strides by_line(Strides strides) const {
    return across ? Strides{strides.column, strides.row} : strides;
  }

  /// `rows` points at column 0 of the tile's first row, here and below.
  void read(Input rows, Strides strides, C* values) const {
    widen(advance(rows, first_column * strides.column), by_line(strides), lines(), values, pitch);
  }

  void write(const C* values, Output rows, Strides strides) const {
    narrow(values, pitch, advance(rows, first_column * strides.column), by_line(strides), lines());
  }

  /// Writes term(spot) for every vector. Rows of the usual types are spared the trip through `spare`.
  template <class Term>
  void write_terms(const Term& term, C* spare, Output rows, Strides strides) const {
    if constexpr (std::is_same_v<C, float>) {
      if (!across && strides.column == 1 && size_of(rows.type) > 1) {
        return with_type<f16, bf16, float>(rows.type, [&]<class T>(std::type_identity<T>) {
          write_along(term, static_cast<T*>(rows.data) + first_column, strides.row);
        });
      }
    }
    for_each([=](auto spot) { spot.set(spare, term(spot)); });
    write(spare, rows, strides);
  }

  [[nodiscard]] Upcoming upcoming(Input rows, Strides strides) const {
    const int64_t width = size_of(rows.type);
    const Strides along = by_line(strides);
    // Along a row, reading and writing prefetch the first stretch themselves, and then as far beyond.
    const auto* start = static_cast<const std::byte*>(advance(rows, first_column * strides.column).data);
    return {start + (across ? 0 : kPrefetchBytes), (along.column == 1 ? along.row : lines().columns) * width,
            width};
  }

  /// Sets a row from `column` to the tile's end.
  void fill_from(int64_t row, int64_t column, C* values, C value) const {
    if (across) {
      for (; column < extent.columns; ++column) values[column * pitch + row] = value;
    } else {
      for_each_vector<C>(extent.columns - column, [&](int64_t i, auto lanes) {
        store(splat(value), values + row * pitch + column + i, lanes);
      });
    }
  }

  /// Calls body(spot) for every vector.
  template <class Body>
  HWY_NOINLINE HWY_FLATTEN void for_each(const Body body) const {
    if (across) {
      visit<true>(body);
    } else {
      visit<false>(body);
    }
  }

  /// Combines term(spot) over each row. Cheap terms need several `Ways` to hide Op's latency.
  template <class Op, int Ways, class Term>
  HWY_NOINLINE HWY_FLATTEN void reduce(C* per_row, const Term term) const {
    if (across) {
      fill(per_row, extent.rows, static_cast<C>(Op::kIdentity));
      visit<true>([&](Spot<C, true> spot) {
        store(Op::combine(term(spot), spot.of_row(per_row)), per_row + spot.index);
      });
    } else if (!std::is_same_v<Op, Sum> || extent.columns <= kRowChain * Ways * kLanes<C>) {
      reduce_along<Op, Ways>(per_row, 0, extent.columns, term);
    } else {
      sum_in_spans<Ways>(per_row, term);
    }
  }

  /// Several sums over each row in one pass: terms(spot, sums) adds to a vector of each.
  template <int Count, class Terms>
  HWY_NOINLINE HWY_FLATTEN void sum_together(C* const (&per_row)[Count], const Terms terms) const {
    for (C* sums : per_row) fill<C>(sums, extent.rows, 0);
    if (across) {
      return visit<true>([&](Spot<C, true> spot) {
        Vec<C> sums[Count];
        each_of<Count>([&](int k) { sums[k] = spot.of_row(per_row[k]); });
        terms(spot, sums);
        each_of<Count>([&](int k) { store(sums[k], per_row[k] + spot.index); });
      });
    }
    const int64_t rows = extent.rows;
    const int64_t columns = extent.columns;
    const int64_t step = pitch;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < columns;) {
        const int64_t end = std::min(columns, i + kRowChain / 2 * kLanes<C>);
        const auto at = [&](int64_t column) { return Spot<C, false>{row, column, row * step + column}; };
        // Two sets of sums take vectors in turn, to hide the latency of an addition.
        Vec<C> sums[Count];
        Vec<C> others[Count];
        each_of<Count>([&](int k) { sums[k] = others[k] = splat<C>(0); });
        for (; i + 2 * kLanes<C> <= end; i += 2 * kLanes<C>) {
          terms(at(i), sums);
          terms(at(i + kLanes<C>), others);
        }
        each_of<Count>([&](int k) { sums[k] = hn::Add(sums[k], others[k]); });
        for (; i < end; i += kLanes<C>) {
          const auto real = hn::FirstN(Tag<C>(), static_cast<std::size_t>(end - i));
          each_of<Count>([&](int k) { others[k] = sums[k]; });
          terms(at(i), others);
          each_of<Count>([&](int k) { sums[k] = hn::IfThenElse(real, others[k], sums[k]); });
        }
        each_of<Count>([&](int k) { per_row[k][row] += Sum::of_lanes(sums[k]); });
      }
    }
  }

  /// Where an element lies in the tile's buffers.
  [[nodiscard]] int64_t offset_of(int64_t row, int64_t column) const {
    return across ? column * pitch + row : row * pitch + column;
  }

 private:
  template <int Count, class Body>
  static HWY_INLINE void each_of(const Body& body) {
    HWY_UNROLL(4)
    for (int k = 0; k < Count; ++k) body(k);
  }

  template <bool Across, class Body>
  HWY_INLINE void visit(const Body& body) const {
    const auto [count, length] = lines();
    const int64_t step = pitch;
    for (int64_t line = 0; line < count; ++line) {
      for (int64_t i = 0; i < length; i += kLanes<C>) body(Spot<C, Across>{line, i, line * step + i});
    }
  }

  template <class Term, class T>
  HWY_NOINLINE HWY_FLATTEN void write_along(const Term term, T* to, int64_t stride) const {
    const auto [rows, columns] = extent;
    const int64_t step = pitch;
    const Lookahead lookahead(rows, columns * kBytes<T>, stride * kBytes<T>);
    for (int64_t row = 0; row < rows; ++row, to += stride) {
      const auto at = [&](int64_t i) { return term(Spot<C, false>{row, i, row * step + i}); };
      const int64_t ahead = lookahead.from(row);
      int64_t i = 0;
      // With no store between them, four vectors share their loads of the row's statistics.
      for (; i + 4 * kLanes<C> <= columns; i += 4 * kLanes<C>) {
        HWY_UNROLL(4)
        for (int64_t line = 0; line < 4 * kLanes<C> * kBytes<T>; line += kLineBytes)
          prefetch(to + i, ahead + line);
        const Vec<C> terms[] = {at(i), at(i + kLanes<C>), at(i + 2 * kLanes<C>), at(i + 3 * kLanes<C>)};
        store_pair(terms[0], terms[1], to + i);
        store_pair(terms[2], terms[3], to + i + 2 * kLanes<C>);
      }
      for_each_vector<C>(columns - i, [&](int64_t j, auto lanes) {
        prefetch(to + i + j, ahead);
        store(at(i + j), to + i + j, lanes);
      });
    }
  }

  template <int Ways, class Term>
  HWY_NOINLINE HWY_FLATTEN void sum_in_spans(C* per_row, const Term term) const {
    constexpr int64_t kSpan = kRowChain * Ways * kLanes<C>;
    std::fill_n(per_row, extent.rows, 0);
    for (int64_t begin = 0; begin < extent.columns; begin += kSpan) {
      C sums[kMostTileRows];
      reduce_along<Sum, Ways>(sums, begin, std::min(extent.columns, begin + kSpan), term);
      for (int64_t row = 0; row < extent.rows; ++row) per_row[row] += sums[row];
    }
  }

  /// With one way, a term's place in the sum follows from its column, so trailing zeros change no bit.
  template <class Op, int Ways, class Term>
  HWY_INLINE void reduce_along(C* per_row, int64_t begin, int64_t end, const Term& term) const {
    const int64_t rows = extent.rows;
    const int64_t step = pitch;
    const int64_t last = (end - 1) / kLanes<C> * kLanes<C>;
    const auto in_last = hn::FirstN(Tag<C>(), static_cast<std::size_t>(end - last));
    const Vec<C> identity = splat(static_cast<C>(Op::kIdentity));
    for (int64_t row = 0; row < rows; ++row) {
      const auto at = [&](int64_t i) { return term(Spot<C, false>{row, i, row * step + i}); };
      Vec<C> result = identity;
      int64_t i = begin;
      if constexpr (Ways == 4) {
        for (; i + 4 * kLanes<C> <= last; i += 4 * kLanes<C>) {
          const Vec<C> first = at(i);
          const Vec<C> front = Op::combine(first, at(i + kLanes<C>));
          const Vec<C> third = at(i + 2 * kLanes<C>);
          result = Op::combine(result, Op::combine(front, Op::combine(third, at(i + 3 * kLanes<C>))));
        }
      }
      for (; i < last; i += kLanes<C>) result = Op::combine(result, at(i));
      per_row[row] = Op::of_lanes(Op::combine(result, hn::IfThenElse(in_last, at(last), identity)));
    }
  }
};

/// Room for one tile of one array. A tile that repeats, as a broadcast one does, need be read only once.
template <class C>
class TileBuffer {
 public:
  explicit TileBuffer(int64_t count) : buffer_(count) {}

  [[nodiscard]] C* data() const { return buffer_.data(); }

  /// For a buffer that is only ever filled here, from one array.
  const C* read_once(const Tile<C>& tile, Input rows, Strides strides) {
    const void* source = advance(rows, tile.first_column * strides.column).data;
    if (source != held_ || tile.extent.rows != extent_.rows || tile.extent.columns != extent_.columns) {
      tile.read(rows, strides, data());
      held_ = source;
      extent_ = tile.extent;
    }
    return data();
  }

 private:
  Buffer<C> buffer_;
  const void* held_ = nullptr;
  Extent extent_{};
};

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
