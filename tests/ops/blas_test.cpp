#include <algorithm>

#include "support/case.h"
#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

Array vector_of(Case& c, DType type, const Values& values) {
  return c.in_out("vector", type, {std::ssize(values)}, values);
}

TEST(Axpy, MatchesTheReference) {
  for_cases(150, [](Case& c) {
    const DType type = c.pick(kAnyFloats);
    const DType compute = compute_type(type);
    const Array x = c.input("x", type, c.shape(1));
    const Array y = c.in_out("y", type, x.shape());
    const double alpha = rounded(compute, c.pick({0.3, -1.7, 1.0, 200.0, 0.0}));
    const Scalar scalar = c.scalar("alpha", compute, alpha);
    if (alpha == 0) x.fill(kNan);
    const Values xs = x.values();
    Expected expected(y.size());
    expected.values = y.values();
    for (std::size_t i = 0; i < xs.size() && alpha != 0; ++i) {
      expected.slack[i] = 2 * epsilon(compute) * (std::abs(alpha * xs[i]) + std::abs(expected.values[i]));
      expected.values[i] += alpha * xs[i];
    }
    c.run([&](const Context& context) { axpy(scalar, x.in(), y.out(), context); });
    c.expect_within(y, expected);
  });
}

TEST(Axpy, RoundsAfterAdding) {
  Case c;
  const Array x = vector_of(c, f16, {40000});
  const Array y = vector_of(c, f16, {-60000});
  c.run([&](const Context& context) { axpy(2, x.in(), y.out(), context); });
  c.expect(y, {20000});
}

TEST(Scal, MatchesTheReference) {
  for_cases(100, [](Case& c) {
    const DType type = c.pick(kAnyFloats);
    const Array x = c.in_out("x", type, c.shape(1));
    const double alpha = c.pick({0.375, -3.0, 1.0, 0.0});
    const Scalar scalar = c.scalar("alpha", compute_type(type), alpha);
    if (c.chance(0.4)) c.fill_bits(x);
    Values products = x.values();
    for (double& value : products) value *= alpha;
    c.run([&](const Context& context) { scal(scalar, x.out(), context); });
    c.expect(x, products);
  });
}

TEST(Scal, ByZeroKeepsNan) {
  Case c;
  const Array x = vector_of(c, f32, {kNan, 2});
  c.run([&](const Context& context) { scal(0.0, x.out(), context); });
  c.expect(x, {kNan, 0});
}

void expect_dot(Case& c, const Array& x, const Array& y, double value, double slack = 0) {
  const Array out = c.output("out", compute_type(x.type()), {});
  c.run([&](const Context& context) { dot(x.in(), y.in(), out.out(), context); });
  c.expect(out, {value}, slack);
}

TEST(Dot, MatchesTheReference) {
  for_cases(200, [](Case& c) {
    const Array x = c.input("x", c.pick(kAnyFloats), c.shape(1));
    const Array y = c.chance(0.1) ? x : c.input("y", x.type(), x.shape());
    const double error = sum_error(c, compute_type(x.type()), {x, y});
    if (x.size() > 0 && c.chance(0.1)) x.select(0, c.integer(0, x.size() - 1)).fill(c.pick({kNan, kInf}));
    const Values xs = x.values();
    const Values ys = y.values();
    const Sum sum = Sum::of_products(xs.data(), ys.data(), x.size());
    expect_dot(c, x, y, sum.value(), error * sum.magnitude());
  });
}

TEST(Dot, TakesNegativeIncrementsAndNothing) {
  Case c;
  expect_dot(c, vector_of(c, f32, {1, 2, 3}).slice(0, 2, 3, -1), vector_of(c, f32, {10, 20, 30}), 100);
  expect_dot(c, vector_of(c, f32, {}), vector_of(c, f32, {}), 0);
}

void expect_norm(Case& c, const Array& x, double value) {
  const Array out = c.output("out", compute_type(x.type()), {});
  const double least = out.type() == f32 ? 0x1p-149 : 0x1p-1074;
  c.run([&](const Context& context) { nrm2(x.in(), out.out(), context); });
  c.expect(out, {value}, value == 0 ? 0 : std::max(kSumEpsilons * epsilon(out.type()) * value, least));
}

/// The exponent of the type's largest power of two; its subnormals begin near the negative of this.
double exponent_range(DType type) { return type == f64 ? 1023 : type == f32 || type == bf16 ? 127 : 8; }

