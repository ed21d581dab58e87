#include "ops/engines.h"

#include <algorithm>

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
  problem.follow_output();
  choose_width(problem);
  call.run(problem);
}

void run_map(const Call& call, MapOp op, std::initializer_list<const Argument*> inputs,
             std::initializer_list<const Target*> outputs, const MapOptions& options) {
  const Target& first = **outputs.begin();
  if (first.empty()) return;
  std::array<const Argument*, MapArrays::kArrays> arrays{};
  std::ranges::copy(outputs, &arrays[MapArrays::kOut]);
  std::ranges::copy(inputs, &arrays[MapArrays::kIn]);
  MapProblem problem;
  for (int axis = -std::max(1, first.rank()); axis < 0; ++axis) {
    // A lone element keeps an axis, and counts as contiguous along it.
    const bool lone = axis == -1 && problem.axes.rank == 0 && first.size(axis) == 1;
    if (first.size(axis) == 1 && !lone) continue;
    PerArray<MapArrays::kArrays> strides{};
    for (int i = 0; i < MapArrays::kArrays; ++i) {
      if (arrays[i] != nullptr) strides[i] = lone ? arrays[i]->run_stride() : arrays[i]->stride(axis);
    }
    push_axis(problem.axes, first.size(axis), strides);
  }
  const auto start = flip_axes(problem.axes, MapArrays::kOut);
  collapse(problem.axes, MapArrays::kOut);
  for (int i = 0; const Target* out : outputs) {
    problem.out[i] = {advanced(out->address(), start[MapArrays::kOut + i] * out->width()), out->type()};
    ++i;
  }
  for (int i = 0; const Argument* in : inputs) {
    problem.in[i] = {advanced(in->data(), start[MapArrays::kIn + i] * in->width()), in->type()};
    ++i;
  }
  problem.op = op;
  problem.options = options;
  call.run(problem);
}

}  // namespace eaves
