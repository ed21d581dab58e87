// Elements, rows and heads of very large, very small and subnormal numbers. Every back end must meet one
// reference.

#include "support/exponents.h"
#include "support/rotation.h"
#include "support/scores.h"
#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

double least_of(DType type) { return std::ldexp(1.0, exponents_of(type).least); }

/// Short rows mostly, and now and then a long one.
Shape draw_rows(Case& c) {
  const int64_t columns = c.extent(6000);
  return {c.extent(std::min<int64_t>(6000 / columns, 20)), columns};
}

TEST(Range, ElementwiseOperationsAreExactAtBothEnds) {
  for_cases(60, [](Case& c) {
    const DType type = c.pick(kFloats);
    const DType compute = compute_type(type);
    const auto [x_exponent, alpha_exponent] = draw_exponents(c, type, compute);
    const Shape shape{c.extent(600)};
    const Array x = multiples(c, "x", type, shape, x_exponent);
    const Array out = c.output("out", type, shape);
    const double alpha = std::ldexp(3.0, alpha_exponent);
    const Scalar scalar = c.scalar("alpha", compute, alpha);
    const auto times = [](Values values, double factor) {
      for (double& value : values) value *= factor;
      return values;
    };
    const Values xs = x.values();
    c.run([&](const Context& context) { add(x.in(), x.in(), out.out(), context); });
    c.expect(out, times(xs, 2));
    c.run([&](const Context& context) { copy(x.in(), out.out(), {.alpha = scalar}, context); });
    c.expect(out, times(xs, alpha));
    out.fill(0);
    c.run([&](const Context& context) { axpy(scalar, x.in(), out.out(), context); });
    c.expect(out, times(xs, alpha));
    out.assign(xs);
    c.run([&](const Context& context) { scal(scalar, out.out(), context); });
    c.expect(out, times(xs, alpha));
  });
}

/// The scores must be exact, and either modest or so far apart that only a row's largest count.
void expect_softmaxes(Case& c, const Array& x, double scale) {
  const DType compute = compute_type(x.type());
  const int64_t rows = x.size(0);
  const int64_t columns = x.size(1);
  Values scores = x.values();
  for (double& score : scores) score *= scale;
  Values lowered = scores;
  for (int64_t row = 0; row < rows; ++row)
    lower_huge_scores(std::span(lowered).subspan(row * columns, columns));
  const Expected weights = softmax_reference(Form::softmax, lowered, rows, compute);
  const Array out = c.output("out", compute, x.shape());
  const Array lse = c.output("lse", compute, {rows});
  c.run([&](const Context& context) { softmax(x.in(), out.out(), {.scale = scale}, context); });
  c.expect_within(out, weights);
  c.run([&](const Context& context) { log_softmax(x.in(), out.out(), {.scale = scale}, context); });
  c.expect_within(out, softmax_reference(Form::log_softmax, scores, rows, compute));
  c.run([&](const Context& context) { logsumexp(x.in(), lse.out(), {.scale = scale}, context); });
  c.expect_within(lse, softmax_reference(Form::logsumexp, scores, rows, compute));

  const Array peaks = c.output("peaks", compute, {(columns + 127) / 128, rows});
  const Array totals = c.output("totals", compute, peaks.shape());
  const Array peak = c.output("peak", compute, {rows});
  const Array inverse = c.output("inverse", compute, {rows});
  c.run([&](const Context& context) {
    softmax_partials(x.in(), peaks.out(), totals.out(), {.scale = std::abs(scale)}, context);
    softmax_finalize(peaks.in(), totals.in(), peak.out(), inverse.out(), context);
    softmax_apply(x.in(), peak.in(), inverse.in(), out.out(), {.scale = std::abs(scale)}, context);
  });
  if (scale > 0) c.expect_within(out, weights);
}

TEST(Range, SoftmaxesScaleInputsOfAnySize) {
  for_cases(50, [](Case& c) {
    const DType type = c.pick(kFloats);
    const int exponent = draw_exponent(c, type, exponents_of(type));
    const int back = std::min(-exponent, exponents_of(compute_type(type)).most + 1);
    const Array x = multiples(c, "x", type, draw_rows(c), exponent);
    expect_softmaxes(c, x, c.note("scale", std::ldexp(c.pick({1.5, 1.5, -1.0}), back)));
  });
}

TEST(Range, SoftmaxesOrderTheLargestScores) {
  for_cases(40, [](Case& c) {
    const DType type = c.pick(kFloats);
    const int exponent = c.note("exponent", c.pick({0, exponents_of(type).most}));
    const Array x = c.in_out("x", type, draw_rows(c));
    const double unit = std::ldexp(1.0, exponent);
    c.fill_from(x, {3 * unit, 3.5 * unit, 3.75 * unit});
    const double scale = std::ldexp(c.pick({1.0, 1.0, -1.0}), exponents_of(compute_type(type)).most - exponent);
    expect_softmaxes(c, x, c.note("scale", scale));
  });
}

