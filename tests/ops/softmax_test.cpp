#include "support/scores.h"
#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

Work taking(Form form, const Array& x, const Array& out, const SoftmaxOptions& options = {}) {
  const auto operation = form == Form::softmax ? softmax : form == Form::log_softmax ? log_softmax : logsumexp;
  return [=](const Context& context) { operation(x.in(), out.out(), options, context); };
}

void expect_softmax(Case& c, Form form, const Shape& shape, int axis) {
  const bool reduces = form == Form::logsumexp;
  const DType type = c.pick(kFloats);
  const DType out_type = c.chance(0.2) ? c.pick(kFloats) : reduces ? compute_type(type) : type;
  const DType compute = compute_type(type, out_type);
  const bool in_place = !reduces && out_type == type && c.chance(0.25);
  const Array x = in_place ? c.in_out("x and out", type, shape) : c.input("x", type, shape);
  const Array out = in_place ? x : c.output("out", out_type, reduces ? without(shape, axis) : shape);
  const Masking masking = Masking::draw(c, shape, c.note("axis", axis), type, compute);
  c.fill_normal(x, c.pick({1, 1, 5}));
  spoil_rows(c, x, axis);
  const Values scores = masking.apply(x.axis_last(axis).values(), shape, axis);
  c.run(taking(form, x, out,
               {.axis = c.chance(0.5) ? axis : axis - x.rank(),
                .scale = masking.scale,
                .mask = in(masking.mask),
                .causal = masking.causal,
                .lengths = in(masking.lengths)}));
  c.expect_within(reduces ? out : out.axis_last(axis),
                  softmax_reference(form, scores, count_of(without(shape, axis)), compute));
}

int draw_axis(Case& c, int rank) { return c.chance(0.7) ? rank - 1 : static_cast<int>(c.integer(0, rank - 1)); }

void expect_any_shape(Case& c, Form form) {
  const int rank = c.rank(1);
  const Shape shape = c.shape(rank);
  expect_softmax(c, form, shape, draw_axis(c, rank));
}

/// A few rows whose length is spread evenly, on a logarithmic scale, over the top of the range.
Shape long_rows(Case& c) {
  const auto most = static_cast<double>(target().traits.max_elements);
  const int64_t columns = c.extent_near(static_cast<int64_t>(most * std::exp2(c.uniform(-9, 0))));
  return {std::min(c.pick<int64_t>({1, 2, 3, 9, 40}), std::max<int64_t>(1, std::llround(most / 4) / columns)),
          columns};
}

/// Many rows of about the length that a GPU's thread takes alone, as one chunk or as two.
Shape short_rows(Case& c) {
  const int64_t columns = c.pick({16, 17, 20, 25, 31, 32, 33});
  return {target().traits.max_elements / 8 / columns, columns};
}

TEST(Softmax, MatchesTheReference) {
  for_cases(400, [](Case& c) { expect_any_shape(c, Form::softmax); });
}

TEST(LogSoftmax, MatchesTheReference) {
  for_cases(150, [](Case& c) { expect_any_shape(c, Form::log_softmax); });
}

TEST(Logsumexp, MatchesTheReference) {
  for_cases(150, [](Case& c) { expect_any_shape(c, Form::logsumexp); });
}

TEST(Softmax, TakesLongRowsInEveryForm) {
  for_cases(120, [](Case& c) {
    const int form = c.note("0 softmax, 1 log_softmax, 2 logsumexp", c.pick({0, 0, 0, 1, 2}));
    expect_softmax(c, static_cast<Form>(form), long_rows(c), 1);
  });
}

TEST(Softmax, TakesManyShortRowsOfEveryKind) {
  for (const DType type : {bf16, f32}) {
    // Whole packs and not, at the edges of each team, and where a lane's run would start in its neighbour's
    // bank.
    for (const int64_t columns : {2, 9, 24, 32, 85, 96, 128, 255, 511, 992, 1023, 1046, 1088, 1376, 1377}) {
      Case c;
      const int64_t rows = target().traits.max_elements / 4 / c.note("columns", columns) | 1;
      const Array x = c.input("x", type, {rows, columns});
      const Array out = c.output("out", type, x.shape());
      c.fill_normal(x, 3);
      c.run(taking(Form::softmax, x, out));
      c.expect_within(out, softmax_reference(Form::softmax, x.values(), rows, f32));
    }
  }
}

TEST(Softmax, TakesManyRowsOfAboutTwoChunksInEveryForm) {
  for_cases(60, [](Case& c) {
    const int form = c.note("0 softmax, 1 log_softmax, 2 logsumexp", c.pick({0, 1, 2}));
    expect_softmax(c, static_cast<Form>(form), short_rows(c), 1);
  });
}

