#include "eaves/softmax.h"

#include <vector>

#include "operation.h"

namespace eaves::python {
namespace {

template <auto Operation>
nb::object softmax(Call& call, Argument x, Argument axis, Argument scale, Argument mask, Argument causal,
                   Argument lengths, Argument dtype, Argument out) {
  const Input scores = call.input("x", x);
  const SoftmaxOptions options{.axis = call.axis(axis),
                               .scale = call.number("scale", scale),
                               .mask = call.optional_input("mask", mask),
                               .causal = call.flag("causal", causal),
                               .lengths = call.optional_input("lengths", lengths)};
  Result result{.like = scores, .dtype = dtype};
  if (Operation == &eaves::logsumexp) {
    result.shape = without(scores.shape(), options.axis);
    result.type = compute_type(scores);
  }
  const Output target = call.output("out", out, result);
  call.run([&](const Context& context) { Operation(scores, target, options, context); });
  return target.object;
}

nb::object softmax_backward(Call& call, Argument y, Argument dy, Argument axis, Argument scale, Argument out) {
  const Input probabilities = call.input("y", y);
  const Input gradient = call.input("dy", dy);
  const SoftmaxBackwardOptions options{.axis = call.axis(axis), .scale = call.number("scale", scale)};
  const Output target = call.output("out", out, {.like = probabilities});
  call.run([&](const Context& context) {
    eaves::softmax_backward(probabilities, gradient, target, options, context);
  });
  return target.object;
}

/// Allocates or takes two results of one shape and type.
std::array<Output, 2> statistics(Call& call, Argument out, const Input& like, const Dims& shape) {
  const auto [first, second] = call.parts<2>(out);
  const Result result{.like = like, .shape = shape, .type = compute_type(like)};
  return {call.output("out[0]", first, result), call.output("out[1]", second, result)};
}

nb::object softmax_partials(Call& call, Argument x, Argument tile, Argument scale, Argument out) {
  const Input scores = call.input("x", x);
  const SoftmaxPartialsOptions options{.tile = call.integer("tile", tile),
                                       .scale = call.number("scale", scale)};
  Dims shape = scores.shape();
  if (const int rank = shape.size(); rank >= 2) {
    const std::int64_t columns = shape[rank - 1];
    shape[rank - 1] = shape[rank - 2];
    shape[rank - 2] = options.tile < 1 || columns == 0 ? 0 : ((columns - 1) / options.tile) + 1;
  }
  const auto parts = statistics(call, out, scores, shape);
  call.run(
      [&](const Context& context) { eaves::softmax_partials(scores, parts[0], parts[1], options, context); });
  return nb::make_tuple(parts[0].object, parts[1].object);
}

nb::object softmax_finalize(Call& call, Argument peak, Argument total, Argument out) {
  const Input peaks = call.input("peak", peak);
  const Input totals = call.input("total", total);
  const auto rows = statistics(call, out, peaks, without(peaks.shape(), -2));
  call.run([&](const Context& context) { eaves::softmax_finalize(peaks, totals, rows[0], rows[1], context); });
  return nb::make_tuple(rows[0].object, rows[1].object);
}

nb::object softmax_apply(Call& call, Argument x, Argument peak, Argument inverse, Argument scale,
                         Argument dtype, Argument out) {
  const Input scores = call.input("x", x);
  const Input peaks = call.input("peak", peak);
  const Input inverses = call.input("inverse", inverse);
  const SoftmaxApplyOptions options{.scale = call.number("scale", scale)};
  const Output target = call.output("out", out, {.like = scores, .dtype = dtype});
  call.run(
      [&](const Context& context) { eaves::softmax_apply(scores, peaks, inverses, target, options, context); });
  return target.object;
}

nb::object softmax_finalize_grouped(Call& call, Argument peak, Argument total, Argument sizes,
                                    Argument peak_offsets, Argument total_offsets, Argument tile) {
  const Output peaks = call.in_place("peak", peak);
  const Output totals = call.in_place("total", total);
  const Input groups = call.input("sizes", sizes);
  const Input peak_starts = call.input("peak_offsets", peak_offsets);
  const Input total_starts = call.input("total_offsets", total_offsets);
  const SoftmaxFinalizeGroupedOptions options{.tile = call.integer("tile", tile)};
  call.run([&](const Context& context) {
    eaves::softmax_finalize_grouped(peaks, totals, groups, peak_starts, total_starts, options, context);
  });
  return nb::none();
}

nb::object matmul_softmax(Call& call, Argument a, Argument b, Argument scale, Argument mask, Argument causal,
                          Argument lengths, Argument out) {
  const Input left = call.input("a", a);
  const Input right = call.input("b", b);
  const MatmulSoftmaxOptions options{.scale = call.number("scale", scale),
                                     .mask = call.optional_input("mask", mask),
                                     .causal = call.flag("causal", causal),
                                     .lengths = call.optional_input("lengths", lengths)};
  const auto batch = [](const View& x) { return without(without(x.shape(), -1), -1); };
  Dims shape = broadcast(batch(left), batch(right));
  shape.push_back(extent(left.shape(), -2));
  shape.push_back(extent(right.shape(), -1));
  const Output target = call.output("out", out, {.like = left, .shape = shape});
  call.run([&](const Context& context) { eaves::matmul_softmax(left, right, target, options, context); });
  return target.object;
}

/// `Parts` is one stacked view or a list of views; `widest` is a part and `shape` is its shape.
template <class Parts>
nb::object merge(Call& call, const Parts& values, const Parts& lse, const Input& widest, const Dims& shape,
                 Argument base, Argument out) {
  const MergeAttentionOptions options{.base = call.number("base", base)};
  const auto [first, second] = call.parts<2>(out);
  const Output value = call.output("out[0]", first, {.like = widest, .shape = shape});
  const Output sum = call.output("out[1]", second,
                                 {.like = widest, .shape = without(shape, -1), .type = compute_type(widest)});
  call.run([&](const Context& context) { eaves::merge_attention(values, lse, value, sum, options, context); });
  return nb::make_tuple(value.object, sum.object);
}

nb::object merge_attention(Call& call, Argument values, Argument lse, Argument base, Argument out) {
  if (Library::of(values) != nullptr && Library::of(lse) != nullptr) {
    const Input stack = call.input("values", values);
    return merge<View>(call, stack, call.input("lse", lse), stack, without(stack.shape(), 0), base, out);
  }
  const std::vector<Input> parts = call.inputs("values", values);
  const std::vector<Input> sums = call.inputs("lse", lse);
  const Input& widest = *std::ranges::max_element(parts, {}, [](const View& x) { return size_of(x.dtype()); });
  const std::vector<View> part_views(parts.begin(), parts.end());
  const std::vector<View> sum_views(sums.begin(), sums.end());
  return merge<std::span<const View>>(call, part_views, sum_views, widest, parts.front().shape(), base, out);
}

}  // namespace

void bind_softmax(nb::module_& module) {
  define<softmax<&eaves::softmax>>(module, "softmax");
  define<softmax<&eaves::log_softmax>>(module, "log_softmax");
  define<softmax<&eaves::logsumexp>>(module, "logsumexp");
  define<softmax_backward>(module, "softmax_backward");
  define<softmax_partials>(module, "softmax_partials");
  define<softmax_finalize>(module, "softmax_finalize");
  define<softmax_apply>(module, "softmax_apply");
  define<softmax_finalize_grouped>(module, "softmax_finalize_grouped");
  define<matmul_softmax>(module, "matmul_softmax");
  define<merge_attention>(module, "merge_attention");
}

}  // namespace eaves::python