TEST(Nrm2, MatchesTheReferenceAtEveryScale) {
  for_cases(250, [](Case& c) {
    const Array x = c.input("x", c.pick(kAnyFloats), c.shape(1));
    const double range = exponent_range(x.type());
    const auto some_scale = [&] { return c.note("scale", std::exp2(c.uniform(-range - 5, range - 13))); };
    if (c.chance(0.5)) c.fill_normal(x, some_scale());
    if (x.size() > 0) {
      if (c.chance(0.3)) c.fill_normal(c.some_stretch(x), some_scale());
      if (c.chance(0.1)) c.some_stretch(x).fill(0);
      for (const double special : {kNan, -kInf}) {
        if (c.chance(0.1)) x.select(0, c.integer(0, x.size() - 1)).fill(special);
      }
    }
    const Values xs = x.values();
    double largest = 0;
    for (const double value : xs) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
    const int exponent = largest > 0 ? std::ilogb(largest) : 0;
    Sum squares;
    for (const double value : xs) squares.add(std::pow(std::ldexp(value, -exponent), 2));
    expect_norm(c, x, std::ldexp(std::sqrt(squares.value()), exponent));
  });
}

TEST(Nrm2, SurvivesSquaresOutOfRange) {
  Case c;
  expect_norm(c, vector_of(c, f32, {3e20, 4e20}), 5e20);
  expect_norm(c, vector_of(c, f32, {3e-28, 4e-28}), 5e-28);
  expect_norm(c, vector_of(c, f64, {3e200, 4e200}), 5e200);
  expect_norm(c, vector_of(c, f32, {0x3p125, 0x4p125}), 0x5p125);
  expect_norm(c, vector_of(c, f32, {0x3p-145, 0x4p-145}), 0x5p-145);
  expect_norm(c, vector_of(c, f64, {0x3p-1070, 0x4p-1070}), 0x5p-1070);
}

TEST(Level1, RefusesBadArguments) {
  Case c;
  const Array x = c.in_out("x", f32, {8});
  const Array y = c.in_out("y", f32, {8});
  const Array out = c.output("out", f32, {});
  const Array wide = c.in_out("wide", f64, {});
  const Array matrix = c.input("matrix", f32, {2, 4});
  const View elsewhere(out.in().data(), f32, {}, Device::cuda(5));
  c.expect_refusal("dot: y ", [&](const Context& on) { dot(x.in(), y.slice(0, 0, 7).in(), out.out(), on); });
  c.expect_refusal("dot: out ", [&](const Context& on) { dot(x.in(), y.in(), y.select(0, 3).out(), on); });
  c.expect_refusal<TypeError>("dot: out ", [&](const Context& on) { dot(x.in(), y.in(), wide.out(), on); });
  c.expect_refusal("nrm2: x ", [&](const Context& on) { nrm2(matrix.in(), out.out(), on); });
  c.expect_refusal("axpy: y ", [&](const Context& on) { axpy(2, x.in(), y.slice(0, 0, 7).out(), on); });
  c.expect_refusal("axpy: y ",
                   [&](const Context& on) { axpy(2, x.slice(0, 0, 7).in(), x.slice(0, 1, 7).out(), on); });
  c.expect_refusal("axpy: alpha ", [&](const Context& on) { axpy(elsewhere, x.in(), y.out(), on); });
  c.expect_refusal<TypeError>("scal: alpha ", [&](const Context& on) { scal(wide.in(), x.out(), on); });
  c.expect_refusal("scal: x ", [&](const Context& on) { scal(x.select(0, 2).in(), x.out(), on); });
}

DType vector_type(Case& c, DType matrix) {
  if (size_of(matrix) == 1) return c.pick({matrix, f16, bf16, f32});
  return c.chance(0.7) ? matrix : compute_type(matrix);
}