/// A GPU holds these in registers, by a part of a warp or by whole ones, and has other kernels with a mask.
TEST(Softmax, TakesRowsOfWholeQuadsInEveryForm) {
  for (const DType type : {f16, bf16, f32}) {
    for (const int64_t columns : {128, 320, 2048}) {
      for (int variant = 0; variant < 4; ++variant) {
        Case c;
        const Form form = variant < 2 ? Form::softmax : Form::logsumexp;
        const Array x = c.input("x", type, {5, columns});
        const Array out = variant < 2 ? c.output("out", type, x.shape()) : c.output("out", f32, {5});
        Masking masking;
        if (variant % 2 == 1) masking.mask = c.input("mask", type, x.shape());
        c.run(taking(form, x, out, {.mask = in(masking.mask)}));
        c.expect_within(out, softmax_reference(form, masking.apply(x.values(), x.shape(), 1), 5, f32));
      }
    }
  }
}

TEST(Softmax, TakesBandsOfRowsThatStartAtAnyElement) {
  for (const DType type : {bf16, f32}) {
    for (const int64_t columns : {128, 1024, 4096}) {
      Case c;
      const Array x = c.input("padded x", type, {3, 3, columns + 1}).slice(1, 0, 2).slice(2, 0, columns);
      const Array out = c.output("out", type, x.shape());
      c.run(taking(Form::softmax, x, out));
      c.expect_within(out, softmax_reference(Form::softmax, x.values(), 6, f32));
    }
  }
}

void expect_row(Form form, const Values& scores, const Values& results) {
  Case c;
  const Array x = c.given("x", f32, {std::ssize(scores)}, scores);
  const Array out = c.output("out", f32, form == Form::logsumexp ? Shape{} : x.shape());
  c.run(taking(form, x, out));
  c.expect(out, results, 3e-7);
}

TEST(Softmax, GivesZerosWhereNothingIsVisible) {
  expect_row(Form::softmax, {-kInf, -kInf}, {0, 0});
  expect_row(Form::log_softmax, {-kInf, -kInf}, {-kInf, -kInf});
  expect_row(Form::logsumexp, {-kInf, -kInf}, {-kInf});
  expect_row(Form::logsumexp, {}, {-kInf});
}

TEST(Softmax, SpreadsNanAndInfinity) {
  expect_row(Form::softmax, {1, kInf, -kInf}, {kNan, kNan, kNan});
  expect_row(Form::softmax, {-kInf, kNan}, {kNan, kNan});
  expect_row(Form::logsumexp, {1, kInf}, {kInf});
  expect_row(Form::logsumexp, {kInf, kNan}, {kNan});
}

TEST(Softmax, HasNoFiniteStandInForMinusInfinity) {
  expect_row(Form::softmax, {-20000, -20001, -kInf}, {0.7310586, 0.2689414, 0});
  expect_row(Form::softmax, {-3e38, -3e38, -kInf}, {0.5, 0.5, 0});
  expect_row(Form::softmax, {3e38, -3e38, 3e38}, {0.5, 0, 0.5});
}

TEST(Softmax, PassesOverAHiddenTile) {
  Values scores(8190, -kInf);
  Values results(8190, 0);
  scores.insert(scores.end(), {0, 1});
  results.insert(results.end(), {0.2689414, 0.7310586});
  expect_row(Form::softmax, scores, results);
}

TEST(Softmax, IgnoresWhatAHiddenScoreHolds) {
  Case c;
  const Array x = c.given("x", f32, {2, 3}, {1, 1, kNan, 2, 2, kInf});
  const Array keep = c.given("keep", boolean, {3}, {1, 1, 0});
  const Array bias = c.given("bias", f32, {3}, {0, 0, -kInf});
  const Array lengths = c.given("lengths", i32, {1}, {2});
  for (const SoftmaxOptions& options : {SoftmaxOptions{.mask = keep.in()}, SoftmaxOptions{.mask = bias.in()},
                                        SoftmaxOptions{.lengths = lengths.in()}}) {
    const Array out = c.output("out", f32, {2, 3});
    c.run(taking(Form::softmax, x, out, options));
    c.expect(out, {0.5, 0.5, 0, 0.5, 0.5, 0}, 1e-7);
  }
}

TEST(Softmax, AlignsTheCausalMaskWithTheLastRow) {
  Case c;
  const Array x = c.given("x", f32, {3, 2}, Values(6, 7));
  const Array out = c.output("out", f32, {3, 2});
  c.run(taking(Form::softmax, x, out, {.causal = true}));
  c.expect(out, {0, 0, 1, 0, 0.5, 0.5}, 1e-7);
}

