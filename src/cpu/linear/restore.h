#pragma once

// A weight of any format and layout, as rows of the compute type.

#include "cpu/engine/grid.h"
#include "problem/linear.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

inline constexpr int64_t kMostRestoredColumns = 1024;

/// A part of a matrix.
struct Patch {
  int64_t row;
  int64_t column;
  Extent extent;
};

template <class C>
void widen(const Plane& plane, Patch patch, C* to, int64_t pitch) {
  widen(Input{plane.at(patch.row, patch.column), plane.type}, {plane.row_stride, plane.column_stride},
        patch.extent, to, pitch);
}

/// Like widen. What lies between the rows must be zero.
void widen_scales(const Plane& scales, Patch patch, float* to, int64_t pitch);

/// Leaves out the factor. The patch starts at an even column, and `pitch` is whole vectors.
template <class C>
void restore(const Weight& weight, Patch patch, C* to, int64_t pitch);

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
