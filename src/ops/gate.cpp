#include <cmath>

#include "core/normal_tail.h"
#include "eaves/training.h"
#include "ops/engines.h"

namespace eaves {
namespace {

GateOptions checked(const Call& call, const SwigluOptions& options) {
  if (!std::isfinite(options.slope)) call.refuse("slope", "be finite", text(options.slope));
  if (options.limit && !(*options.limit > 0)) call.refuse("limit", "be positive", text(*options.limit));
  if (!std::isfinite(options.up_offset)) call.refuse("up_offset", "be finite", text(options.up_offset));
  GateOptions gate{.slope = options.slope};
  if (options.limit) gate.limit = *options.limit;
  if (options.up_offset != 0) gate.up_offset = options.up_offset;
  return gate;
}

GateOptions checked(const Call& /*call*/, const GegluOptions& options) {
  if (options.approximate == GeluApproximation::none) return {.normal = true};
  // (1 + tanh(z)) / 2 is sigmoid(2 z), which keeps the tail.
  return {.slope = 4 * kNormalPeak, .cubic = 4 * kNormalPeak * 0.044715};
}

void run_gate(const Call& call, const View& gate, const View& up, const MutableView& out,
              const GateOptions& options) {
  const Argument gates = call.input("gate", gate);
  const Argument ups = call.input("up", up);
  const Target result = call.output("out", out);
  gates.require_type(kFloats);
  ups.require_like(gates);
  result.require_like(gates);
  result.require_apart_or_same(gates);
  result.require_apart_or_same(ups);
  run_map(call, MapOp::gate, {&gates, &ups}, {&result}, {.gate = options});
}

void run_gate_backward(const Call& call, const View& dy, const View& gate, const View& up,
                       const MutableView& dgate, const MutableView& dup, const GateOptions& options) {
  const Argument incoming = call.input("dy", dy);
  const Argument gates = call.input("gate", gate);
  const Argument ups = call.input("up", up);
  const Target to_gate = call.output("out[0] (dgate)", dgate);
  const Target to_up = call.output("out[1] (dup)", dup);
  incoming.require_type(kFloats);
  gates.require_like(incoming);
  ups.require_like(incoming);
  for (const Target* result : {&to_gate, &to_up}) {
    result->require_like(incoming);
    for (const Argument* input : {&incoming, &gates, &ups}) result->require_apart_or_same(*input);
  }
  to_up.require_apart(to_gate);
  run_map(call, MapOp::gate_backward, {&incoming, &gates, &ups}, {&to_gate, &to_up}, {.gate = options});
}

}  // namespace

void swiglu(const View& gate, const View& up, const MutableView& out, const Context& context) {
  swiglu(gate, up, out, SwigluOptions{}, context);
}

void swiglu(const View& gate, const View& up, const MutableView& out, const SwigluOptions& options,
            const Context& context) {
  const Call call("swiglu", gate.device(), context);
  run_gate(call, gate, up, out, checked(call, options));
}

void geglu(const View& gate, const View& up, const MutableView& out, const GegluOptions& options,
           const Context& context) {
  const Call call("geglu", gate.device(), context);
  run_gate(call, gate, up, out, checked(call, options));
}

void swiglu_backward(const View& dy, const View& gate, const View& up, const MutableView& dgate,
                     const MutableView& dup, const SwigluOptions& options, const Context& context) {
  const Call call("swiglu_backward", dy.device(), context);
  run_gate_backward(call, dy, gate, up, dgate, dup, checked(call, options));
}

void geglu_backward(const View& dy, const View& gate, const View& up, const MutableView& dgate,
                    const MutableView& dup, const GegluOptions& options, const Context& context) {
  const Call call("geglu_backward", dy.device(), context);
  run_gate_backward(call, dy, gate, up, dgate, dup, checked(call, options));
}

}  // namespace eaves
