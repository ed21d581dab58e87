// The norms, the gates and the loss.

#include "eaves/training.h"
#include "operation.h"

namespace eaves::python {
namespace {

std::optional<MutableView> optional_in_place(Call& call, const char* name, Argument value) {
  if (value.is_none()) return std::nullopt;
  return static_cast<const MutableView&>(call.in_place(name, value));
}

std::optional<double> optional_number(const Call& call, const char* name, Argument value) {
  return value.is_none() ? std::nullopt : std::optional(call.number(name, value));
}

nb::object rms_norm(Call& call, Argument x, Argument weight, Argument eps, Argument residual,
                    Argument weight_offset, Argument out) {
  const Input rows = call.input("x", x);
  const std::optional<View> gain = call.optional_input("weight", weight);
  const RmsNormOptions options{.eps = call.number("eps", eps),
                               .residual = optional_in_place(call, "residual", residual),
                               .weight_offset = call.number("weight_offset", weight_offset)};
  const Output target = call.output("out", out, {.like = rows});
  call.run([&](const Context& context) {
    gain ? eaves::rms_norm(rows, *gain, target, options, context)
         : eaves::rms_norm(rows, std::nullopt, target, options, context);
  });
  return target.object;
}

nb::object layer_norm(Call& call, Argument x, Argument weight, Argument bias, Argument eps, Argument residual,
                      Argument out) {
  const Input rows = call.input("x", x);
  const std::optional<View> gain = call.optional_input("weight", weight);
  const std::optional<View> shift = call.optional_input("bias", bias);
  const LayerNormOptions options{.eps = call.number("eps", eps),
                                 .residual = optional_in_place(call, "residual", residual)};
  const Output target = call.output("out", out, {.like = rows});
  call.run([&](const Context& context) { eaves::layer_norm(rows, gain, shift, target, options, context); });
  return target.object;
}

/// dweight or dbias, which exist only where there is a weight.
struct ParameterGradient {
  ParameterGradient(Call& call, const char* name, Argument out, const Input& x,
                    const std::optional<View>& weight) {
    if (!weight && out.is_none()) return;
    const Output made = call.output(
        name, out, {.like = x, .shape = {extent(x.shape(), -1)}, .type = weight.value_or(x).dtype()});
    view = static_cast<const MutableView&>(made);
    object = made.object;
  }

