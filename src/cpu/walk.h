#pragma once

// Scalar helpers for stepping through arrays.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/axes.h"

namespace eaves::cpu {

/// For operands that are not negative. A 64-bit division takes up to 90 cycles on Skylake, which shows in
/// small calls.
constexpr int64_t divide(int64_t count, int64_t step) {
  if (((count | step) >> 32) != 0) return count / step;
  return static_cast<std::uint32_t>(count) / static_cast<std::uint32_t>(step);
}
constexpr int64_t divide_up(int64_t count, int64_t step) { return divide(count + step - 1, step); }
constexpr int64_t round_up(int64_t count, int64_t step) { return divide_up(count, step) * step; }

template <class T>
inline constexpr int64_t kBytes = sizeof(T);

inline Input advance(Input array, int64_t elements) {
  return {static_cast<const std::byte*>(array.data) + elements * size_of(array.type), array.type};
}

inline Output advance(Output array, int64_t elements) {
  return {static_cast<std::byte*>(array.data) + elements * size_of(array.type), array.type};
}

inline Input as_input(Output array) { return {array.data, array.type}; }

/// An element of an i32 or i64 array.
inline int64_t index_at(Input indices, int64_t offset) {
  return indices.type == DType::i32 ? static_cast<const std::int32_t*>(indices.data)[offset]
                                    : static_cast<const int64_t*>(indices.data)[offset];
}

template <class C>
C value_of(Factor factor) {
  return factor.data != nullptr ? *static_cast<const C*>(factor.data) : static_cast<C>(factor.value);
}

/// A position in a loop nest, with each array's offset there.
template <int Arrays>
class Cursor {
 public:
  Cursor(const Axes<Arrays>& axes, int64_t position) : axes_(axes) {
    for (int axis = axes.rank - 1; axis >= 0; --axis) {
      index_[axis] = 0;
      if (position == 0) continue;
      const int64_t outer = divide(position, axes.size[axis]);
      move(axis, position - outer * axes.size[axis]);
      position = outer;
    }
  }

  [[nodiscard]] const PerArray<Arrays>& offsets() const { return offsets_; }
  [[nodiscard]] int64_t index(int axis) const { return index_[axis]; }
  /// The positions from here to the end of the innermost axis.
  [[nodiscard]] int64_t run() const { return axes_.inner_size() - index_[axes_.rank - 1]; }

  /// Moves on by at most run() positions.
  void step(int64_t count = 1) {
    int axis = axes_.rank - 1;
    move(axis, count);
    for (; axis > 0 && index_[axis] == axes_.size[axis]; --axis) {
      move(axis, -axes_.size[axis]);
      move(axis - 1, 1);
    }
  }

 private:
  void move(int axis, int64_t count) {
    index_[axis] += count;
    for (int array = 0; array < Arrays; ++array) offsets_[array] += count * axes_.stride[array][axis];
  }

  const Axes<Arrays>& axes_;
  int64_t index_[kMaxAxes];
  PerArray<Arrays> offsets_{};
};

template <int Arrays>
PerArray<Arrays> strides_of(const Axes<Arrays>& axes, int axis) {
  PerArray<Arrays> strides;
  for (int array = 0; array < Arrays; ++array) strides[array] = axes.stride[array][axis];
  return strides;
}

/// Makes each position along `axis` stand for a block of `length` of them.
template <int Arrays>
void cut_into_blocks(Axes<Arrays>& axes, int axis, int64_t length) {
  axes.size[axis] = divide_up(axes.size[axis], length);
  for (int array = 0; array < Arrays; ++array) axes.stride[array][axis] *= length;
}

}  // namespace eaves::cpu
