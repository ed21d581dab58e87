#include "cpu/engine/products.h"

#include "cpu/engine/short_products.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Vectors multiplied at once, where there are several. A short last set repeats its last one.
constexpr int kVectorSet = HWY_REGISTERS / 8;

/// Where each vector of a set starts, and its result.
template <int Set>
struct Members {
  int64_t vector[Set] = {};
  int64_t result[Set] = {};

  HWY_INLINE explicit Members(Vectors vectors) {
    HWY_UNROLL(4)
    for (int v = 1; v < Set; ++v) {
      vector[v] = vector[v - 1] + (v < vectors.count ? vectors.pitch : 0);
      result[v] = result[v - 1] + (v < vectors.count ? vectors.result_pitch : 0);
    }
  }
};

/// Prefetches for a group of rows: along each row, and from its end on in a later group.
template <class T>
class GroupLookahead {
 public:
  GroupLookahead(int64_t columns, int64_t stride, int64_t upcoming) : columns_(columns), stride_(stride) {
    const int64_t row_bytes = columns * kBytes<T>;
    if (upcoming != 0) {
      beyond_ = upcoming;
    } else if (stride == columns && row_bytes <= kPrefetchBytes) {
      // Short rows with no gaps are fetched as one stream.
      pace_ = kGroup;
      stride_ = kLineBytes / kBytes<T>;
      beyond_ = kGroup * row_bytes + kPrefetchBytes;
    } else if (row_bytes > kAlongBytes) {
      turn_ = columns - kAlongBytes / kBytes<T>;
      beyond_ = kGroup * stride * kBytes<T> - row_bytes + kAlongBytes;
    } else {
      beyond_ = kGroup * stride * kBytes<T> * divide(kAlongBytes, row_bytes);
    }
  }

  /// Calls body(column, lanes) for each vector of the group's rows.
  template <class Body>
  HWY_INLINE void along(const T* first_row, const Body& body) const {
    using C = Compute<T>;
    constexpr int64_t kLine = kLineBytes / kBytes<T>;
    const auto fetch = [&](int64_t column) {
      const int64_t ahead = column < turn_ ? kAlongBytes : beyond_;
      HWY_UNROLL(4)
      for (int64_t k = 0; k < kGroup; ++k) prefetch(first_row + column * pace_ + k * stride_, ahead);
    };
    int64_t column = 0;
    for (; column + kLine <= columns_; column += kLine) {
      fetch(column);
      HWY_UNROLL(4)
      for (int64_t i = 0; i < kLine; i += kLanes<C>) body(column + i, Whole{});
    }
    if (column == columns_) return;
    fetch(column);
    for_each_vector<C>(columns_ - column, [&](int64_t i, auto lanes) { body(column + i, lanes); });
  }

 private:
  static constexpr int64_t kAlongBytes = kPrefetchBytes / 2;
  int64_t columns_;
  int64_t stride_;
  int64_t pace_ = 1;
  int64_t turn_ = 0;
  int64_t beyond_;
};

template <int Set, class C, class T>
HWY_NOINLINE HWY_FLATTEN void dot_rows_of(const T* a, int64_t stride, Extent extent, const C* x, C* dots,
                                          Vectors vectors) {
  const GroupLookahead<T> lookahead(extent.columns, stride, vectors.upcoming);
  const Members<Set> members(vectors);
  for (int64_t row = 0; row < extent.rows; row += kGroup) {
    const T* rows[kGroup];
    Vec<C> sums[Set][kGroup];
    HWY_UNROLL(4)
    for (int k = 0; k < kGroup; ++k) {
      rows[k] = a + std::min(row + k, extent.rows - 1) * stride;
      HWY_UNROLL(4)
      for (int v = 0; v < Set; ++v) sums[v][k] = splat<C>(0);
    }
    lookahead.along(rows[0], [&](int64_t i, auto lanes) __attribute__((always_inline)) {
      Vec<C> factors[Set];
      HWY_UNROLL(4)
      for (int v = 0; v < Set; ++v) factors[v] = load<C>(x + members.vector[v] + i, lanes);
      HWY_UNROLL(4)
      for (int k = 0; k < kGroup; ++k) {
        const Vec<C> values = load<C>(rows[k] + i, lanes);
        HWY_UNROLL(4)
        for (int v = 0; v < Set; ++v) sums[v][k] = hn::MulAdd(values, factors[v], sums[v][k]);
      }
    });
    HWY_UNROLL(4)
    for (int v = 0; v < Set; ++v) store_sums(sums[v], dots + members.result[v] + row);
  }
}

