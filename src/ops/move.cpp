#include "eaves/move.h"

#include <limits>

#include "core/axes.h"
#include "ops/engines.h"
#include "ops/softcap.h"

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

/// `alpha` or `bias`: a scalar, or else an array that broadcasts to x.
struct CheckedCoefficient {
  Argument array = Argument::absent();
  Factor factor;

  CheckedCoefficient(const Call& call, Name name, const std::optional<Coefficient>& given, Factor otherwise,
                     DType compute, const Target& out)
      : factor(otherwise) {
    if (!given) return;
    if (given->array()) {
      array = call.input(name, given->array());
      array.require_type(compute);
      array.require_broadcast_to(out.shape());
      out.require_apart(array);
    } else {
      const ScalarArgument scalar = call.scalar(name, *given, compute);
      out.require_apart(scalar);
      factor = scalar.factor();
    }
  }
};

}  // namespace

Coefficient::Coefficient(const View& array)
    : Scalar(array.size() == 1 ? Scalar(array) : Scalar(std::numeric_limits<double>::quiet_NaN())) {
  if (array.size() != 1) array_ = array;
}

void copy(const View& x, const MutableView& out, const CopyOptions& options, const Context& context) {
  const Call call("copy", x.device(), context);
  const Argument source = call.input("x", x);
  const Target result = call.output("out", out);
  const bool converts =
      options.alpha || options.bias || options.softcap || !moves_between(x.dtype(), out.dtype());
  if (converts) {
    source.require_type(kAnyFloats | kByteIntegers);
    result.require_type(kAnyFloats);
  }
  result.require_shape(x.shape());
  result.require_apart_or_same(source);
  if (converts) {
    const DType compute = compute_type(x.dtype(), out.dtype());
    const CheckedCoefficient alpha(call, "alpha", options.alpha, MapOptions().alpha, compute, result);
    const CheckedCoefficient bias(call, "bias", options.bias, MapOptions().bias, compute, result);
    const double softcap = checked_softcap(call, options.softcap);
    run_map(call, MapOp::scale, {&source, &alpha.array, &bias.array}, {&result},
            {.alpha = alpha.factor, .bias = bias.factor, .softcap = softcap});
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
  require_movable(result, x.dtype());
  result.require_shape(shape);
  result.require_apart(source);
  move_axes(call, source, result, [&](int axis) { return static_cast<int>(axes[axis]); });
}

}  // namespace eaves
