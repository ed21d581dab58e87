#include "problem/take.h"

#include "core/axes.h"
#include "cpu/walk.h"
#include "eaves/move.h"
#include "ops/engines.h"

namespace eaves {
namespace {

void check_indices(const Argument& indices, int64_t length) {
  if (indices.empty()) return;
  const Axes<1> axes = loop_over<1>(indices.shape(), indices.rank(), 0,
                                    [&](int axis) { return PerArray<1>{indices.stride(axis)}; });
  cpu::Cursor<1> cursor(axes, 0);
  for (int64_t left = axes.count(); left > 0; --left, cursor.step()) {
    const int64_t index = cpu::index_at(indices.input(), cursor.offsets()[0]);
    if (index < 0 || index >= length) {
      indices.refuse(text("be at least 0 and below the ", length, " rows of x"), text(index));
    }
  }
}

}  // namespace

Dims take_shape(const Dims& shape, const Dims& indices_shape) {
  const int rank = indices_shape.size() + shape.size() - 1;
  if (rank > kMaxRank) {
    throw ValueError(
        complaint("take", "indices", text("give a result of at most ", kMaxRank, " axes"), text(rank)));
  }
  Dims result = indices_shape;
  for (int axis = 1; axis < shape.size(); ++axis) result.push_back(shape[axis]);
  return result;
}

void take(const View& x, const View& indices, const MutableView& out, const Context& context) {
  const Call call("take", x.device(), context);
  const Argument source = call.input("x", x);
  const Argument picks = call.input("indices", indices);
  const Target result = call.output("out", out);
  source.require_rank_at_least(1);
  picks.require_type(kIndices);
  require_movable(result, x.dtype());
  result.require_shape(take_shape(x.shape(), indices.shape()));
  result.require_apart(source, picks);
  if (call.on_cpu()) check_indices(picks, source.size(0));
  if (result.empty()) return;
  using enum TakeProblem::Array;
  const int width = source.width();
  Axes<3> runs;
  for (int axis = 0; axis < out.rank(); ++axis) {
    const bool picked = axis < indices.rank();
    add_axis(runs, result.size(axis),
             {result.stride(axis) * width, picked ? 0 : source.stride(axis - indices.rank() + 1) * width,
              picked ? picks.stride(axis) : 0});
  }
  collapse(runs, kOut);
  int64_t run_bytes = width;
  if (runs.inner_stride(kOut) == width && runs.inner_stride(kX) == width && runs.inner_stride(kIndices) == 0) {
    run_bytes *= runs.size[--runs.rank];
    collapse(runs, kOut);
  }
  call.run(TakeProblem{.x = x.data(),
                       .out = out.data(),
                       .indices = picks.input(),
                       .length = source.size(0),
                       .index_bytes = source.stride(0) * width,
                       .run_bytes = run_bytes,
                       .runs = runs});
}

}  // namespace eaves
