#include "cpu/kernels/products.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Rows read side by side: enough independent sums to hide an addition's latency.
constexpr int kGroup = 4;

/// How far ahead to prefetch from each row of a group: along the row, and from its end on in a later group.
class GroupLookahead {
 public:
  GroupLookahead(int64_t columns, int64_t stride, int64_t width) {
    const int64_t row_bytes = columns * width;
    if (row_bytes > kAlongBytes) {
      turn_ = columns - kAlongBytes / width;
      beyond_ = kGroup * stride * width - row_bytes + kAlongBytes;
    } else {
      beyond_ = kGroup * stride * width * (kAlongBytes / row_bytes);
    }
  }

  [[nodiscard]] int64_t from(int64_t column) const { return column < turn_ ? kAlongBytes : beyond_; }

 private:
  static constexpr int64_t kAlongBytes = kPrefetchBytes / 2;
  int64_t turn_ = 0;
  int64_t beyond_;
};

/// The sum of a vector's 16-byte blocks.
template <class V>
HWY_API auto sum_blocks(V v) {
  if constexpr (sizeof(V) == 16) {
    return v;
  } else {
    const hn::Half<hn::DFromV<V>> half;
    return sum_blocks(hn::Add(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
  }
}

/// Stores the sum of each vector's lanes, sharing the shuffles among them.
template <class C>
HWY_API void store_sums(const Vec<C> (&sums)[kGroup], C* to) {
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

template <class C, class T>
HWY_NOINLINE void dot_rows_of(const T* a, int64_t stride, Extent extent, const C* x, C* dots) {
  const GroupLookahead lookahead(extent.columns, stride, kBytes<T>);
  for (int64_t row = 0; row < extent.rows; row += kGroup) {
    const T* rows[kGroup];
    Vec<C> sums[kGroup];
    HWY_UNROLL(4)
    for (int k = 0; k < kGroup; ++k) {
      rows[k] = a + std::min(row + k, extent.rows - 1) * stride;
      sums[k] = splat<C>(0);
    }
    for_each_vector<C>(extent.columns, [&](int64_t i, auto lanes) {
      const Vec<C> factor = load<C>(x + i, lanes);
      const int64_t ahead = lookahead.from(i);
      HWY_UNROLL(4)
      for (int k = 0; k < kGroup; ++k) {
        prefetch(rows[k] + i, ahead);
        sums[k] = hn::MulAdd(load<C>(rows[k] + i, lanes), factor, sums[k]);
      }
    });
    store_sums(sums, dots + row);
  }
}

template <int Rows, class C, class T>
HWY_API void add_group(const T* a, int64_t stride, int64_t columns, const GroupLookahead& lookahead,
                       const C* weights, C* sums) {
  Vec<C> factors[Rows];
  HWY_UNROLL(4)
  for (int k = 0; k < Rows; ++k) factors[k] = splat(weights[k]);
  for_each_vector<C>(columns, [&](int64_t i, auto lanes) {
    const int64_t ahead = lookahead.from(i);
    prefetch(a + i, ahead);
    Vec<C> sum = hn::Mul(load<C>(a + i, lanes), factors[0]);
    HWY_UNROLL(4)
    for (int k = 1; k < Rows; ++k) {
      prefetch(a + k * stride + i, ahead);
      sum = hn::MulAdd(load<C>(a + k * stride + i, lanes), factors[k], sum);
    }
    store(hn::Add(sum, load<C>(sums + i)), sums + i);
  });
}

template <class C, class T>
HWY_NOINLINE void add_rows_of(const T* a, int64_t stride, Extent extent, const C* weights, C* sums) {
  const GroupLookahead lookahead(extent.columns, stride, kBytes<T>);
  int64_t row = 0;
  for (; row + kGroup <= extent.rows; row += kGroup) {
    add_group<kGroup>(a + row * stride, stride, extent.columns, lookahead, weights + row, sums);
  }
  for (; row < extent.rows; ++row)
    add_group<1>(a + row * stride, stride, extent.columns, lookahead, weights + row, sums);
}

}  // namespace

template <class C>
void dot_rows(Input a, int64_t stride, Extent extent, const C* x, C* dots) {
  if constexpr (std::is_same_v<C, double>) {
    dot_rows_of(static_cast<const double*>(a.data), stride, extent, x, dots);
  } else {
    with_float_up_to<C>(a.type, [&]<class T>(std::type_identity<T>) {
      dot_rows_of(static_cast<const T*>(a.data), stride, extent, x, dots);
    });
  }
}

template <class C>
void add_rows(Input a, int64_t stride, Extent extent, const C* weights, C* sums) {
  if constexpr (std::is_same_v<C, double>) {
    add_rows_of(static_cast<const double*>(a.data), stride, extent, weights, sums);
  } else {
    with_float_up_to<C>(a.type, [&]<class T>(std::type_identity<T>) {
      add_rows_of(static_cast<const T*>(a.data), stride, extent, weights, sums);
    });
  }
}

template void dot_rows(Input, int64_t, Extent, const float*, float*);
template void dot_rows(Input, int64_t, Extent, const double*, double*);
template void add_rows(Input, int64_t, Extent, const float*, float*);
template void add_rows(Input, int64_t, Extent, const double*, double*);

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
