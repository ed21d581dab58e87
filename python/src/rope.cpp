#include "eaves/rope.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "operation.h"

namespace eaves::python {
namespace {

RopeLayout layout_of(Call& call, Argument layout) {
  const std::string_view name = call.text("layout", layout);
  if (name == "bhsd") return RopeLayout::bhsd;
  if (name == "bshd") return RopeLayout::bshd;
  if (name != "thd") call.bad_value("layout", "'bhsd', 'bshd' or 'thd'", layout);
  return RopeLayout::thd;
}

/// The C++ object that Python's RopeFrequencies keeps for its whole life.
const RopeFrequencies& frequencies_of(Call& call, Argument frequencies) {
  const nb::object native = nb::getattr(frequencies, "_native", nb::none());
  if (!nb::isinstance<RopeFrequencies>(native)) call.bad_type("frequencies", "a RopeFrequencies", frequencies);
  return *nb::inst_ptr<RopeFrequencies>(native);
}

/// Calls `rotate` with q, k and their results, of which k and its result may be absent.
template <class Rotate>
nb::object rotated(Call& call, const Input& q, Argument k, Argument out, const Rotate& rotate) {
  const auto [first, second] = call.parts<2>(out);
  if (k.is_none()) {
    if (!second.is_none()) call.bad_type("out[1]", "None, since k is None", second);
    const Output q_out = call.output("out[0]", first, {.like = q});
    call.run([&](const Context& context) { rotate(std::nullopt, q_out, std::nullopt, context); });
    return nb::make_tuple(q_out.object, nb::none());
  }
  const Input keys = call.input("k", k);
  const Output q_out = call.output("out[0]", first, {.like = q});
  const Output k_out = call.output("out[1]", second, {.like = keys});
  call.run([&](const Context& context) { rotate(View(keys), q_out, MutableView(k_out), context); });
  return nb::make_tuple(q_out.object, k_out.object);
}

nb::object rope(Call& call, Argument q, Argument k, Argument cos, Argument sin, Argument layout,
                Argument positions, Argument rotary_dim, Argument interleaved, Argument backward,
                Argument out) {
  const Input queries = call.input("q", q);
  const Input cosines = call.input("cos", cos);
  const Input sines = call.input("sin", sin);
  const RopeLayout axes = layout_of(call, layout);
  RopeOptions options{.positions = call.optional_input("positions", positions),
                      .interleaved = call.flag("interleaved", interleaved),
                      .backward = call.flag("backward", backward)};
  if (!rotary_dim.is_none()) options.rotary_dim = call.integer("rotary_dim", rotary_dim);
  return rotated(call, queries, k, out,
                 [&](const auto& keys, const Output& q_out, const auto& k_out, const Context& context) {
                   eaves::rope(queries, keys, cosines, sines, axes, q_out, k_out, options, context);
                 });
}

nb::object rope_at(Call& call, Argument q, Argument k, Argument frequencies, Argument positions,
                   Argument layout, Argument interleaved, Argument backward, Argument out) {
  const Input queries = call.input("q", q);
  const RopeFrequencies& rates = frequencies_of(call, frequencies);
  const Input places = call.input("positions", positions);
  const RopeLayout axes = layout_of(call, layout);
  const RopeAtOptions options{.interleaved = call.flag("interleaved", interleaved),
                              .backward = call.flag("backward", backward)};
  return rotated(call, queries, k, out,
                 [&](const auto& keys, const Output& q_out, const auto& k_out, const Context& context) {
                   eaves::rope_at(queries, keys, rates, places, axes, q_out, k_out, options, context);
                 });
}

nb::object rope_table(Call& call, Argument frequencies, Argument positions, Argument dtype) {
  const RopeFrequencies& rates = frequencies_of(call, frequencies);
  const Input places = call.input("positions", positions);
  Dims shape = rates.sections() ? without(places.shape(), 0) : places.shape();
  if (shape.size() == kMaxRank)
    call.bad_value("positions", "of lower rank", nb::str("shape {}").format(to_tuple(shape)));
  shape.push_back(rates.rotary_dim() / 2);
  const Result table{.like = places, .shape = shape, .type = DType::f32, .dtype = dtype};
  const Output cos = call.output("cos", Py_None, table);
  const Output sin = call.output("sin", Py_None, table);
  call.run([&](const Context& context) { rates.table(places, cos, sin, context); });
  return nb::make_tuple(cos.object, sin.object);
}

nb::object append_kv(Call& call, Argument k, Argument v, Argument k_cache, Argument v_cache, Argument slots,
                     Argument k_scale, Argument v_scale) {
  const Input keys = call.input("k", k);
  const Input values = call.input("v", v);
  const Output key_cache = call.in_place("k_cache", k_cache);
  const Output value_cache = call.in_place("v_cache", v_cache);
  const Input targets = call.input("slots", slots);
  const AppendKvOptions options{.k_scale = call.optional_scalar("k_scale", k_scale),
                                .v_scale = call.optional_scalar("v_scale", v_scale)};
  call.run([&](const Context& context) {
    eaves::append_kv(keys, values, key_cache, value_cache, targets, options, context);
  });
  return nb::none();
}

nb::object rope_append(Call& call, Argument q, Argument k, Argument v, Argument frequencies, Argument positions,
                       Argument k_cache, Argument v_cache, Argument slots, Argument interleaved,
                       Argument k_scale, Argument v_scale, Argument out) {
  const Input queries = call.input("q", q);
  const Input keys = call.input("k", k);
  const Input values = call.input("v", v);
  const RopeFrequencies& rates = frequencies_of(call, frequencies);
  const Input places = call.input("positions", positions);
  const Output key_cache = call.in_place("k_cache", k_cache);
  const Output value_cache = call.in_place("v_cache", v_cache);
  const Input targets = call.input("slots", slots);
  const RopeAppendOptions options{.interleaved = call.flag("interleaved", interleaved),
                                  .k_scale = call.optional_scalar("k_scale", k_scale),
                                  .v_scale = call.optional_scalar("v_scale", v_scale)};
  const Output q_out = call.output("out", out, {.like = queries});
  call.run([&](const Context& context) {
    eaves::rope_append(queries, keys, values, rates, places, key_cache, value_cache, targets, q_out, options,
                       context);
  });
  return q_out.object;
}

void bind_frequencies(nb::module_& module) {
  using Values = std::vector<double>;
  using Factor = std::optional<double>;
  nb::class_<RopeFrequencies>(module, "Frequencies")
      .def(nb::init<int, double>())
      .def_static("from_values",
                  [](const Values& values, double amplitude) {
                    return RopeFrequencies::from_values(values, amplitude);
                  })
      .def_static("linear", &RopeFrequencies::linear)
      .def_static("dynamic", &RopeFrequencies::dynamic)
      .def_static("proportional", &RopeFrequencies::proportional)
      .def_static("llama3",
                  [](int width, double base, double factor, double low, double high, std::int64_t original) {
                    return RopeFrequencies::llama3(width, base, {factor, low, high, original});
                  })
      .def_static("yarn",
                  [](int width, double base, double factor, std::int64_t original, double fast, double slow,
                     bool truncate, Factor attention, double mscale, double mscale_all_dim) {
                    return RopeFrequencies::yarn(
                        width, base,
                        {factor, original, fast, slow, truncate, attention, mscale, mscale_all_dim});
                  })
      .def_static("longrope",
                  [](int width, double base, const Values& short_factor, const Values& long_factor,
                     double factor, std::int64_t original, Factor attention, std::int64_t length) {
                    return RopeFrequencies::longrope(
                        width, base, {short_factor, long_factor, factor, original, attention}, length);
                  })
      .def("with_sections", &RopeFrequencies::with_sections)
      .def("values",
           [](const RopeFrequencies& self) { return Values(self.values().begin(), self.values().end()); })
      .def("amplitude", &RopeFrequencies::amplitude)
      .def("sections", &RopeFrequencies::sections)
      .def("sections_interleaved", &RopeFrequencies::sections_interleaved);
}

}  // namespace

void bind_rope(nb::module_& module) {
  bind_frequencies(module);
  define<rope>(module, "rope");
  define<rope_at>(module, "rope_at");
  define<rope_table>(module, "rope_table");
  define<append_kv>(module, "append_kv");
  define<rope_append>(module, "rope_append");
}

}  // namespace eaves::python
