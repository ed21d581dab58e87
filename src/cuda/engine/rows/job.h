#pragma once

// What an operation tells the row engine of its arrays.

#include <algorithm>

#include "core/axes.h"

namespace eaves::cuda {

/// Operands have an element for each column. The arrays after them, such as lengths, have one for each row.
inline constexpr int kMaxRowOperands = 6;
inline constexpr int kRowArrays = 6;

struct RowJob {
  struct Operand {
    /// Null where absent.
    const void* data = nullptr;
    DType type = DType::f32;
    int64_t column_stride = 0;
  };

  int64_t columns = 0;
  /// The first is read, and the layout of its rows decides the plan.
  Operand operands[kMaxRowOperands];
  /// Whether the operation's visible() may hide the end of a row, which is then not read.
  bool ragged = false;
  Axes<kRowArrays> rows;

  /// Whether every operand but a boolean mask has the first one's type.
  [[nodiscard]] bool has_one_type() const {
    return std::ranges::all_of(operands, [&](const Operand& operand) {
      return operand.data == nullptr || operand.type == operands[0].type || operand.type == DType::boolean;
    });
  }

  /// Takes a Problem's row axes. Its array i becomes array places[i], and the others get strides of zero.
  template <int Arrays>
  void set_rows(const Axes<Arrays>& axes, const int (&places)[Arrays]) {
    rows.rank = 0;
    for (int axis = 0; axis < axes.rank; ++axis) {
      PerArray<kRowArrays> strides{};
      for (int array = 0; array < Arrays; ++array) strides[places[array]] = axes.stride[array][axis];
      push_axis(rows, axes.size[axis], strides);
    }
  }
};

/// What the plan needs to know of an operation's arithmetic.
struct RowTraits {
  int compute_width;
  int reductions;
  int state_bytes;
  int run_bytes;
  /// A bit for each operand.
  unsigned read;
  unsigned written;
  unsigned summed = 0;
  unsigned shared = 0;
  bool short_rows = true;
  int held_bytes = 0;
  bool holds_f32 = true;
  bool reads_again = false;
  int least_fill = 0;
};

}  // namespace eaves::cuda
