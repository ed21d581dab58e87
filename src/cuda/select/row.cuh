#pragma once

// A row as selection sees it: packs of values, each value with a Rank. A Rank is the value's key over its
// column's complement, so no two are equal and the larger comes first.

#include "cuda/device/index.cuh"
#include "cuda/device/math.cuh"
#include "cuda/select/plan.h"

namespace eaves::cuda {

/// The lowest `DeadBits` of a key tell no two stored values apart, and are kept zero.
template <class Value, int DeadBits>
struct Ranking {
  using C = Value;
  using Key = decltype(order_key(C{}));
  using Rank = std::conditional_t<sizeof(C) == 4, uint64_t, __uint128_t>;
  using Column = std::make_signed_t<Key>;
  static constexpr int kKeyBits = 8 * sizeof(Key);
  static constexpr int kRankBits = 2 * kKeyBits;
  static constexpr int kDeadBits = DeadBits;
  static constexpr Key kLiveKey = ~Key{0} << DeadBits;

  Column columns;
  int column_bits;

  static EAVES_DEVICE Key key_of(C value) { return whole_key_of(value) & kLiveKey; }
  /// With its dead bits, which are equal in equal values.
  static EAVES_DEVICE Key whole_key_of(C value) {
    if constexpr (sizeof(C) == 8) {
      return order_key(value);
    } else {
      // The instruction gives one NaN for all, which saves a comparison.
      return canonical_order_key(max_or_nan(value + 0, -kInfinity<C>));
    }
  }
  static EAVES_DEVICE Key key_in(Rank rank) { return static_cast<Key>(rank >> kKeyBits); }
  static EAVES_DEVICE C value_in(Rank rank) {
    return std::bit_cast<C>(std::bit_cast<Key>(value_of_key<C>(key_in(rank))) & kLiveKey);
  }
  [[nodiscard]] EAVES_DEVICE Key complement(Key column) const { return column ^ ((Key{1} << column_bits) - 1); }
  [[nodiscard]] EAVES_DEVICE Rank rank_of(Key key, Column column) const {
    return Rank{key} << kKeyBits | complement(column);
  }
  [[nodiscard]] EAVES_DEVICE Column column_in(Rank rank) const { return complement(static_cast<Key>(rank)); }
  [[nodiscard]] EAVES_DEVICE bool has(Column column) const {
    return static_cast<Key>(column) < static_cast<Key>(columns);
  }

  /// A search decides a Rank from the top. With `bits` left, this skips those that are zero in every Rank.
  [[nodiscard]] EAVES_DEVICE int live_bits(int bits) const {
    return bits <= kKeyBits + DeadBits ? std::min(bits, column_bits) : bits;
  }
};

/// Packs are cut by address, so the first may start `lead` columns early.
template <class T>
struct PackedRow : Ranking<float, std::is_same_v<T, bf16>  ? 16
                                  : std::is_same_v<T, f16> ? 13
                                                           : 0> {
  using Fetched = Pack<T>;
  static constexpr RowForm kForm = RowForm::packed;
  static constexpr int kLength = kLanes<T>;

  const T* data;
  int lead;

  EAVES_DEVICE PackedRow(const Input& x, int64_t offset, int64_t columns, int64_t /*stride*/, int column_bits)
      : PackedRow::Ranking{static_cast<int>(columns), column_bits},
        data(static_cast<const T*>(x.data) + offset),
        lead(misalignment(data) / kWidth<T>) {}

  [[nodiscard]] EAVES_DEVICE float at(int column) const { return load_value(data + column); }
  EAVES_DEVICE void copy(int column, void* to, int64_t offset) const {
    store_bits(static_cast<T*>(to) + offset, load_bits(data + column));
  }
  /// A whole pack, by its first column.
  [[nodiscard]] EAVES_DEVICE Fetched fetch(int column) const { return load(data + column); }
  static EAVES_DEVICE Values<float, kLength> values(const Fetched& pack) { return widen(pack); }
};

struct GeneralRow : Ranking<double, 0> {
  using Fetched = Values<double, 2>;
  static constexpr RowForm kForm = RowForm::general;
  static constexpr int kLength = 2;