  std::optional<MutableView> view;
  nb::object object = nb::none();
};

nb::object rms_norm_backward(Call& call, Argument dy, Argument x, Argument weight, Argument eps,
                             Argument weight_offset, Argument out) {
  const Input incoming = call.input("dy", dy);
  const Input rows = call.input("x", x);
  const std::optional<View> gain = call.optional_input("weight", weight);
  const RmsNormBackwardOptions options{.eps = call.number("eps", eps),
                                       .weight_offset = call.number("weight_offset", weight_offset)};
  const auto [first, second] = call.parts<2>(out);
  const Output dx = call.output("out[0]", first, {.like = rows});
  const ParameterGradient dweight(call, "out[1]", second, rows, gain);
  call.run([&](const Context& context) {
    eaves::rms_norm_backward(incoming, rows, gain, dx, dweight.view, options, context);
  });
  return nb::make_tuple(dx.object, dweight.object);
}

nb::object layer_norm_backward(Call& call, Argument dy, Argument x, Argument weight, Argument eps,
                               Argument out) {
  const Input incoming = call.input("dy", dy);
  const Input rows = call.input("x", x);
  const std::optional<View> gain = call.optional_input("weight", weight);
  const LayerNormBackwardOptions options{.eps = call.number("eps", eps)};
  const auto [first, second, third] = call.parts<3>(out);
  const Output dx = call.output("out[0]", first, {.like = rows});
  const ParameterGradient dweight(call, "out[1]", second, rows, gain);
  const ParameterGradient dbias(call, "out[2]", third, rows, gain);
  call.run([&](const Context& context) {
    eaves::layer_norm_backward(incoming, rows, gain, dx, dweight.view, dbias.view, options, context);
  });
  return nb::make_tuple(dx.object, dweight.object, dbias.object);
}

SwigluOptions swiglu_options(const Call& call, Argument slope, Argument limit, Argument up_offset) {
  return {.slope = call.number("slope", slope),
          .limit = optional_number(call, "limit", limit),
          .up_offset = call.number("up_offset", up_offset)};
}

GegluOptions geglu_options(const Call& call, Argument approximate) {
  const std::string_view name = call.text("approximate", approximate);
  if (name != "none" && name != "tanh") call.bad_value("approximate", "'none' or 'tanh'", approximate);
  return {name == "tanh" ? GeluApproximation::tanh : GeluApproximation::none};
}

template <class Options>
nb::object run_gate(Call& call, Argument gate, Argument up, Argument out, const Options& options,
                    void (*operation)(const View&, const View&, const MutableView&, const Options&,
                                      const Context&)) {
  const Input gates = call.input("gate", gate);
  const Input values = call.input("up", up);
  const Output target = call.output("out", out, {.like = gates});
  call.run([&](const Context& context) { operation(gates, values, target, options, context); });
  return target.object;
}

nb::object run_gate_backward(Call& call, Argument dy, Argument gate, Argument up, Argument out,
                             const auto& options, auto operation) {
  const Input incoming = call.input("dy", dy);
  const Input gates = call.input("gate", gate);
  const Input values = call.input("up", up);
  const auto [first, second] = call.parts<2>(out);
  const Output dgate = call.output("out[0]", first, {.like = incoming});
  const Output dup = call.output("out[1]", second, {.like = incoming});
  call.run([&](const Context& context) { operation(incoming, gates, values, dgate, dup, options, context); });
  return nb::make_tuple(dgate.object, dup.object);
}

nb::object swiglu(Call& call, Argument gate, Argument up, Argument slope, Argument limit, Argument up_offset,
                  Argument out) {
  return run_gate(call, gate, up, out, swiglu_options(call, slope, limit, up_offset), eaves::swiglu);
}

nb::object geglu(Call& call, Argument gate, Argument up, Argument approximate, Argument out) {
  return run_gate(call, gate, up, out, geglu_options(call, approximate), eaves::geglu);
}

nb::object swiglu_backward(Call& call, Argument dy, Argument gate, Argument up, Argument slope, Argument limit,
                           Argument up_offset, Argument out) {
  return run_gate_backward(call, dy, gate, up, out, swiglu_options(call, slope, limit, up_offset),
                           eaves::swiglu_backward);
}

nb::object geglu_backward(Call& call, Argument dy, Argument gate, Argument up, Argument approximate,
                          Argument out) {
  return run_gate_backward(call, dy, gate, up, out, geglu_options(call, approximate), eaves::geglu_backward);
}

CrossEntropyOptions loss_options(const Call& call, Argument ignore_index, Argument label_smoothing,
                                 Argument softcap) {
  return {.ignore_index = call.integer("ignore_index", ignore_index),
          .label_smoothing = call.number("label_smoothing", label_smoothing),
          .softcap = optional_number(call, "softcap", softcap)};
}

nb::object run_loss(Call& call, const Input& logits, const Input& targets, const CrossEntropyOptions& options,
                    Argument out) {
  const Output loss = call.output(
      "out", out, {.like = logits, .shape = without(logits.shape(), -1), .type = compute_type(logits)});
  call.run([&](const Context& context) { eaves::cross_entropy(logits, targets, loss, options, context); });
  return loss.object;
}

nb::object cross_entropy(Call& call, Argument logits, Argument targets, Argument ignore_index,
                         Argument label_smoothing, Argument softcap, Argument gradient, Argument alpha,
                         Argument out) {
  const Input scores = call.input("logits", logits);
  const Input classes = call.input("targets", targets);
  CrossEntropyOptions options = loss_options(call, ignore_index, label_smoothing, softcap);
  options.gradient = optional_in_place(call, "gradient", gradient);
  options.alpha = call.scalar("alpha", alpha);
  return run_loss(call, scores, classes, options, out);
}

nb::object cross_entropy_backward(Call& call, Argument dy, Argument logits, Argument targets,
                                  Argument ignore_index, Argument label_smoothing, Argument softcap) {
  const Input scores = call.input("logits", logits);
  const Input classes = call.input("targets", targets);
  CrossEntropyOptions options = loss_options(call, ignore_index, label_smoothing, softcap);
  options.row_scale = call.optional_input("dy", dy);
  const Output gradient = call.output("gradient", Py_None, {.like = scores});
  options.gradient = static_cast<const MutableView&>(gradient);
  run_loss(call, scores, classes, options, Py_None);
  return gradient.object;
}

}  // namespace

void bind_layers(nb::module_& module) {
  define<rms_norm>(module, "rms_norm");
  define<layer_norm>(module, "layer_norm");
  define<rms_norm_backward>(module, "rms_norm_backward");
  define<layer_norm_backward>(module, "layer_norm_backward");
  define<swiglu>(module, "swiglu");
  define<geglu>(module, "geglu");
  define<swiglu_backward>(module, "swiglu_backward");
  define<geglu_backward>(module, "geglu_backward");
  define<cross_entropy>(module, "cross_entropy");
  define<cross_entropy_backward>(module, "cross_entropy_backward");
}

}  // namespace eaves::python
