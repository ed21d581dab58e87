#pragma once

// Building the loop nests of Problems.

#include <array>
#include <cstdlib>
#include <utility>

#include "core/operand.h"

namespace eaves {

template <int Arrays>
using PerArray = std::array<int64_t, static_cast<std::size_t>(Arrays)>;

template <int Arrays>
void push_axis(Axes<Arrays>& axes, int64_t size, const PerArray<Arrays>& strides) {
  axes.size[axes.rank] = size;
  for (int array = 0; array < Arrays; ++array) axes.stride[array][axes.rank] = strides[array];
  ++axes.rank;
}

/// Appends an inner axis, unless its size is 1.
template <int Arrays>
void add_axis(Axes<Arrays>& axes, int64_t size, const PerArray<Arrays>& strides) {
  if (size != 1) push_axis(axes, size, strides);
}

template <int Arrays>
void swap_axes(Axes<Arrays>& axes, int first, int second) {
  std::swap(axes.size[first], axes.size[second]);
  for (auto& strides : axes.stride) std::swap(strides[first], strides[second]);
}

/// Puts the axes in the order of one array's memory. Ties keep their order.
template <int Arrays>
void sort_axes(Axes<Arrays>& axes, int key) {
  for (int next = 1; next < axes.rank; ++next) {
    for (int axis = next; axis > 0 && std::abs(axes.stride[key][axis - 1]) < std::abs(axes.stride[key][axis]);
         --axis) {
      swap_axes(axes, axis - 1, axis);
    }
  }
}

/// Whether in every array one step along `outer` is a whole run along `inner`.
template <int Arrays>
bool joins_outer(const Axes<Arrays>& axes, int outer, int inner) {
  bool joins = true;
  for (const auto& strides : axes.stride) joins = joins && strides[outer] == strides[inner] * axes.size[inner];
  return joins;
}

/// Sorts the axes by one array's memory and merges neighbours. Where there is no axis, makes a unit one.
template <int Arrays>
void collapse(Axes<Arrays>& axes, int key) {
  if (axes.rank == 0) push_axis(axes, 1, {});
  sort_axes(axes, key);
  int last = 0;
  for (int axis = 1; axis < axes.rank; ++axis) {
    const bool joins = joins_outer(axes, last, axis);
    const int64_t size = joins ? axes.size[last] * axes.size[axis] : axes.size[axis];
    if (!joins) ++last;
    axes.size[last] = size;
    for (auto& strides : axes.stride) strides[last] = strides[axis];
  }
  axes.rank = last + 1;
}

/// One array of a loop nest, with the axes merged that it alone would allow.
template <int Arrays>
Axes<1> axes_of(const Axes<Arrays>& axes, int array) {
  Axes<1> own;
  for (int i = 0; i < axes.rank; ++i) {
    const int64_t stride = axes.stride[array][i];
    if (own.rank == 0 || own.inner_stride(0) != stride * axes.size[i]) own.size[own.rank++] = 1;
    own.size[own.rank - 1] *= axes.size[i];
    own.stride[0][own.rank - 1] = stride;
  }
  return own;
}

/// Reverses the axes along which one array runs backwards. Returns each array's new first element.
template <int Arrays>
PerArray<Arrays> flip_axes(Axes<Arrays>& axes, int key) {
  PerArray<Arrays> first{};
  for (int axis = 0; axis < axes.rank; ++axis) {
    if (axes.stride[key][axis] >= 0) continue;
    for (int array = 0; array < Arrays; ++array) {
      int64_t& stride = axes.stride[array][axis];
      first[array] += stride * (axes.size[axis] - 1);
      stride = -stride;
    }
  }
  return first;
}

/// The collapsed loop over the first `rank` axes of a shape, apart from `skipped`, in the order of array `key`.
/// strides_of(axis) gives every array's stride.
template <int Arrays, class StridesOf>
Axes<Arrays> loop_over(const Dims& shape, int rank, int key, StridesOf strides_of, int skipped = -1) {
  Axes<Arrays> axes;
  for (int axis = 0; axis < rank; ++axis) {
    if (axis != skipped) add_axis(axes, shape[axis], strides_of(axis));
  }
  collapse(axes, key);
  return axes;
}

inline const void* advanced(const void* data, int64_t bytes) {
  return static_cast<const std::byte*>(data) + bytes;
}
inline void* advanced(void* data, int64_t bytes) { return static_cast<std::byte*>(data) + bytes; }

}  // namespace eaves
