#pragma once

// The products of products.h for a matrix in the compute type that is in cache and has short rows, where
// every instruction beside the arithmetic shows.

#include "cpu/engine/grid.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// Rows read side by side: enough independent sums to hide an addition's latency.
inline constexpr int kGroup = 4;

/// The sum of a vector's 16-byte blocks.
template <class V>
HWY_INLINE HWY_FLATTEN auto sum_blocks(V v) {
  if constexpr (sizeof(V) == 16) {
    return v;
  } else {
    const hn::Half<hn::DFromV<V>> half;
    return sum_blocks(hn::Add(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
  }
}

/// Stores the sum of each vector's lanes, sharing the shuffles among them.
template <class C>
HWY_INLINE HWY_FLATTEN void store_sums(const Vec<C> (&sums)[kGroup], C* to) {
  const auto fold = [](Vec<C> a, Vec<C> b) {
    return hn::Add(hn::InterleaveLower(Tag<C>(), a, b), hn::InterleaveUpper(Tag<C>(), a, b));
  };
  if constexpr (std::is_same_v<C, float>) {
    store(sum_blocks(fold(fold(sums[0], sums[2]), fold(sums[1], sums[3]))), to);
  } else {
    store(sum_blocks(fold(sums[0], sums[1])), to);
    store(sum_blocks(fold(sums[2], sums[3])), to + 2);
  }
}

/// dots[row] = sum over columns of a * x, for at least kGroup rows. The last group overlaps the one before.
template <class C>
HWY_INLINE HWY_FLATTEN void dot_short_rows(const C* a, int64_t stride, Extent extent, const C* x, C* dots) {
  for (int64_t next = 0; next < extent.rows; next += kGroup) {
    const int64_t row = std::min(next, extent.rows - kGroup);
    const C* first = a + row * stride;
    Vec<C> sums[kGroup] = {splat<C>(0), splat<C>(0), splat<C>(0), splat<C>(0)};
    for_each_vector<C>(extent.columns, [&](int64_t i, auto lanes) {
      const Vec<C> factor = load<C>(x + i, lanes);
      HWY_UNROLL(4)
      for (int k = 0; k < kGroup; ++k)
        sums[k] = hn::MulAdd(load<C>(first + k * stride + i, lanes), factor, sums[k]);
    });
    store_sums(sums, dots + row);
  }
}

/// Sums `Width` vectors of columns down the matrix, in registers.
template <int Width, class C, class Lanes>
HWY_INLINE HWY_FLATTEN void sum_columns(const C* a, int64_t stride, int64_t rows, const C* x, C* sums,
                                        Lanes lanes) {
  constexpr int kWays = Width <= 2 ? 4 : 2;
  Vec<C> results[kWays * Width];
  HWY_UNROLL(8)
  for (Vec<C>& result : results) result = splat<C>(0);
  const auto add_row = [&](int way) {
    const Vec<C> factor = splat(*x++);
    HWY_UNROLL(4)
    for (int v = 0; v < Width; ++v) {
      results[way * Width + v] =
          hn::MulAdd(load<C>(a + v * kLanes<C>, lanes), factor, results[way * Width + v]);
    }
    a += stride;
  };
  for (; rows >= kWays; rows -= kWays) {
    HWY_UNROLL(4)
    for (int way = 0; way < kWays; ++way) add_row(way);
  }
  for (; rows > 0; --rows) add_row(0);
  HWY_UNROLL(8)
  for (int n = Width; n < kWays * Width; ++n) results[n % Width] = hn::Add(results[n % Width], results[n]);
  HWY_UNROLL(4)
  for (int v = 0; v < Width; ++v) store(results[v], sums + v * kLanes<C>);
}

/// sums[column] = sum over rows of a * x, in whole vectors.
template <class C>
HWY_INLINE HWY_FLATTEN void sum_short_rows(const C* a, int64_t stride, Extent extent, const C* x, C* sums) {
  int64_t done = 0;
  for (; done + 4 * kLanes<C> <= extent.columns; done += 4 * kLanes<C>)
    sum_columns<4>(a + done, stride, extent.rows, x, sums + done, Whole{});
  if (done + 2 * kLanes<C> <= extent.columns) {
    sum_columns<2>(a + done, stride, extent.rows, x, sums + done, Whole{});
    done += 2 * kLanes<C>;
  }
  if (done + kLanes<C> <= extent.columns) {
    sum_columns<1>(a + done, stride, extent.rows, x, sums + done, Whole{});
    done += kLanes<C>;
  }
  if (done < extent.columns)
    sum_columns<1>(a + done, stride, extent.rows, x, sums + done,
                   Part{static_cast<std::size_t>(extent.columns - done)});
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
