#include "eaves/move.h"

#include "core/axes.h"
#include "ops/engines.h"

namespace eaves {
namespace {

/// Axis i of out comes from axis source_of(i) of x.
template <class SourceOf>
void move_axes(const Call& call, const Argument& x, const Target& out, SourceOf source_of) {
  if (out.empty()) return;
  MoveProblem problem;
  problem.in = x.data();
  problem.out = out.address();
  problem.width = x.width();
  for (int axis = 0; axis < out.rank(); ++axis) {
    add_axis(problem.axes, out.size(axis), {out.stride(axis), x.stride(source_of(axis))});
  }
  run_move(call, problem);
}

}  // namespace

void copy(const View& x, const MutableView& out, const CopyOptions& options, const Context& context) {
  const Call call("copy", x.device(), context);
  const Argument source = call.input("x", x);
  const Target result = call.output("out", out);
  const bool converts = options.alpha.has_value() || x.dtype() != out.dtype();
  if (converts) {
    source.require_type(kAnyFloats);
    result.require_type(kAnyFloats);
  }
  result.require_shape(x.shape());
  result.require_apart_or_same(source);
  if (converts) {
    const auto alpha = call.scalar("alpha", options.alpha.value_or(1.0), compute_type(x.dtype(), out.dtype()));
    result.require_apart(alpha);
    run_map(call, MapOp::scale, source, Argument::absent(), result, alpha.factor());
  } else if (!coincide(result.bytes(), source.bytes())) {
    move_axes(call, source, result, [](int axis) { return axis; });
  }
}

void permute(const View& x, const Dims& axes, const MutableView& out, const Context& context) {
  const Call call("permute", x.device(), context);
  const Argument source = call.input("x", x);
  const Target result = call.output("out", out);
  const int rank = x.rank();
  const auto refuse_axes = [&] {
    call.refuse("axes", text("name each of the ", rank, " axes of x once"), text(axes));
  };
  if (axes.size() != rank) refuse_axes();
  Dims shape = axes;
  unsigned seen = 0;
  for (int place = 0; place < rank; ++place) {
    const int axis = call.axis("axes", axes[place], rank);
    if ((seen >> axis & 1U) != 0) refuse_axes();
    seen |= 1U << axis;
    shape[place] = source.size(axis);
  }
  result.require_type(x.dtype());
  result.require_shape(shape);
  result.require_apart(source);
  move_axes(call, source, result, [&](int axis) { return static_cast<int>(axes[axis]); });
}

}  // namespace eaves
