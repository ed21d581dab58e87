#include "eaves/select.h"

#include "operation.h"

namespace eaves::python {
namespace {

nb::object top_k(Call& call, Argument x, Argument k, Argument out) {
  const Input rows = call.input("x", x);
  const std::int64_t count = call.integer("k", k);
  Dims shape = rows.shape();
  if (rows.rank() > 0) shape[rows.rank() - 1] = std::clamp<std::int64_t>(count, 0, kMaxTopK);
  const auto [first, second] = call.parts<2>(out);
  const Output values = call.output("out[0]", first, {.like = rows, .shape = shape});
  const Output indices = call.output("out[1]", second, {.like = rows, .shape = shape, .type = DType::i64});
  call.run([&](const Context& context) { eaves::top_k(rows, count, values, indices, context); });
  return nb::make_tuple(values.object, indices.object);
}

template <class Number>
PerRow<Number> per_row(Call& call, const char* name, Argument value) {
  if (Library::of(value) != nullptr) return PerRow<Number>(call.input(name, value));
  if constexpr (std::is_integral_v<Number>) {
    return call.integer(name, value);
  } else {
    return call.number(name, value);
  }
}

nb::object sample(Call& call, Argument logits, Argument uniform, Argument temperature, Argument k,
                  Argument top_p, Argument min_p, Argument out) {
  const Input rows = call.input("logits", logits);
  const Input draws = call.input("uniform", uniform);
  const SampleOptions options{.temperature = per_row<double>(call, "temperature", temperature),
                              .top_k = per_row<std::int64_t>(call, "top_k", k),
                              .top_p = per_row<double>(call, "top_p", top_p),
                              .min_p = per_row<double>(call, "min_p", min_p)};
  const Output tokens =
      call.output("out", out, {.like = rows, .shape = without(rows.shape(), -1), .type = DType::i64});
  call.run([&](const Context& context) { eaves::sample(rows, draws, tokens, options, context); });
  return tokens.object;
}

}  // namespace

void bind_select(nb::module_& module) {
  define<top_k>(module, "top_k");
  define<sample>(module, "sample");
}

}  // namespace eaves::python