TEST(Range, SoftmaxBackwardTakesGradientsOfAnySize) {
  for_cases(40, [](Case& c) {
    const DType type = c.pick(kFloats);
    const Exponents limits = exponents_of(compute_type(type));
    const Shape shape = draw_rows(c);
    const Array y = multiples(c, "y", type, shape, -2);
    const Array dy =
        multiples(c, "dy", type, shape, draw_exponent(c, type, {limits.least + 4, limits.most - 15}));
    const Array out = c.output("out", type, shape);
    const Values ys = y.values();
    Values gradients = dy.values();
    for (int64_t row = 0; row < y.size(); row += shape[1]) {
      const double sum = Sum::of_products(&ys[row], &gradients[row], shape[1]).value();
      for (int64_t i = row; i < row + shape[1]; ++i) gradients[i] = ys[i] * (gradients[i] - sum);
    }
    c.run([&](const Context& context) { softmax_backward(y.in(), dy.in(), out.out(), {}, context); });
    c.expect(out, gradients);
  });
}

TEST(Range, MergeAttentionTakesValuesAndLogarithmsOfAnySize) {
  for_cases(60, [](Case& c) {
    const DType type = c.pick(kFloats);
    const DType compute = compute_type(type);
    const int64_t parts = c.pick({2, 2, 5, 40});
    const int64_t features = c.pick({7, 64, 128});
    // A back end may add the parts up before it divides.
    const Exponents limits = exponents_of(compute);
    const int exponent = draw_exponent(c, type, {limits.least, limits.most - 6});
    const Array values = multiples(c, "values", type, {parts, 1, features}, exponent);
    const Array lse = c.in_out("lse", compute, {parts, 1});
    const double unit = c.note("unit", std::ldexp(c.pick({1, -1}), c.pick({limits.least + 2, 2, limits.most})));
    c.fill_from(lse, {3 * unit, 3.5 * unit, 3.75 * unit});
    Values scores = lse.values();
    const Expected logarithm = softmax_reference(Form::logsumexp, scores, 1, compute);
    lower_huge_scores(scores);
    const Expected weights = softmax_reference(Form::softmax, scores, 1, compute);
    const Values terms = values.values();
    Expected merged(features);
    for (int64_t i = 0; i < parts * features; ++i) {
      merged.values[i % features] += weights.values[i / features] * terms[i];
      merged.slack[i % features] += weights.slack[i / features] * std::abs(terms[i]) + least_of(compute);
    }
    const Array out = c.output("out", type, {1, features});
    const Array out_lse = c.output("out lse", compute, {1});
    c.run([&](const Context& context) {
      merge_attention(values.in(), lse.in(), out.out(), out_lse.out(), {}, context);
    });
    c.expect_within(out, merged);
    c.expect_within(out_lse, logarithm);
  });
}

TEST(Range, RopeRotatesHeadsOfAnySize) {
  for_cases(40, [](Case& c) {
    const DType type = c.pick(kFloats);
    const Shape shape{c.extent(9), 2, c.pick({6, 64, 128})};
    const Exponents limits = exponents_of(type);
    const Array q = multiples(c, "q", type, shape, draw_exponent(c, type, {limits.least, limits.most - 1}));
    const Array out = c.output("out", type, shape);
    const Array positions = c.given("positions", i32, {shape[0]}, counting(shape[0]));
    const RopeFrequencies frequencies(static_cast<int>(shape[2]));
    const bool interleaved = c.note("interleaved", c.chance(0.5));
    Expected expected = rotated(q, exact_angles(frequencies, positions, {shape[0]}, type), interleaved);
    for (double& slack : expected.slack) slack += least_of(compute_type(type));
    c.run([&](const Context& context) {
      rope_at(q.in(), std::nullopt, frequencies, positions.in(), RopeLayout::thd, out.out(), std::nullopt,
              {.interleaved = interleaved}, context);
    });
    c.expect_within(out, expected);
  });
}

TEST(Range, AppendKvDividesByAScaleOfAnySize) {
  for_cases(40, [](Case& c) {
    const DType type = c.pick(kFloats);
    const int exponent = draw_exponent(c, type, exponents_of(type));
    const Array k = multiples(c, "k and v", type, {1, 2, c.pick({6, 64})}, exponent);
    const Array k_cache = c.output("k_cache", c.pick(kFp8), joined({1}, k.shape()));
    const Array v_cache = c.output("v_cache", k_cache.type(), k_cache.shape());
    const Array slots = c.given("slots", i32, {1}, {0});
    const Scalar scale = c.scalar("scale", compute_type(type), std::ldexp(1.0, exponent));
    Values stored = k.values();
    for (double& value : stored) value = std::ldexp(value, -exponent);
    c.run([&](const Context& context) {
      append_kv(k.in(), k.in(), k_cache.out(), v_cache.out(), slots.in(), {.k_scale = scale, .v_scale = scale},
                context);
    });
    c.expect(k_cache, stored);
    c.expect(v_cache, stored);
  });
}

}  // namespace
}  // namespace eaves::test
