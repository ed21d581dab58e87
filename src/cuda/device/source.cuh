#pragma once

// A strided array seen as one flat sequence, read and written in packs wherever its runs allow.

#include "cuda/device/index.cuh"

namespace eaves::cuda {

class FlatOrder {
 public:
  struct Place {
    int64_t offset;
    /// The elements from here to the end of the innermost axis.
    int64_t left;
  };

  FlatOrder() = default;
  explicit FlatOrder(const Axes<1>& axes) : indexer_(axes) {}

  [[nodiscard]] constexpr bool unit_stride() const { return indexer_.axis[0].stride[0] == 1; }

  [[nodiscard]] constexpr bool contiguous() const { return indexer_.rank == 1 && unit_stride(); }

  [[nodiscard]] EAVES_DEVICE Place locate(int64_t index) const {
    const auto& inner = indexer_.axis[0];
    if (indexer_.rank == 1) return {index * inner.stride[0], inner.size.value() - index};
    const auto [run, position] = inner.size.divide(index);
    return {indexer_(run, 1)[0] + position * inner.stride[0], inner.size.value() - position};
  }

  /// Calls visit(i, offset) for the elements [first, last) of the pack at `index`.
  template <int N, class Visit>
  EAVES_DEVICE void walk(int64_t index, int first, int last, Visit visit) const {
    const auto& inner = indexer_.axis[0];
    const Place start = locate(index + first);
    int64_t offset = start.offset;
    int left = at_most(start.left, N);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < first || i >= last) continue;
      if (left == 0) {
        left = at_most(inner.size.value(), N);
        offset = indexer_.rank == 2 ? offset + indexer_.axis[1].stride[0] - inner.size.value() * inner.stride[0]
                                    : offset_of(index + i);
      }
      visit(i, offset);
      offset += inner.stride[0];
      --left;
    }
  }

 private:
  [[nodiscard]] __device__ __noinline__ int64_t offset_of(int64_t index) const { return indexer_(index)[0]; }

  Indexer<1> indexer_;
};

template <class T>
struct Source {
  const T* data;
  Extent extent;
  FlatOrder order;

  Source() = default;
  Source(const void* first, const Axes<1>& axes)
      : data(static_cast<const T*>(first)), extent(extent_of(first, kWidth<T>, axes, 0)), order(axes) {}

  /// Starts to read a whole pack, if it lies within one run.
  template <int N>
  EAVES_DEVICE bool try_read(int64_t index, Window<T, N>& window) const {
    const auto [offset, left] = order.locate(index);
    const bool direct =
        N == 1 || (order.unit_stride() && left >= N && Window<T, N>::fits(data + offset, extent));
    if (direct) window.read(data + offset);
    return direct;
  }

  template <int N>
  [[nodiscard]] EAVES_DEVICE Pack<T, N> gather(int64_t index, int first, int last) const {
    Pack<T, N> pack{};
    order.walk<N>(index, first, last, [&](int i, int64_t offset) { pack.insert(i, load_bits(data + offset)); });
    return pack;
  }
};

template <class T>
struct Sink {
  T* data;
  FlatOrder order;

  template <int N>
  EAVES_DEVICE void write(int64_t index, const Pack<T, N>& pack, int first, int last) const {
    if (last - first == N) {
      const auto [offset, left] = order.locate(index);
      if (N == 1 ||
          (order.unit_stride() && left >= N && misalignment(data + offset, Pack<T, N>::kAlignment) == 0)) {
        return store(data + offset, pack);
      }
    }
    if constexpr (N > 1) {
      order.walk<N>(index, first, last,
                    [&](int i, int64_t offset) { store_bits(data + offset, pack.bits(i)); });
    }
  }
};

}  // namespace eaves::cuda