template <int Set, class C, class T>
HWY_NOINLINE HWY_FLATTEN void add_rows_of(const T* a, int64_t stride, Extent extent, const C* weights, C* sums,
                                          Vectors vectors) {
  const GroupLookahead<T> lookahead(extent.columns, stride, vectors.upcoming);
  const Members<Set> members(vectors);
  const auto add_group = [&]<int Rows>(int64_t row, std::integral_constant<int, Rows>) {
    Vec<C> factors[Set][Rows];
    HWY_UNROLL(16)
    for (int n = 0; n < Set * Rows; ++n)
      factors[n / Rows][n % Rows] = splat(weights[members.vector[n / Rows] + row + n % Rows]);
    const auto add_vector = [&](int64_t i, auto lanes) __attribute__((always_inline)) {
      Vec<C> results[Set];
      HWY_UNROLL(4)
      for (int k = 0; k < Rows; ++k) {
        const Vec<C> values = load<C>(a + (row + k) * stride + i, lanes);
        HWY_UNROLL(4)
        for (int v = 0; v < Set; ++v)
          results[v] = k == 0 ? hn::Mul(values, factors[v][k]) : hn::MulAdd(values, factors[v][k], results[v]);
      }
      HWY_UNROLL(4)
      for (int v = 0; v < Set; ++v) results[v] = hn::Add(results[v], load<C>(sums + members.result[v] + i));
      HWY_UNROLL(4)
      for (int v = 0; v < Set; ++v) store(results[v], sums + members.result[v] + i);
    };
    if constexpr (Rows == kGroup) {
      lookahead.along(a + row * stride, add_vector);
    } else {
      for_each_vector<C>(extent.columns, add_vector);
    }
  };
  int64_t row = 0;
  for (; row + kGroup <= extent.rows; row += kGroup) add_group(row, std::integral_constant<int, kGroup>{});
  for (; row < extent.rows; ++row) add_group(row, std::integral_constant<int, 1>{});
}

/// A matrix in the compute type waits on nothing but its loads, and one across two cache lines costs double.
/// So its rows are cut into bands that all start at the same place in a line, and one row of each band is read
/// at a time. Every load is then aligned, and each band is one stream for the hardware's prefetcher.
template <class C>
class Bands {
 public:
  /// Takes as many of the leading rows as suit, perhaps none.
  Bands(Input a, int64_t stride, Extent extent, Vectors vectors)
      : a_(static_cast<const C*>(a.data)), stride_(stride), columns_(extent.columns) {
    constexpr int64_t kPage = 4096 / kBytes<C>;
    const bool streams = columns_ >= std::clamp(std::abs(stride) / 2, 4 * kLanes<C>, kPage);
    if (a.type == dtype_of<C> && vectors.count == 1 && !vectors.invariant && streams)
      height_ = (extent.rows & -banded_rows<C>(stride)) / kBands;
  }

  [[nodiscard]] int64_t rows() const { return kBands * height_; }

  HWY_NOINLINE HWY_FLATTEN void dot(const C* x, C* dots) const {
    for (int64_t row = 0; row < height_; ++row) {
      Vec<C> sums[kBands / kGroup][kGroup];
      HWY_UNROLL(8)
      for (int k = 0; k < kBands; ++k) sums[k / kGroup][k % kGroup] = splat<C>(0);
      along(row, [&](const auto& band, int64_t i, auto lanes) {
        const Vec<C> factor = load<C>(x + i, lanes);
        HWY_UNROLL(8)
        for (int k = 0; k < kBands; ++k)
          sums[k / kGroup][k % kGroup] = hn::MulAdd(band(k), factor, sums[k / kGroup][k % kGroup]);
      });
      C totals[kBands];
      store_sums(sums[0], totals);
      store_sums(sums[1], totals + kGroup);
      HWY_UNROLL(8)
      for (int k = 0; k < kBands; ++k) dots[k * height_ + row] = totals[k];
    }
  }

