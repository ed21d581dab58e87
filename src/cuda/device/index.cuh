#pragma once

// From a flat index to offsets in strided arrays, with no division instruction.

#include "core/axes.h"
#include "cuda/device/pack.cuh"
#include "cuda/plan/divisor.h"

namespace eaves::cuda {

template <int Arrays>
using Offsets = std::array<int64_t, Arrays>;

/// Axes for the device, innermost first. Pass it in a __grid_constant__ parameter.
template <int Arrays, int MaxAxes = kMaxAxes, class Index = int64_t>
struct Indexer {
  struct Axis {
    BasicDivisor<Index> size;
    int64_t stride[Arrays];
  };
  int rank;
  /// A bit for each array whose offset is a multiple of the index.
  unsigned linear;
  Axis axis[MaxAxes];

  Indexer() = default;
  explicit Indexer(const Axes<Arrays>& axes) : rank(axes.rank), linear(0) {
    for (int array = 0; array < Arrays; ++array)
      linear |= (rank == 1 || axes_of(axes, array).rank == 1 ? 1U : 0U) << array;
    for (int i = 0; i < rank; ++i) {
      axis[i].size = BasicDivisor<Index>(std::max<int64_t>(1, axes.size[rank - 1 - i]));
      for (int array = 0; array < Arrays; ++array) axis[i].stride[array] = axes.stride[array][rank - 1 - i];
    }
  }

  /// The offsets of an index over the axes from `first` outwards.
  EAVES_DEVICE Offsets<Arrays> operator()(Index index, int first = 0) const {
    Offsets<Arrays> offsets{};
    const auto advance = [&](const Axis& along, std::make_unsigned_t<Index> steps) {
#pragma unroll
      for (int array = 0; array < Arrays; ++array)
        offsets[array] += static_cast<int64_t>(steps) * along.stride[array];
    };
    if (rank == first + 1) {
      advance(axis[first], index);
      return offsets;
    }
#pragma unroll 1
    for (int i = first; i < rank; ++i) {
      const auto [outer, position] = axis[i].size.divide(index);
      advance(axis[i], position);
      index = outer;
    }
    return offsets;
  }

  /// The offsets of several indices, in one walk over the axes. They must fit in an Index.
  template <std::size_t N>
  [[nodiscard]] EAVES_DEVICE auto each(std::array<Index, N> indices) const {
    std::array<std::array<Index, Arrays>, N> offsets{};
    const auto advance = [&](std::size_t n, const Axis& along, Index steps) {
#pragma unroll
      for (int array = 0; array < Arrays; ++array)
        offsets[n][array] += steps * static_cast<Index>(along.stride[array]);
    };
#pragma unroll 1
    for (int i = 0; i < rank - 1; ++i) {
#pragma unroll
      for (std::size_t n = 0; n < N; ++n) {
        const auto [outer, position] = axis[i].size.divide(indices[n]);
        advance(n, axis[i], position);
        indices[n] = outer;
      }
    }
#pragma unroll
    for (std::size_t n = 0; n < N; ++n) advance(n, axis[rank - 1], indices[n]);
    return offsets;
  }

  /// One array's offset, for kernels that cannot spare the registers for all.
  [[nodiscard]] EAVES_DEVICE int64_t offset(Index index, int array) const {
    if (MaxAxes == 1 || (linear >> array & 1) != 0) return index * axis[0].stride[array];
    int64_t sum = 0;
#pragma unroll 1
    for (int i = 0; i < rank; ++i) {
      const auto [outer, position] = axis[i].size.divide(index);
      sum += position * axis[i].stride[array];
      index = outer;
    }
    return sum;
  }
};

/// For fewer than 2^31 positions.
template <int Arrays>
using SmallIndexer = Indexer<Arrays, kMaxAxes, int>;

/// The extent of one array of a loop nest, each of whose positions starts a run of `run` elements.
template <int Arrays>
Extent extent_of(const void* data, int width, const Axes<Arrays>& axes, int array, int64_t run = 1) {
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  Extent extent{start, start + run * width};
  for (int i = 0; i < axes.rank; ++i) {
    const int64_t reach = (axes.size[i] - 1) * axes.stride[array][i] * width;
    (reach < 0 ? extent.begin : extent.end) += reach;
  }
  return extent;
}

inline Extent extent_of_rows(const void* data, int width, int64_t rows, int64_t row_stride, int64_t columns) {
  return extent_of(data, width, Axes<1>{1, {rows}, {{row_stride}}}, 0, columns);
}

/// Whether one array's strides are all whole packs of `lanes` elements.
template <int Arrays>
bool strides_divide(const Axes<Arrays>& axes, int array, int lanes) {
  for (int i = 0; i < axes.rank; ++i) {
    if (axes.size[i] > 1 && axes.stride[array][i] % lanes != 0) return false;
  }
  return true;
}

/// Whether every position of one array lies on a boundary of packs of `lanes` elements.
template <int Arrays>
bool starts_aligned(const void* data, int width, const Axes<Arrays>& axes, int array, int lanes) {
  return misalignment(data, std::min(kPackBytes, lanes * width)) == 0 && strides_divide(axes, array, lanes);
}

EAVES_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
EAVES_DEVICE int lane_index() { return thread_index() & (kWarp - 1); }
EAVES_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarp); }
EAVES_DEVICE int block_threads() { return static_cast<int>(blockDim.x); }
EAVES_DEVICE int64_t block_index() { return blockIdx.x; }

}  // namespace eaves::cuda
