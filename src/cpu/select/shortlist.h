#pragma once

// The first k of a row in one pass. Whole vectors are dropped while they stay under the k-th best so far.

#include <algorithm>
#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include "cpu/engine/grid.h"
#include "cpu/parallel.h"
#include "problem/select.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// A value's key and then its column, so that the larger Rank comes first.
using Rank = __uint128_t;

template <class C>
HWY_API Rank rank_of(C value, int64_t column) {
  return Rank{order_key(value)} << 64 | static_cast<std::uint64_t>(~column);
}
HWY_API int64_t column_of(Rank rank) { return ~static_cast<int64_t>(rank); }
template <class C>
HWY_API C ranked_value(Rank rank) {
  return value_of_key<C>(static_cast<decltype(order_key(C{}))>(rank >> 64));
}

template <class C>
class Shortlist {
 public:
  /// The first k of a row, in no order. They last until the next call.
  std::span<Rank> first(int64_t k, Input row, int64_t stride, int64_t columns) {
    k_ = k;
    std::mutex joining;
    std::vector<Rank> joined;
    // Each part starts with no bar to clear, so parts are long beside k.
    const int64_t part = std::max(kPartColumns, 16 * k);
    parallel_for(divide_up(columns, part), part * size_of(row.type), [&](int64_t begin, int64_t end) {
      const int64_t last = std::min(end * part, columns);
      if (begin == 0 && last == columns) return scan(row, stride, 0, columns);
      Shortlist own;
      own.k_ = k;
      own.scan(row, stride, begin * part, last);
      const std::scoped_lock lock(joining);
      joined.insert(joined.end(), own.ranks_.begin(), own.ranks_.end());
    });
    if (!joined.empty()) ranks_ = std::move(joined);
    trim();
    return ranks_;
  }

 private:
  static constexpr int64_t kPartColumns = 1 << 15;
  static constexpr int64_t kChunk = 512;
  static constexpr int64_t kStep = 4 * kLanes<C>;

  void scan(Input row, int64_t stride, int64_t first, int64_t last) {
    ranks_.clear();
    full_ = false;
    const Buffer<C> spare(kChunk);
    for (int64_t column = first; column < last; column += kChunk) {
      const int64_t count = std::min(kChunk, last - column);
      const C* values = view_or_widen(advance(row, column * stride), stride, count, spare.data());
      if (column == first) {
        bar_ = -kInfinity<C>;
        if (k_ <= kLanes<C> && count >= kStep) raise_bar_to_lane_peaks(values, count);
      }
      int64_t i = 0;
      for (; i + kStep <= count; i += kStep) {
        prefetch(values + i);
        const auto fails = [&](int vector) { return failing(load<C>(values + i + vector * kLanes<C>)); };
        if (hn::AllTrue(Tag<C>(), hn::And(hn::And(fails(0), fails(1)), hn::And(fails(2), fails(3))))) continue;
        admit(values + i, kStep, column + i);
      }
      admit(values + i, count - i, column + i);
    }
    trim();
  }

  /// Once k are listed, a later column loses a tie.
  [[nodiscard]] HWY_INLINE auto failing(Vec<C> values) const {
    return full_ ? hn::Le(values, splat(bar_)) : hn::Lt(values, splat(bar_));
  }

  /// k of the values reach the k-th largest of the lanes' peaks, which spares a short row most of its listing.
  void raise_bar_to_lane_peaks(const C* values, int64_t count) {
    Vec<C> peaks = splat(-kInfinity<C>);
    for (int64_t i = 0; i + kLanes<C> <= count; i += kLanes<C>) {
      const Vec<C> next = load<C>(values + i);
      peaks = hn::IfThenElse(hn::Gt(next, peaks), next, peaks);
    }
    C lanes[kLanes<C>];
    store(peaks, lanes);
    for (const C peak : lanes) {
      const bool reached = std::cmp_greater_equal(hn::CountTrue(Tag<C>(), hn::Ge(peaks, splat(peak))), k_);
      bar_ = std::max(bar_, reached ? peak : -kInfinity<C>);
    }
  }

  void admit(const C* values, int64_t count, int64_t column) {
    for_each_vector<C>(count, [&](int64_t i, auto lanes) {
      std::uint64_t passed = 0;
      hn::StoreMaskBits(Tag<C>(), hn::Not(failing(load<C>(values + i, lanes))),
                        reinterpret_cast<std::uint8_t*>(&passed));
      for (; passed != 0 && i + std::countr_zero(passed) < count; passed &= passed - 1) {
        const int64_t at = i + std::countr_zero(passed);
        ranks_.push_back(rank_of(values[at], column + at));
      }
    });
    if (std::ssize(ranks_) >= 2 * k_ + 16) trim();
  }

  void trim() {
    if (std::ssize(ranks_) <= k_) return;
    std::ranges::nth_element(ranks_, ranks_.begin() + k_ - 1, std::greater());
    ranks_.resize(k_);
    const C last = ranked_value<C>(ranks_.back());
    bar_ = last == last ? last : kInfinity<C>;
    full_ = true;
  }

  int64_t k_ = 0;
  std::vector<Rank> ranks_;
  C bar_ = 0;
  bool full_ = false;
};

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
