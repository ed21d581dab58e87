#include "eaves/sum.h"

#include "core/axes.h"
#include "ops/engines.h"
#include "problem/reduce.h"

namespace eaves {

void add(const View& a, const View& b, const MutableView& out, const Context& context) {
  const Call call("add", a.device(), context);
  const Argument left = call.input("a", a);
  const Argument right = call.input("b", b);
  const Target result = call.output("out", out);
  left.require_type(kAnyFloats);
  right.require_type(a.dtype());
  result.require_type(a.dtype());
  if (a.shape() == b.shape()) {
    result.require_shape(a.shape());
  } else {
    result.require_shape(broadcast_shape(left, right));
  }
  result.require_apart_or_same(left);
  result.require_apart_or_same(right);
  run_map(call, MapOp::axpy, {&left, &right}, {&result});
}

void column_sum(const View& x, const MutableView& out, const ColumnSumOptions& options,
                const Context& context) {
  const Call call("column_sum", x.device(), context);
  const Argument terms = call.input("x", x);
  const Target result = call.output("out", out);
  terms.require_type(kAnyFloats);
  result.require_type(kAnyFloats);
  terms.require_rank_at_least(1);
  result.require_shape({terms.size(-1)});
  result.require_apart(terms);
  if (result.empty()) return;
  call.run(MatvecProblem{.a = terms.input(),
                         .x = {},
                         .out = result.output(),
                         .outputs = terms.size(-1),
                         .a_output_stride = terms.run_stride(),
                         .out_stride = result.run_stride(),
                         .terms = loop_over<2>(x.shape(), x.rank() - 1, MatvecProblem::kA,
                                               [&](int axis) { return PerArray<2>{terms.stride(axis), 0}; }),
                         .alpha = {},
                         .beta = {.value = options.accumulate ? 1.0 : 0.0},
                         .row_scale = nullptr,
                         .row_scale_stride = 0});
}

}  // namespace eaves