  Input x;
  int64_t stride;
  int lead = 0;

  EAVES_DEVICE GeneralRow(const Input& array, int64_t offset, int64_t columns, int64_t step, int column_bits)
      : Ranking{columns, column_bits},
        x{static_cast<const std::byte*>(array.data) + offset * size_of(array.type), array.type},
        stride(step) {}

  [[nodiscard]] EAVES_DEVICE double at(int64_t column) const { return read<1>(column)[0]; }
  EAVES_DEVICE void copy(int64_t column, void* to, int64_t offset) const {
    switch_float<double, false>(x.type, [&]<class T>(std::type_identity<T>) {
      store_bits(static_cast<T*>(to) + offset, load_bits(static_cast<const T*>(x.data) + column * stride));
    });
  }
  [[nodiscard]] EAVES_DEVICE Fetched fetch(int64_t column) const { return read<kLength>(column); }
  static EAVES_DEVICE Fetched values(const Fetched& pair) { return pair; }

 private:
  template <int N>
  [[nodiscard]] EAVES_DEVICE Values<double, N> read(int64_t column) const {
    Values<double, N> found;
    switch_float<double, false>(x.type, [&]<class T>(std::type_identity<T>) {
      found = widen<double>(load_some<T, N>(static_cast<const T*>(x.data) + column * stride, 0, N, stride));
    });
    return found;
  }
};

/// Calls body(std::type_identity<Row>{}) with the Row of a plan.
template <class Body>
void with_row(const SelectPlan& plan, DType type, Body&& body) {
  if (plan.form == RowForm::general) return body(std::type_identity<GeneralRow>{});
  with_type<f16, bf16, float>(
      type, [&]<class T>(std::type_identity<T>) { body(std::type_identity<PackedRow<T>>{}); });
}

template <class Row>
EAVES_DEVICE Row::Column packs_of(const Row& row) {
  return static_cast<Row::Key>(row.lead + row.columns + Row::kLength - 1) / Row::kLength;
}

/// Calls visit(values, first column) for the packs from `first` to `last`, `step` apart, with `Unroll` loads in
/// flight. Columns outside the row hold -inf.
template <int Unroll, class Row, class Visit>
EAVES_DEVICE void each_pack(const Row& row, typename Row::Column first, typename Row::Column last, int step,
                            Visit visit) {
  using Column = Row::Column;
  const Column end = last * Row::kLength - row.lead;
  const Column whole_end = std::min<Column>(end, row.columns - Row::kLength + 1);
  step *= Row::kLength;
#pragma unroll 1
  for (Column start = first * Row::kLength - row.lead; start < end; start += Unroll * step) {
    const auto is_whole = [&](int i) { return (i > 0 || start >= 0) && start + i * step < whole_end; };
    typename Row::Fetched fetched[Unroll];
#pragma unroll
    for (int i = 0; i < Unroll; ++i) {
      if (is_whole(i)) fetched[i] = row.fetch(start + i * step);
    }
#pragma unroll
    for (int i = 0; i < Unroll; ++i) {
      const Column column = start + i * step;
      Values<typename Row::C, Row::kLength> values;
      if (is_whole(i)) {
        values = Row::values(fetched[i]);
      } else {
        if (column >= end) break;
#pragma unroll
        for (int lane = 0; lane < Row::kLength; ++lane) {
          values[lane] = row.has(column + lane) ? row.at(column + lane) : -kInfinity<typename Row::C>;
        }
      }
      visit(values, column);
    }
  }
}

template <class C, std::size_t N>
EAVES_DEVICE C peak_of(const std::array<C, N>& values) {
  C peak = values[0];
#pragma unroll
  for (std::size_t i = 1; i < N; ++i) peak = max_or_nan(peak, values[i]);
  return peak;
}

/// The Rank of a pack's element, or 0, which is under every Rank, for a column outside the row.
template <class Row>
EAVES_DEVICE Row::Rank rank_at(const Row& row, typename Row::C value, typename Row::Column column) {
  return row.has(column) ? row.rank_of(Row::key_of(value), column) : 0;
}

}  // namespace eaves::cuda