TEST(Softmax, WorksAfterAnEmptyCall) {
  Case c;
  c.run(taking(Form::softmax, c.input("x", f32, {0, 8}), c.output("out", f32, {0, 8})));
  expect_row(Form::softmax, {4, 4}, {0.5, 0.5});
}

TEST(Softmax, RefusesBadArguments) {
  Case c;
  const Array x = c.in_out("x", f32, {3, 4});
  const Array out = c.output("out", f32, {3, 4});
  const Array lengths = c.given("lengths", i32, {3}, {1, 2, 3});
  const auto with = [&](const SoftmaxOptions& options) { return taking(Form::softmax, x, out, options); };
  c.expect_refusal("softmax: axis ", with({.axis = 2}));
  c.expect_refusal("softmax: axis ", with({.axis = 0, .causal = true}));
  c.expect_refusal("softmax: axis ", with({.axis = 0, .lengths = lengths.in()}));
  c.expect_refusal("softmax: mask ", with({.mask = c.input("mask", boolean, {3}).in()}));
  c.expect_refusal("softmax: mask ", with({.mask = c.input("mask", boolean, {2, 3, 4}).in()}));
  c.expect_refusal<TypeError>("softmax: mask ", with({.mask = c.input("mask", f16, {4}).in()}));
  c.expect_refusal("softmax: lengths ", with({.lengths = lengths.split_into({3, 1}).in()}));
  c.expect_refusal("softmax: lengths ", with({.lengths = lengths.slice(0, 0, 2).in()}));
  c.expect_refusal<TypeError>("softmax: lengths ", with({.lengths = x.select(1, 0).in()}));
  c.expect_refusal("softmax: out ", with({.mask = out.in()}));
  c.expect_refusal("softmax: out ", taking(Form::softmax, x.slice(0, 0, 2), x.slice(0, 1, 2)));
  c.expect_refusal<TypeError>("log_softmax: x ", taking(Form::log_softmax, c.input("x", e4m3, {3, 4}), out));
  c.expect_refusal("logsumexp: out ", taking(Form::logsumexp, x, out));
  c.expect_refusal("softmax_backward: dy ", [&](const Context& context) {
    softmax_backward(x.in(), x.slice(1, 0, 3).in(), out.out(), {}, context);
  });
}

void expect_gradient(Case& c, const Shape& shape, int axis) {
  const DType type = c.pick(kFloats);
  const int replaced = c.note("out is 1 y, 2 dy", c.pick({0, 0, 0, 1, 2}));
  const Array y = replaced == 1 ? c.in_out("y", type, shape) : c.input("y", type, shape);
  const Array dy = replaced == 2 ? c.in_out("dy", type, shape) : c.input("dy", type, shape);
  const Array out = replaced == 0 ? c.output("out", type, shape) : replaced == 1 ? y : dy;
  const double scale = c.note("scale", c.pick({1.0, 0.125, -2.5}));
  const double error = sum_error(c, compute_type(type), {y, dy});
  const int64_t columns = shape[c.note("axis", axis)];
  const Values ys = y.axis_last(axis).values();
  const Values dys = dy.axis_last(axis).values();
  Expected expected(y.size());
  for (int64_t row = 0; row < y.size(); row += columns) {
    const Sum sum = Sum::of_products(&ys[row], &dys[row], columns);
    for (int64_t i = row; i < row + columns; ++i) {
      const double rounding = 4 * epsilon(compute_type(type)) * (std::abs(dys[i]) + std::abs(sum.value()));
      expected.values[i] = scale * ys[i] * (dys[i] - sum.value());
      expected.slack[i] = std::abs(scale * ys[i]) * (error * sum.magnitude() + rounding);
    }
  }
  c.run([&](const Context& context) {
    softmax_backward(y.in(), dy.in(), out.out(), {.axis = axis, .scale = scale}, context);
  });
  c.expect_within(out.axis_last(axis), expected);
}

TEST(SoftmaxBackward, MatchesTheReference) {
  for_cases(200, [](Case& c) {
    const int rank = c.rank(1);
    const Shape shape = c.shape(rank);
    expect_gradient(c, shape, draw_axis(c, rank));
  });
}

TEST(SoftmaxBackward, TakesManyRowsOfAboutTwoChunks) {
  for_cases(20, [](Case& c) { expect_gradient(c, short_rows(c), 1); });
}

TEST(SoftmaxBackward, TakesLongRows) {
  for_cases(50, [](Case& c) { expect_gradient(c, long_rows(c), 1); });
}

}  // namespace
}  // namespace eaves::test