  HWY_NOINLINE HWY_FLATTEN void add(const C* weights, C* sums) const {
    for (int64_t row = 0; row < height_; ++row) {
      Vec<C> factors[kBands];
      HWY_UNROLL(8)
      for (int k = 0; k < kBands; ++k) factors[k] = splat(weights[k * height_ + row]);
      along(row, [&](const auto& band, int64_t i, auto lanes) {
        Vec<C> result = hn::Mul(band(0), factors[0]);
        HWY_UNROLL(8)
        for (int k = 1; k < kBands; ++k) result = hn::MulAdd(band(k), factors[k], result);
        store(hn::Add(result, load<C>(sums + i, lanes)), sums + i, lanes);
      });
    }
  }

 private:
  /// Calls body(band, column, lanes) for each vector of a row, where band(k) loads it from the kth band.
  template <class Body>
  HWY_INLINE void along(int64_t row, const Body& body) const {
    const C* first = a_ + row * stride_;
    const int64_t spacing = height_ * stride_;
    const auto visit = [&](int64_t i, auto lanes) {
      body([&](int k) { return load<C>(first + k * spacing + i, lanes); }, i, lanes);
    };
    const int64_t head = lanes_to_boundary<C>(first);
    if (head > 0) visit(0, Part{static_cast<std::size_t>(head)});
    for_each_vector<C>(columns_ - head, [&](int64_t i, auto lanes) { visit(head + i, lanes); });
  }

  const C* a_;
  int64_t stride_;
  int64_t columns_;
  int64_t height_ = 0;
};

/// Calls body(a, set size, first vector, the vectors from there on) until every vector was in a set.
template <class C, class Body>
void for_each_set(Input a, Vectors vectors, const Body& body) {
  const auto with_matrix = [&]<class T>(std::type_identity<T>) {
    const auto* matrix = static_cast<const T*>(a.data);
    int64_t first = 0;
    for (; vectors.count > 1; first += kVectorSet, vectors.count -= kVectorSet)
      body(matrix, std::integral_constant<int, kVectorSet>{}, first, vectors);
    if (vectors.count == 1) body(matrix, std::integral_constant<int, 1>{}, first, vectors);
  };
  if constexpr (std::is_same_v<C, double>) {
    with_matrix(std::type_identity<double>{});
  } else {
    with_float_up_to<C>(a.type, with_matrix);
  }
}

}  // namespace

template <class C>
void dot_rows(Input a, int64_t stride, Extent extent, const C* x, C* dots, Vectors vectors) {
  if (const Bands<C> bands(a, stride, extent, vectors); bands.rows() > 0) {
    bands.dot(x, dots);
    extent.rows -= bands.rows();
    if (extent.rows == 0) return;
    a = advance(a, bands.rows() * stride);
    dots += bands.rows();
  }
  for_each_set<C>(a, vectors, [&](const auto* matrix, auto set, int64_t first, Vectors rest) {
    dot_rows_of<set()>(matrix, stride, extent, x + first * rest.pitch, dots + first * rest.result_pitch, rest);
  });
}

template <class C>
void add_rows(Input a, int64_t stride, Extent extent, const C* weights, C* sums, Vectors vectors) {
  if (const Bands<C> bands(a, stride, extent, vectors); bands.rows() > 0) {
    bands.add(weights, sums);
    extent.rows -= bands.rows();
    if (extent.rows == 0) return;
    a = advance(a, bands.rows() * stride);
    weights += bands.rows();
  }
  for_each_set<C>(a, vectors, [&](const auto* matrix, auto set, int64_t first, Vectors rest) {
    add_rows_of<set()>(matrix, stride, extent, weights + first * rest.pitch, sums + first * rest.result_pitch,
                       rest);
  });
}

template void dot_rows(Input, int64_t, Extent, const float*, float*, Vectors);
template void dot_rows(Input, int64_t, Extent, const double*, double*, Vectors);
template void add_rows(Input, int64_t, Extent, const float*, float*, Vectors);
template void add_rows(Input, int64_t, Extent, const double*, double*, Vectors);

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
