#include "ops/engines.h"

#include "core/axes.h"

namespace eaves {
namespace {

/// Cuts the bytes that lie together in both arrays into the widest elements that every access allows.
void choose_width(MoveProblem& problem) {
  Axes<2>& axes = problem.axes;
  int64_t run = problem.width;
  if (axes.inner_size() == 1 ||
      (axes.inner_stride(MoveProblem::kOut) == 1 && axes.inner_stride(MoveProblem::kIn) == 1)) {
    run *= axes.size[--axes.rank];
  }
  int64_t bits = run | address_bits(problem.in) | address_bits(problem.out);
  for (const auto& strides : axes.stride) {
    for (int axis = 0; axis < axes.rank; ++axis) bits |= strides[axis] * problem.width;
  }
  const int shift = widest_shift(bits);
  for (auto& strides : axes.stride) {
    for (int axis = 0; axis < axes.rank; ++axis) strides[axis] = (strides[axis] * problem.width) >> shift;
  }
  problem.width = 1 << shift;
  if (run > problem.width || axes.rank == 0) push_axis(axes, run >> shift, {1, 1});
}

}  // namespace

void run_move(const Call& call, MoveProblem& problem) {
  const auto first = flip_axes(problem.axes, MoveProblem::kOut);
  problem.out = advanced(problem.out, first[MoveProblem::kOut] * problem.width);
  problem.in = advanced(problem.in, first[MoveProblem::kIn] * problem.width);
  collapse(problem.axes, MoveProblem::kOut);
  choose_width(problem);
  call.run(problem);
}

void run_map(const Call& call, MapOp op, const Argument& a, const Argument& b, const Target& out,
             Factor alpha) {
  if (out.empty()) return;
  MapProblem problem;
  Axes<3>& axes = problem.axes;
  for (int axis = -out.rank(); axis < 0; ++axis) {
    add_axis(axes, out.size(axis), {out.stride(axis), a.stride(axis), b.stride(axis)});
  }
  if (axes.rank == 0) push_axis(axes, 1, {1, 1, b.run_stride()});
  const auto first = flip_axes(axes, MapProblem::kOut);
  collapse(axes, MapProblem::kOut);
  problem.op = op;
  problem.a = {.data = advanced(a.data(), first[MapProblem::kA] * a.width()), .type = a.type()};
  problem.b = {.data = advanced(b.data(), first[MapProblem::kB] * b.width()), .type = b.type()};
  problem.out = {.data = advanced(out.address(), first[MapProblem::kOut] * out.width()), .type = out.type()};
  problem.alpha = alpha;
  call.run(problem);
}

}  // namespace eaves