TEST(Gemv, MatchesTheReference) {
  for_cases(500, [](Case& c) {
    const DType type = c.pick(kAnyFloats);
    const Array stored = c.input("a", type, c.shape(2));
    const Array a = c.note("transposed", c.chance(0.5)) ? stored.permuted({1, 0}) : stored;
    const int64_t rows = a.size(0);
    const int64_t columns = a.size(1);
    const Array x = c.input("x", vector_type(c, type), {columns});
    const DType out_type = c.pick({x.type(), compute_type(type), c.pick(kAnyFloats)});
    const DType compute = compute_type(type, out_type);
    const double alpha = c.pick({1.0, 1.0, 1.0, 0.375, -2.0, 0.0});
    const double beta = c.pick({0.0, 0.0, 1.0, -0.75});
    const Array out = beta == 0 ? c.output("out", out_type, {rows}) : c.in_out("out", out_type, {rows});
    std::optional<Array> row_scale;
    if (c.chance(0.3)) row_scale = c.input("row_scale", compute, {rows});
    const GemvOptions options{.alpha = c.scalar("alpha", compute, alpha),
                              .beta = c.scalar("beta", compute, beta),
                              .row_scale = in(row_scale)};
    const double error = sum_error(c, compute, {a, x});
    if (a.size() > 0 && (alpha == 0 || c.chance(0.1))) c.some_stretch(c.some_line(a, 1)).fill(kNan);

    const Values as = a.values();
    const Values xs = x.values();
    const Values before = out.values();
    const Values scales = row_scale ? row_scale->values() : Values(rows, 1);
    Expected expected(rows);
    for (int64_t i = 0; i < rows; ++i) {
      const Sum sum = Sum::of_products(as.data() + i * columns, xs.data(), alpha == 0 ? 0 : columns);
      const double product = alpha * scales[i] * sum.value();
      const double kept = beta == 0 ? 0 : beta * before[i];
      expected.values[i] = product + kept;
      expected.slack[i] = error * std::abs(alpha * scales[i]) * sum.magnitude() +
                          3 * epsilon(compute) * (std::abs(product) + std::abs(kept));
    }
    c.run([&](const Context& context) { gemv(a.in(), x.in(), out.out(), options, context); });
    c.expect_within(out, expected);
  });
}

TEST(Gemv, HasMoreRowsThanAGridsSecondAxis) {
  Case c;
  constexpr int64_t kRows = 65537;
  const Array a = c.input("a", f32, {kRows, 2});
  a.select(1, 0).assign(counting(kRows));
  a.select(1, 1).fill(1);
  const Array x = vector_of(c, f32, {1, 1});
  const Array out = c.output("out", f32, {kRows});
  c.run([&](const Context& context) { gemv(a.in(), x.in(), out.out(), {}, context); });
  c.expect(out, counting(kRows, 1));
}

TEST(Gemv, IgnoresTheOutputWithBetaZero) {
  Case c;
  const Array a = c.given("a", f32, {2, 2}, {1, 2, 3, 4});
  const Array x = vector_of(c, f32, {1, 1});
  const Array out = vector_of(c, f32, {kNan, kInf});
  c.run([&](const Context& context) { gemv(a.in(), x.in(), out.out(), {}, context); });
  c.expect(out, {3, 7});
}

TEST(Gemv, RoundsAfterScaling) {
  Case c;
  const Array a = c.given("a", f16, {1, 2}, {256, 256});
  const Array out = c.output("out", f16, {1});
  c.run([&](const Context& context) {
    gemv(a.in(), a.select(0, 0).in(), out.out(), {.alpha = 0.0625}, context);
  });
  c.expect(out, {8192});
}

TEST(Gemv, RefusesBadArguments) {
  Case c;
  const Array a = c.in_out("a", f32, {3, 3});
  const Array x = c.in_out("x", f32, {3});
  const Array out = c.output("out", f32, {3});
  const auto product = [&](const Array& vector, const Array& result, const GemvOptions& options = {}) -> Work {
    return [=](const Context& context) { gemv(a.in(), vector.in(), result.out(), options, context); };
  };
  c.expect_refusal("gemv: x ", product(x.slice(0, 0, 2), out));
  c.expect_refusal<TypeError>("gemv: x ", product(c.input("x", f16, {3}), out));
  c.expect_refusal("gemv: out ", product(x, out.slice(0, 0, 2)));
  c.expect_refusal("gemv: out ", product(x, x));
  c.expect_refusal("gemv: out ", product(x, a.select(1, 2)));
  c.expect_refusal("gemv: row_scale ", product(x, out, {.row_scale = x.slice(0, 0, 2).in()}));
  c.expect_refusal("gemv: beta ", product(x, out, {.beta = View(x.in().data(), f32, {}, Device::cuda(5))}));
}

}  // namespace
}  // namespace eaves::test
