#include "problem/norm.h"

#include <cmath>

#include "core/axes.h"
#include "eaves/sum.h"
#include "eaves/training.h"
#include "ops/call.h"

namespace eaves {
namespace {

/// What tells the two norms apart, and their numbers.
struct Form {
  bool centred;
  double eps;
  double weight_offset = 0;

  void check(const Call& call, const Argument& weight) const {
    if (std::isnan(eps) || eps < 0) call.refuse("eps", "be at least 0", text(eps));
    if (!std::isfinite(weight_offset)) call.refuse("weight_offset", "be finite", text(weight_offset));
    if (weight_offset != 0 && !weight.present())
      call.refuse("weight_offset", "be 0 without a weight", text(weight_offset));
  }
  [[nodiscard]] double added() const { return weight_offset == 0 ? -0.0 : weight_offset; }
};

/// A weight or a bias.
void check_parameter(const Argument& parameter, const Argument& x) {
  parameter.require_type(x.type() == DType::f32 ? kHalves | DType::f32
                                                : Types{x.type(), compute_type(x.type())});
  parameter.require_shape({x.size(-1)});
}

void run_norm(const Call& call, const Form& form, const View& x, const Argument& weight, const Argument& bias,
              const std::optional<MutableView>& sum, const MutableView& out) {
  const Argument source = call.input("x", x);
  const Target residual = call.output("residual", sum);
  const Target result = call.output("out", out);
  source.require_type(kFloats);
  source.require_rank_at_least(1);
  check_parameter(weight, source);
  check_parameter(bias, source);
  residual.require_type({x.dtype(), compute_type(x.dtype())});
  residual.require_shape(x.shape());
  result.require_like(source);
  form.check(call, weight);
  result.require_apart_or_same(source);
  result.require_apart(weight, bias, residual);
  residual.require_apart(source, weight, bias);
  if (result.empty()) return;
  const auto strides_of = [&](int axis) {
    return PerArray<3>{result.stride(axis), source.stride(axis), residual.stride(axis)};
  };
  call.run(NormProblem{.centred = form.centred,
                       .x = source.input(),
                       .weight = weight.input(),
                       .bias = bias.input(),
                       .residual = residual.output(),
                       .out = out.data(),
                       .eps = form.eps,
                       .weight_offset = form.added(),
                       .columns = source.size(-1),
                       .column_stride = {result.run_stride(), source.run_stride(), residual.run_stride()},
                       .weight_stride = weight.run_stride(),
                       .bias_stride = bias.run_stride(),
                       .rows = loop_over<3>(x.shape(), x.rank() - 1, NormProblem::kX, strides_of)});
}

void run_norm_backward(const char* operation, const Form& form, const View& dy, const View& x,
                       const std::optional<View>& weight, const MutableView& dx,
                       const std::optional<MutableView>& dweight, const std::optional<MutableView>& dbias,
                       const Context& context) {
  const Call call(operation, dy.device(), context);
  const Argument incoming = call.input("dy", dy);
  const Argument source = call.input("x", x);
  const Argument weights = call.input("weight", weight);
  const Target to_x = call.output("out[0] (dx)", dx);
  const Target to_weight = call.output("out[1] (dweight)", dweight);
  const Target to_bias = call.output("out[2] (dbias)", dbias);
  source.require_type(kFloats);
  source.require_rank_at_least(1);
  incoming.require_like(source);
  check_parameter(weights, source);
  to_x.require_like(source);
  for (const Target* sum : {&to_weight, &to_bias}) {
    if (sum->present() && !weights.present()) sum->refuse("be absent without a weight", "an array");
    sum->require_like(weights);
    sum->require_apart(incoming, source, weights, to_x);
  }
  form.check(call, weights);
  to_x.require_apart_or_same(incoming);
  to_x.require_apart(source, weights);
  to_bias.require_apart(to_weight);
  if (to_x.empty()) {
    // Sums over no rows.
    if (dweight) column_sum(dy, *dweight, {}, context);
    if (dbias) column_sum(dy, *dbias, {}, context);
    return;
  }
  const auto strides_of = [&](int axis) {
    return PerArray<3>{to_x.stride(axis), source.stride(axis), incoming.stride(axis)};
  };
  call.run(
      NormBackwardProblem{.centred = form.centred,
                          .x = source.input(),
                          .dy = dy.data(),
                          .weight = weights.input(),
                          .dx = dx.data(),
                          .dweight = to_weight.output(),
                          .dbias = to_bias.output(),
                          .eps = form.eps,
                          .weight_offset = form.added(),
                          .columns = source.size(-1),
                          .column_stride = {to_x.run_stride(), source.run_stride(), incoming.run_stride()},
                          .weight_stride = weights.run_stride(),
                          .dweight_stride = to_weight.run_stride(),
                          .dbias_stride = to_bias.run_stride(),
                          .rows = loop_over<3>(x.shape(), x.rank() - 1, NormBackwardProblem::kX, strides_of)});
}

}  // namespace

void rms_norm(const View& x, const View& weight, const MutableView& out, const RmsNormOptions& options,
              const Context& context) {
  const Call call("rms_norm", x.device(), context);
  run_norm(call, {false, options.eps, options.weight_offset}, x, call.input("weight", weight),
           Argument::absent(), options.residual, out);
}

void rms_norm(const View& x, std::nullopt_t /*weight*/, const MutableView& out, const RmsNormOptions& options,
              const Context& context) {
  const Call call("rms_norm", x.device(), context);
  run_norm(call, {false, options.eps, options.weight_offset}, x, Argument::absent(), Argument::absent(),
           options.residual, out);
}

void layer_norm(const View& x, const std::optional<View>& weight, const std::optional<View>& bias,
                const MutableView& out, const LayerNormOptions& options, const Context& context) {
  const Call call("layer_norm", x.device(), context);
  const Argument weights = call.input("weight", weight);
  run_norm(call, {true, options.eps}, x, weights, call.input("bias", bias), options.residual, out);
}

void rms_norm_backward(const View& dy, const View& x, const std::optional<View>& weight, const MutableView& dx,
                       const std::optional<MutableView>& dweight, const RmsNormBackwardOptions& options,
                       const Context& context) {
  run_norm_backward("rms_norm_backward", {false, options.eps, options.weight_offset}, dy, x, weight, dx,
                    dweight, std::nullopt, context);
}

void layer_norm_backward(const View& dy, const View& x, const std::optional<View>& weight,
                         const MutableView& dx, const std::optional<MutableView>& dweight,
                         const std::optional<MutableView>& dbias, const LayerNormBackwardOptions& options,
                         const Context& context) {
  run_norm_backward("layer_norm_backward", {true, options.eps}, dy, x, weight, dx, dweight, dbias, context);
}

}  // namespace eaves
