#include "core/axes.h"
#include "ops/weight.h"

namespace eaves {
namespace {

/// What linear and expert_linear check alike, and the Problem but for its rows.
LinearProblem product_of(const Argument& x, const WeightArgument& weight, int weight_rank, const Argument& bias,
                         const Target& out) {
  x.require_type(weight.quantized() ? kHalves | DType::f32 : kFloats);
  if (!weight.quantized()) weight.values().require_type(x.type() == DType::f32 ? kHalves | x.type() : x.type());
  out.require_type(kAnyFloats);
  bias.require_type({x.type(), compute_type(x.type()), compute_type(x.type(), out.type())});
  weight.values().require_rank(weight_rank);
  x.require_rank_at_least(1);
  if (x.size(-1) != weight.first_matrix().columns) {
    x.refuse_shape(
        text("have ", weight.first_matrix().columns, " columns for a weight of shape ", weight.shape()));
  }
  bias.require_shape(without(weight.shape(), weight_rank - 1));
  out.require_apart(x, bias);
  weight.require_apart_from(out);
  LinearProblem problem;
  problem.x = x.input();
  problem.out = out.output();
  problem.x_stride = x.run_stride();
  problem.out_stride = out.run_stride();
  problem.weight = weight.first_matrix();
  problem.bias = plane_of(bias);
  return problem;
}

template <class AnyWeight>
void run_linear(const View& x, const AnyWeight& any_weight, const MutableView& out,
                const LinearOptions& options, const Context& context) {
  const Call call("linear", x.device(), context);
  const Argument rows = call.input("x", x);
  const WeightArgument weight(call, any_weight);
  const Target result = call.output("out", out);
  LinearProblem problem = product_of(rows, weight, 2, call.input("bias", options.bias), result);
  Dims shape = x.shape();
  shape[x.rank() - 1] = problem.weight.rows;
  result.require_shape(shape);
  if (result.empty()) return;
  problem.rows = loop_over<LinearProblem::kArrays>(shape, x.rank() - 1, LinearProblem::kOut, [&](int axis) {
    return PerArray<LinearProblem::kArrays>{rows.stride(axis), result.stride(axis), 0, 0};
  });
  call.run(problem);
}

void check_choices(const Argument& choices, int64_t experts) {
  for (int64_t token = 0; token < choices.size(0) && !choices.empty(); ++token) {
    for (int64_t choice = 0; choice < choices.size(1); ++choice) {
      if (const int64_t expert = choices.index_at(token, choice); expert >= experts) {
        choices.refuse(text("be below the ", experts, " experts of the weight"),
                       text(expert, " at ", Dims{token, choice}));
      }
    }
  }
}

template <class AnyWeight>
void run_expert_linear(const View& x, const AnyWeight& any_weight, const View& experts, const MutableView& out,
                       const ExpertLinearOptions& options, const Context& context) {
  const Call call("expert_linear", x.device(), context);
  const Argument rows = call.input("x", x);
  const WeightArgument weight(call, any_weight);
  const Argument choices = call.input("experts", experts);
  const Argument mix = call.input("mix", options.mix);
  const Target result = call.output("out", out);
  LinearProblem problem = product_of(rows, weight, 3, call.input("bias", options.bias), result);
  choices.require_type(kIndices);
  mix.require_type({x.dtype(), compute_type(x.dtype()), compute_type(x.dtype(), out.dtype())});
  choices.require_rank(2);
  const int64_t tokens = choices.size(0);
  const int64_t each = choices.size(1);
  const Dims per_token{tokens, problem.weight.columns};
  const Dims per_choice{tokens, each, problem.weight.columns};
  if (x.shape() != per_token && x.shape() != per_choice) {
    rows.refuse_shape(
        text("have shape ", per_token, " or ", per_choice, " for experts of shape ", experts.shape()));
  }
  mix.require_shape(experts.shape());
  result.require_shape(mix.present() ? Dims{tokens, problem.weight.rows}
                                     : Dims{tokens, each, problem.weight.rows});
  result.require_apart(choices, mix);
  problem.experts = weight.shape()[0];
  if (call.on_cpu()) check_choices(choices, problem.experts);
  if (result.empty()) return;
  problem.routed = true;
  problem.mixes = mix.present();
  problem.choices = choices.input();
  problem.mix = mix.input();
  problem.expert_strides = weight.strides(0);
  push_axis(problem.rows, tokens, {rows.stride(0), result.stride(0), choices.stride(0), mix.stride(0)});
  push_axis(problem.rows, each,
            {x.rank() == 3 ? rows.stride(1) : 0, mix.present() ? 0 : result.stride(1), choices.stride(1),
             mix.stride(1)});
  call.run(problem);
}

}  // namespace

void linear(const View& x, const View& weight, const MutableView& out, const LinearOptions& options,
            const Context& context) {
  run_linear(x, weight, out, options, context);
}

void linear(const View& x, const Quantized& weight, const MutableView& out, const LinearOptions& options,
            const Context& context) {
  run_linear(x, weight, out, options, context);
}

void expert_linear(const View& x, const View& weight, const View& experts, const MutableView& out,
                   const ExpertLinearOptions& options, const Context& context) {
  run_expert_linear(x, weight, experts, out, options, context);
}

void expert_linear(const View& x, const Quantized& weight, const View& experts, const MutableView& out,
                   const ExpertLinearOptions& options, const Context& context) {
  run_expert_linear(x, weight, experts, out, options, context);
}

}  // namespace eaves
