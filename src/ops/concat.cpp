#include <optional>

#include "core/axes.h"
#include "core/small_vector.h"
#include "eaves/move.h"
#include "ops/engines.h"

namespace eaves {
namespace {

using Piece = ConcatProblem::Piece;

Argument piece_of(const Call& call, std::span<const View> arrays, std::size_t index) {
  return call.input({"arrays", static_cast<int64_t>(index)}, arrays[index]);
}

/// Sees arrays as rows of unit-stride runs, cut where the joined axis lies in the output's memory.
class RowCutter {
 public:
  RowCutter(const Argument& out, int joined) : joined_(joined) {
    for (int axis = 0; axis < out.rank(); ++axis) {
      if (axis == joined || out.size(axis) > 1) push_axis(order_, out.size(axis), {out.stride(axis), axis});
    }
    sort_axes(order_, 0);
  }

  /// The array's rows, counted in bytes.
  [[nodiscard]] std::optional<Piece> cut(const Argument& array) const {
    int place = order_.rank;
    int64_t columns = 1;
    for (bool in_run = true; in_run;) {
      const int axis = axis_at(--place);
      if (array.size(axis) > 1 && array.stride(axis) != columns) return std::nullopt;
      columns *= array.size(axis);
      in_run = axis != joined_;
    }
    for (int outer = 1; outer < place; ++outer) {
      if (array.stride(axis_at(outer - 1)) != array.stride(axis_at(outer)) * order_.size[outer])
        return std::nullopt;
    }
    const int64_t row_stride = place > 0 ? array.stride(axis_at(place - 1)) : columns;
    return Piece{
        .data = array.data(), .columns = columns * array.width(), .row_stride = row_stride * array.width()};
  }

 private:
  [[nodiscard]] int axis_at(int place) const { return static_cast<int>(order_.stride[1][place]); }

  int joined_;
  /// The output's strides, and beside them the axes' numbers.
  Axes<2> order_;
};

/// Returns false, having done nothing, unless every array is a matrix of rows.
bool join_rows(const Call& call, std::span<const View> arrays, const Target& out, int axis, int64_t bytes) {
  const RowCutter cutter(out, axis);
  const std::optional<Piece> whole = cutter.cut(out);
  if (!whole || whole->row_stride < 0) return false;
  const auto bits_of = [](const Piece& piece) {
    return address_bits(piece.data) | piece.columns | piece.row_stride;
  };
  int64_t bits = bits_of(*whole);
  SmallVector<Piece, 64> pieces(arrays.size());
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const Argument array = piece_of(call, arrays, index);
    if (array.empty()) continue;
    const std::optional<Piece> piece = cutter.cut(array);
    if (!piece) return false;
    bits |= bits_of(*piece);
    pieces->push_back(*piece);
  }
  if (pieces->size() == 1) return false;
  const int shift = widest_shift(bits);
  for (Piece& piece : *pieces) {
    piece.columns >>= shift;
    piece.row_stride >>= shift;
  }
  call.run(ConcatProblem{.pieces = *pieces,
                         .out = out.address(),
                         .width = 1 << shift,
                         .rows = bytes / whole->columns,
                         .columns = whole->columns >> shift,
                         .out_row_stride = whole->row_stride >> shift});
  return true;
}

void move_pieces(const Call& call, std::span<const View> arrays, const Target& out, int joined) {
  int64_t start = 0;
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const Argument array = piece_of(call, arrays, index);
    if (array.empty()) continue;
    MoveProblem problem;
    problem.in = array.data();
    problem.out = advanced(out.address(), start * out.stride(joined) * out.width());
    problem.width = out.width();
    for (int axis = 0; axis < out.rank(); ++axis) {
      add_axis(problem.axes, array.size(axis), {out.stride(axis), array.stride(axis)});
    }
    run_move(call, problem);
    start += array.size(joined);
  }
}

}  // namespace

void concat(std::span<const View> arrays, const MutableView& out, const ConcatOptions& options,
            const Context& context) {
  const Call call("concat", arrays.empty() ? out.device() : arrays[0].device(), context);
  if (arrays.empty()) call.refuse("arrays", "hold at least one array", "none");
  const Argument first = piece_of(call, arrays, 0);
  const Target result = call.output("out", out);
  first.require_rank_at_least(1);
  const int axis = call.axis("axis", options.axis, first.rank());
  Dims shape = first.shape();
  int64_t length = 0;
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const Argument array = piece_of(call, arrays, index);
    require_movable(array, first.type());
    shape[axis] = array.size(axis);
    if (array.shape() != shape) {
      array.refuse_shape(text("match shape ", first.shape(), " of arrays[0] except along axis ", axis));
    }
    if (__builtin_add_overflow(length, shape[axis], &length)) array.refuse_shape("keep the total under 2^63");
    result.require_apart(array);
  }
  shape[axis] = length;
  require_movable(result, first.type());
  result.require_shape(shape);
  if (result.empty()) return;
  if (!join_rows(call, arrays, result, axis, out.size() * result.width()))
    move_pieces(call, arrays, result, axis);
}

}  // namespace eaves
