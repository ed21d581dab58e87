#include "eaves/blas.h"

#include "core/axes.h"
#include "ops/engines.h"
#include "problem/reduce.h"

namespace eaves {
namespace {

void require_vector(const Argument& vector) {
  vector.require_type(kAnyFloats);
  vector.require_rank(1);
}

void require_scalar_result(const Target& out, DType data) {
  out.require_type(compute_type(data));
  out.require_rank(0);
}

Types vector_types_for(DType matrix) {
  if (kFp8.has(matrix)) return kHalves | Types{matrix, DType::f32};
  return {matrix, compute_type(matrix)};
}

/// A vector read from its far end if `reversed`, which turns a stride of -1 into a contiguous run.
struct Walk {
  Walk(const Argument& vector, bool reversed) : data(vector.data()), stride(vector.run_stride()) {
    if (!reversed) return;
    data = advanced(data, stride * (vector.size(0) - 1) * vector.width());
    stride = -stride;
  }
  const void* data;
  int64_t stride;
};

}  // namespace

void gemv(const View& a, const View& x, const MutableView& out, const GemvOptions& options,
          const Context& context) {
  const Call call("gemv", a.device(), context);
  const Argument matrix = call.input("a", a);
  const Argument vector = call.input("x", x);
  const Argument row_scale = call.input("row_scale", options.row_scale);
  const Target result = call.output("out", out);
  const DType compute = compute_type(a.dtype(), out.dtype());
  matrix.require_type(kAnyFloats);
  vector.require_type(vector_types_for(a.dtype()));
  result.require_type(kAnyFloats);
  row_scale.require_type(compute);
  const auto alpha = call.scalar("alpha", options.alpha, compute);
  const auto beta = call.scalar("beta", options.beta, compute);
  matrix.require_rank(2);
  vector.require_shape({matrix.size(1)});
  result.require_shape({matrix.size(0)});
  row_scale.require_shape(out.shape());
  result.require_apart(matrix, vector, row_scale, alpha, beta);
  if (result.empty()) return;
  MatvecProblem problem;
  problem.a = matrix.input();
  problem.x = vector.input();
  problem.out = result.output();
  problem.outputs = matrix.size(0);
  // A single row or column is contiguous along its length, not across it.
  problem.a_output_stride = matrix.stride(0);
  problem.out_stride = result.run_stride();
  push_axis(problem.terms, matrix.size(1), {matrix.stride(1), vector.run_stride()});
  problem.alpha = alpha.factor();
  problem.beta = beta.factor();
  problem.row_scale = row_scale.data();
  problem.row_scale_stride = row_scale.run_stride();
  call.run(problem);
}

void dot(const View& x, const View& y, const MutableView& out, const Context& context) {
  const Call call("dot", x.device(), context);
  const Argument left = call.input("x", x);
  const Argument right = call.input("y", y);
  const Target result = call.output("out", out);
  require_vector(left);
  right.require_like(left);
  require_scalar_result(result, x.dtype());
  result.require_apart(left, right);
  const bool reversed = left.stride(0) < 0 && right.stride(0) < 0;
  const Walk x_walk(left, reversed);
  const Walk y_walk(right, reversed);
  call.run(DotProblem{.type = x.dtype(),
                      .x = x_walk.data,
                      .y = y_walk.data,
                      .out = out.data(),
                      .count = left.size(0),
                      .x_stride = x_walk.stride,
                      .y_stride = y_walk.stride});
}

void nrm2(const View& x, const MutableView& out, const Context& context) {
  const Call call("nrm2", x.device(), context);
  const Argument vector = call.input("x", x);
  const Target result = call.output("out", out);
  require_vector(vector);
  require_scalar_result(result, x.dtype());
  result.require_apart(vector);
  const Walk walk(vector, vector.stride(0) < 0);
  call.run(Nrm2Problem{
      .type = x.dtype(), .x = walk.data, .out = out.data(), .count = vector.size(0), .stride = walk.stride});
}

void axpy(const Scalar& alpha, const View& x, const MutableView& y, const Context& context) {
  const Call call("axpy", x.device(), context);
  const Argument source = call.input("x", x);
  const Target result = call.output("y", y);
  require_vector(source);
  result.require_like(source);
  const auto scalar = call.scalar("alpha", alpha, compute_type(x.dtype()));
  result.require_apart(source, scalar);
  run_map(call, MapOp::axpy, {&source, &result}, {&result}, {.alpha = scalar.factor()});
}

void scal(const Scalar& alpha, const MutableView& x, const Context& context) {
  const Call call("scal", x.device(), context);
  const Target result = call.output("x", x);
  require_vector(result);
  const auto scalar = call.scalar("alpha", alpha, compute_type(x.dtype()));
  result.require_apart(scalar);
  run_map(call, MapOp::scale, {&result}, {&result}, {.alpha = scalar.factor()});
}

}  // namespace eaves
