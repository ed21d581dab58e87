#include <algorithm>
#include <numbers>

#include "core/axes.h"
#include "core/small_vector.h"
#include "eaves/softmax.h"
#include "ops/call.h"
#include "problem/softmax.h"

namespace eaves {
namespace {

using Stack = MergeProblem::Stack;

/// Tracks the types that the next value or output may have: f32 mixes with one 16-bit type.
class ValueTypes {
 public:
  void admit(const Argument& value) {
    value.require_type(allowed_);
    if (value.type() == DType::f64) {
      allowed_ = DType::f64;
    } else if (kHalves.has(value.type())) {
      allowed_ = {value.type(), DType::f32};
    } else if (allowed_.has(DType::f64)) {
      allowed_ = kHalves | DType::f32;
    }
  }

 private:
  Types allowed_ = kFloats;
};

/// The rows of a value and its lse, less the `leading` axis of parts: unit axes dropped, nothing merged.
Axes<2> rows_of(const Argument& value, const Argument& lse, int leading) {
  Axes<2> rows;
  for (int axis = leading; axis < lse.rank(); ++axis) {
    add_axis(rows, lse.size(axis), {value.stride(axis), lse.stride(axis)});
  }
  if (rows.rank == 0) push_axis(rows, 1, {});
  return rows;
}

Stack stack_of(const Argument& value, const Argument& lse, bool stacked) {
  return {.value = value.input(),
          .lse = lse.data(),
          .feature_stride = value.run_stride(),
          .depth_stride = {stacked ? value.stride(0) : 0, stacked ? lse.stride(0) : 0},
          .rows = rows_of(value, lse, stacked ? 1 : 0)};
}

/// Merges the neighbouring axes that the output and every stack can merge.
void collapse_together(Axes<2>& out, std::span<Stack> stacks) {
  for (int axis = out.rank - 1; axis > 0; --axis) {
    const auto joins = [&](const Axes<2>& rows) { return joins_outer(rows, axis - 1, axis); };
    if (!joins(out) || !std::ranges::all_of(stacks, joins, &Stack::rows)) continue;
    const auto join = [&](Axes<2>& rows) {
      rows.size[axis] *= rows.size[axis - 1];
      std::shift_left(rows.size + axis - 1, rows.size + rows.rank, 1);
      for (auto& strides : rows.stride) std::shift_left(strides + axis - 1, strides + rows.rank, 1);
      --rows.rank;
    };
    join(out);
    for (Stack& stack : stacks) join(stack.rows);
  }
}

/// What the stacked and the listed form share: the outputs, and the step to the back end.
struct Merge {
  Merge(Device device, const MutableView& out, const MutableView& out_lse, double base, const Context& context)
      : call("merge_attention", device, context),
        value(call.output("out[0] (value)", out)),
        lse(call.output("out[1] (lse)", out_lse)),
        base_two(base == 2) {
    if (!base_two && base != std::numbers::e) call.refuse("base", "be e or 2", text(base));
    value.require_apart(lse);
  }

  void check_part(const Argument& part_value, const Argument& part_lse, int least_rank) {
    types.admit(part_value);
    part_lse.require_type(compute_type(part_value.type()));
    part_value.require_rank_at_least(least_rank);
    part_lse.require_shape(without(part_value.shape(), part_value.rank() - 1));
  }

  void check_outputs(const Dims& shape) {
    value.require_shape(shape);
    check_part(value, lse, 1);
  }

  void run(std::span<Stack> stacks, int64_t depth) const {
    if (lse.empty()) return;
    MergeProblem problem{.stacks = stacks,
                         .depth = depth,
                         .out = value.output(),
                         .out_lse = lse.address(),
                         .features = value.size(-1),
                         .out_feature_stride = value.run_stride(),
                         .rows = rows_of(value, lse, 0),
                         .base_two = base_two};
    collapse_together(problem.rows, stacks);
    call.run(problem);
  }

  Call call;
  Target value;
  Target lse;
  bool base_two;
  ValueTypes types;
};

}  // namespace

void merge_attention(const View& values, const View& lse, const MutableView& out, const MutableView& out_lse,
                     const MergeAttentionOptions& options, const Context& context) {
  Merge merge(values.device(), out, out_lse, options.base, context);
  const Argument all_values = merge.call.input("values", values);
  const Argument all_lse = merge.call.input("lse", lse);
  merge.check_part(all_values, all_lse, 2);
  merge.check_outputs(without(values.shape(), 0));
  const int64_t parts = all_values.size(0);
  merge.value.require_apart_or_slice(all_values, 0, parts);
  merge.lse.require_apart_or_slice(all_lse, 0, parts);
  merge.value.require_apart(all_lse);
  merge.lse.require_apart(all_values);
  Stack stack = stack_of(all_values, all_lse, true);
  merge.run({&stack, 1}, parts);
}

void merge_attention(std::span<const View> values, std::span<const View> lse, const MutableView& out,
                     const MutableView& out_lse, const MergeAttentionOptions& options, const Context& context) {
  Merge merge(values.empty() ? out.device() : values[0].device(), out, out_lse, options.base, context);
  const auto parts = static_cast<int64_t>(values.size());
  if (lse.size() != values.size()) {
    merge.call.refuse("lse", text("list ", parts, " arrays, as values does"),
                      text(static_cast<int64_t>(lse.size())));
  }
  const Dims& shape = values.empty() ? out.shape() : values[0].shape();
  SmallVector<Stack, 16> stacks(values.size());
  for (int64_t part = 0; part < parts; ++part) {
    const Argument part_value = merge.call.input({"values", part}, values[part]);
    const Argument part_lse = merge.call.input({"lse", part}, lse[part]);
    part_value.require_shape(shape);
    merge.check_part(part_value, part_lse, 1);
    merge.value.require_apart_or_same(part_value);
    merge.lse.require_apart_or_same(part_lse);
    merge.value.require_apart(part_lse);
    merge.lse.require_apart(part_value);
    stacks->push_back(stack_of(part_value, part_lse, false));
  }
  merge.check_outputs(shape);
  merge.run(*stacks, 1);
}

}  // namespace eaves
