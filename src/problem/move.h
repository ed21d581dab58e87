#pragma once

#include <span>

#include "core/axes.h"

namespace eaves {

/// A bit-for-bit strided copy between arrays that do not overlap. The output's strides are positive and
/// descending. `width` is 1, 2, 4, 8 or 16 bytes, and both addresses are multiples of it.
struct MoveProblem {
  enum Array : std::uint8_t { kOut, kIn };
  const void* in;
  void* out;
  int width;
  Axes<2> axes;

  /// Brings axes of any order and direction into that form.
  void follow_output() {
    const auto first = flip_axes(axes, kOut);
    out = advanced(out, first[kOut] * width);
    in = advanced(in, first[kIn] * width);
    collapse(axes, kOut);
  }
};

/// Each output row is the same row of every piece in turn; rows have unit stride within. Pieces that
/// cannot be seen this way arrive as MoveProblems instead. No piece is empty.
struct ConcatProblem {
  struct Piece {
    const void* data;
    int64_t columns;
    int64_t row_stride;
  };
  std::span<const Piece> pieces;
  void* out;
  int width;
  int64_t rows;
  int64_t columns;
  int64_t out_row_stride;
};

}  // namespace eaves
