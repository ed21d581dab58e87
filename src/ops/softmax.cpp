#include "eaves/softmax.h"

#include <algorithm>

#include "core/axes.h"
#include "ops/call.h"
#include "problem/softmax.h"

namespace eaves {
namespace {

/// The options that turn products or inputs into scores.
struct Masking {
  template <class Options>
  Masking(const Call& call, const Options& options, const Argument& scores, DType compute)
      : mask(call.input("mask", options.mask)),
        lengths(call.input("lengths", options.lengths)),
        scale(options.scale),
        causal(options.causal),
        causal_offset(scores.size(-1) - scores.size(-2) + 1) {
    mask.require_type({DType::boolean, scores.type(), compute});
    lengths.require_type(kIndices);
    mask.require_broadcast_to(scores.shape());
    if (lengths.present()) {
      lengths.require_rank(std::max(scores.rank() - 1, 0));
      lengths.require_broadcast_to(without(scores.shape(), scores.rank() - 1));
    }
  }

  /// `axis` counts from the end.
  [[nodiscard]] Scoring scoring(int axis) const {
    return {.scale = scale,
            .mask = mask.input(),
            .mask_column_stride = mask.stride(axis),
            .lengths = lengths.input(),
            .causal = causal,
            .causal_offset = causal_offset};
  }

  Argument mask;
  Argument lengths;
  double scale;
  bool causal;
  int64_t causal_offset;
};

/// As in NumPy and PyTorch, a 0-d array is one row of one element.
int softmax_axis(const Call& call, int axis, int rank) { return call.axis("axis", axis, std::max(rank, 1)); }

void run_softmax(const char* operation, SoftmaxForm form, const View& x, const MutableView& out,
                 const SoftmaxOptions& options, const Context& context) {
  const Call call(operation, x.device(), context);
  const Argument scores = call.input("x", x);
  const Target result = call.output("out", out);
  scores.require_type(kFloats);
  result.require_type(kFloats);
  const int rank = x.rank();
  const int axis = softmax_axis(call, options.axis, rank);
  if ((options.causal || options.lengths) && axis < rank - 1) {
    call.refuse("axis", options.causal ? "be the last with causal" : "be the last with lengths",
                text(options.axis));
  }
  const Masking masking(call, options, scores, compute_type(x.dtype(), out.dtype()));
  const bool reduces = form == SoftmaxForm::logsumexp;
  if (reduces) {
    result.require_shape(without(x.shape(), axis));
    result.require_apart(scores);
  } else {
    result.require_shape(x.shape());
    result.require_apart_or_same(scores);
  }
  result.require_apart(masking.mask, masking.lengths);
  if (result.empty()) return;
  const auto strides_of = [&](int row_axis) {
    return PerArray<5>{result.stride(reduces && row_axis > axis ? row_axis - 1 : row_axis),
                       scores.stride(row_axis), masking.mask.stride(row_axis - rank),
                       masking.lengths.stride(row_axis), options.causal && row_axis == rank - 2 ? 1 : 0};
  };
  call.run(SoftmaxProblem{.form = form,
                          .x = scores.input(),
                          .out = result.output(),
                          .scoring = masking.scoring(axis - rank),
                          .columns = scores.size(axis),
                          .x_column_stride = scores.run_stride(axis),
                          .out_column_stride = reduces ? 0 : result.run_stride(axis),
                          .rows = loop_over<5>(x.shape(), rank, SoftmaxProblem::kX, strides_of, axis)});
}

}  // namespace

void softmax(const View& x, const MutableView& out, const SoftmaxOptions& options, const Context& context) {
  run_softmax("softmax", SoftmaxForm::softmax, x, out, options, context);
}

void log_softmax(const View& x, const MutableView& out, const SoftmaxOptions& options, const Context& context) {
  run_softmax("log_softmax", SoftmaxForm::log_softmax, x, out, options, context);
}

void logsumexp(const View& x, const MutableView& out, const SoftmaxOptions& options, const Context& context) {
  run_softmax("logsumexp", SoftmaxForm::logsumexp, x, out, options, context);
}

void softmax_backward(const View& y, const View& dy, const MutableView& out,
                      const SoftmaxBackwardOptions& options, const Context& context) {
  const Call call("softmax_backward", y.device(), context);
  const Argument value = call.input("y", y);
  const Argument gradient = call.input("dy", dy);
  const Target result = call.output("out", out);
  value.require_type(kFloats);
  gradient.require_like(value);
  result.require_like(value);
  const int axis = softmax_axis(call, options.axis, y.rank());
  result.require_apart_or_same(value);
  result.require_apart_or_same(gradient);
  if (result.empty()) return;
  const auto strides_of = [&](int row_axis) {
    return PerArray<3>{result.stride(row_axis), value.stride(row_axis), gradient.stride(row_axis)};
  };
  call.run(SoftmaxBackwardProblem{
      .type = y.dtype(),
      .y = y.data(),
      .dy = dy.data(),
      .out = out.data(),
      .scale = options.scale,
      .columns = value.size(axis),
      .column_stride = {result.run_stride(axis), value.run_stride(axis), gradient.run_stride(axis)},
      .rows = loop_over<3>(y.shape(), y.rank(), SoftmaxBackwardProblem::kY, strides_of, axis)});
}

void matmul_softmax(const View& a, const View& b, const MutableView& out, const MatmulSoftmaxOptions& options,
                    const Context& context) {
  const Call call("matmul_softmax", a.device(), context);
  const Argument left = call.input("a", a);
  const Argument right = call.input("b", b);
  const Target result = call.output("out", out);
  left.require_type(kFloats);
  right.require_type(a.dtype());
  result.require_type(a.dtype());
  left.require_rank_at_least(2);
  right.require_rank_at_least(2);
  if (right.size(-2) != left.size(-1)) {
    right.refuse_shape(text("have ", left.size(-1), " rows, as a of shape ", a.shape(), " has columns"));
  }
  Dims shape = broadcast_shape(left, right, 2);
  shape.push_back(left.size(-2));
  shape.push_back(right.size(-1));
  result.require_shape(shape);
  const Masking masking(call, options, result, compute_type(a.dtype()));
  result.require_apart(left, right, masking.mask, masking.lengths);
  if (result.empty()) return;
  const auto strides_of = [&](int axis) {
    const int from_end = axis - out.rank();
    return PerArray<5>{result.stride(axis), left.stride(from_end), right.stride(from_end),
                       masking.mask.stride(from_end), masking.lengths.stride(axis)};
  };
  call.run(MatmulSoftmaxProblem{
      .type = a.dtype(),
      .a = a.data(),
      .b = b.data(),
      .out = out.data(),
      .scoring = masking.scoring(-1),
      .m = left.size(-2),
      .n = right.size(-1),
      .k = left.size(-1),
      .a_stride = {left.stride(-2), left.run_stride()},
      .b_stride = {right.stride(-2), right.run_stride()},
      .out_stride = {result.stride(-2), result.run_stride()},
      .mask_row_stride = masking.mask.stride(-2),
      .lengths_row_stride = masking.lengths.stride(-1),
      .batches = loop_over<5>(shape, out.rank() - 2, MatmulSoftmaxProblem::kOut, strides_of)});
}

}  // namespace eaves
