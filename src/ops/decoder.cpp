#include "eaves/decoder.h"

#include <cmath>

#include "core/axes.h"
#include "ops/engines.h"
#include "problem/decoder.h"

namespace eaves {

void rms_norm(const View& x, const View& weight, const MutableView& out, const RmsNormOptions& options,
              const Context& context) {
  const Call call("rms_norm", x.device(), context);
  const Argument source = call.input("x", x);
  const Argument weights = call.input("weight", weight);
  const Target residual = call.output("residual", options.residual);
  const Target result = call.output("out", out);
  source.require_type(kFloats);
  weights.require_type({x.dtype(), compute_type(x.dtype())});
  residual.require_type({x.dtype(), compute_type(x.dtype())});
  source.require_rank_at_least(1);
  weights.require_shape({source.size(-1)});
  residual.require_shape(x.shape());
  result.require_like(source);
  if (std::isnan(options.eps) || options.eps < 0) call.refuse("eps", "be at least 0", text(options.eps));
  result.require_apart_or_same(source);
  result.require_apart(weights, residual);
  residual.require_apart(source, weights);
  if (result.empty()) return;
  const auto strides_of = [&](int axis) {
    return PerArray<3>{result.stride(axis), source.stride(axis), residual.stride(axis)};
  };
  call.run(RmsNormProblem{.x = source.input(),
                          .weight = weights.input(),
                          .residual = residual.output(),
                          .out = out.data(),
                          .eps = options.eps,
                          .columns = source.size(-1),
                          .column_stride = {result.run_stride(), source.run_stride(), residual.run_stride()},
                          .weight_stride = weights.run_stride(),
                          .rows = loop_over<3>(x.shape(), x.rank() - 1, RmsNormProblem::kX, strides_of)});
}

void swiglu(const View& gate, const View& up, const MutableView& out, const Context& context) {
  const Call call("swiglu", gate.device(), context);
  const Argument gates = call.input("gate", gate);
  const Argument ups = call.input("up", up);
  const Target result = call.output("out", out);
  gates.require_type(kFloats);
  ups.require_like(gates);
  result.require_like(gates);
  result.require_apart_or_same(gates);
  result.require_apart_or_same(ups);
  run_map(call, MapOp::swiglu, {&gates, &ups}, {&result});
}

}  // namespace eaves
