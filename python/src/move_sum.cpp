#include <vector>

#include "eaves/move.h"
#include "eaves/sum.h"
#include "operation.h"

namespace eaves::python {
namespace {

Output moved(Call& call, Argument out, const Result& result) {
  Output target = call.output("out", out, result);
  if (target.dtype() == result.like.dtype()) call.require_same_type("out", target.object, result.like);
  return target;
}

std::optional<Coefficient> coefficient(Call& call, const char* name, Argument value) {
  if (value.is_none()) return std::nullopt;
  if (Library::of(value) == nullptr) return call.number(name, value);
  return Coefficient(call.input(name, value));
}

nb::object copy(Call& call, Argument x, Argument dtype, Argument alpha, Argument bias, Argument softcap,
                Argument out) {
  const Input source = call.input("x", x);
  CopyOptions options{.alpha = coefficient(call, "alpha", alpha), .bias = coefficient(call, "bias", bias)};
  if (!softcap.is_none()) options.softcap = call.number("softcap", softcap);
  const Output target = moved(call, out, {.like = source, .dtype = dtype});
  call.run([&](const Context& context) { eaves::copy(source, target, options, context); });
  return target.object;
}

nb::object permute(Call& call, Argument x, Argument axes, Argument out) {
  const Input source = call.input("x", x);
  const Dims order = call.integers("axes", axes);
  Dims shape = source.shape();
  if (order.size() == shape.size()) {
    for (int i = 0; i < order.size(); ++i) shape[i] = extent(source.shape(), order[i]);
    if (!std::ranges::is_permutation(shape, source.shape())) shape = {0};
  }
  const Output target = moved(call, out, {.like = source, .shape = shape});
  call.run([&](const Context& context) { eaves::permute(source, order, target, context); });
  return target.object;
}

nb::object permute_matrix(Call& call, Argument x, Argument layout, Argument sizes, Argument inverse,
                          Argument out) {
  const Input source = call.input("x", x);
  const std::string_view name = call.text("layout", layout);
  const Dims factors = call.integers("sizes", sizes);
  const PermuteMatrixOptions options{.inverse = call.flag("inverse", inverse)};
  const Output target = moved(call, out,
                              {.like = source,
                               .shape = permute_matrix_shape(source.shape(), name, factors, options),
                               .column_major = name.ends_with("_column")});
  call.run(
      [&](const Context& context) { eaves::permute_matrix(source, name, factors, target, options, context); });
  return target.object;
}

nb::object take(Call& call, Argument x, Argument indices, Argument out) {
  const Input source = call.input("x", x);
  const Input picks = call.input("indices", indices);
  const Output target = moved(call, out, {.like = source, .shape = take_shape(source.shape(), picks.shape())});
  call.run([&](const Context& context) { eaves::take(source, picks, target, context); });
  return target.object;
}

nb::object concat(Call& call, Argument arrays, Argument axis, Argument out) {
  const std::vector<Input> pieces = call.inputs("arrays", arrays);
  const ConcatOptions options{.axis = call.axis(axis)};
  std::int64_t total = 0;
  for (const Input& piece : pieces) {
    call.require_same_type("arrays", piece.object, pieces.front());
    total += extent(piece.shape(), options.axis);
  }
  Dims shape = pieces.front().shape();
  const int joined = options.axis < 0 ? options.axis + shape.size() : options.axis;
  if (joined >= 0 && joined < shape.size()) shape[joined] = total;
  const Output target = moved(call, out, {.like = pieces.front(), .shape = shape});
  const std::vector<View> views(pieces.begin(), pieces.end());
  call.run([&](const Context& context) { eaves::concat(views, target, options, context); });
  return target.object;
}

nb::object add(Call& call, Argument a, Argument b, Argument out) {
  const Input left = call.input("a", a);
  const Input right = call.input("b", b);
  const Output sum = call.output("out", out, {.like = left, .shape = broadcast(left.shape(), right.shape())});
  call.run([&](const Context& context) { eaves::add(left, right, sum, context); });
  return sum.object;
}

nb::object column_sum(Call& call, Argument x, Argument dtype, Argument accumulate, Argument out) {
  const Input terms = call.input("x", x);
  const ColumnSumOptions options{.accumulate = call.flag("accumulate", accumulate)};
  if (options.accumulate && out.is_none()) call.bad_value("out", "an array to accumulate into", out);
  const Output sum = call.output(
      "out", out,
      {.like = terms, .shape = {extent(terms.shape(), -1)}, .type = sum_type(terms), .dtype = dtype});
  call.run([&](const Context& context) { eaves::column_sum(terms, sum, options, context); });
  return sum.object;
}

}  // namespace

void bind_moves_and_sums(nb::module_& module) {
  define<copy>(module, "copy");
  define<permute>(module, "permute");
  define<permute_matrix>(module, "permute_matrix");
  define<take>(module, "take");
  define<concat>(module, "concat");
  define<add>(module, "add");
  define<column_sum>(module, "column_sum");
}

}  // namespace eaves::python
