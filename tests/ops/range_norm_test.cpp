// rms_norm of rows whose squares overflow or underflow the compute type.

#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

void expect_norm(DType type, const Values& row, double eps, const Values& expected) {
  Case c;
  const Shape shape{std::ssize(row)};
  const Array x = c.given("x", type, shape, c.note("row", row));
  const Array weight = c.given("weight", type, shape, Values(row.size(), 1));
  const Array out = c.output("out", type, shape);
  c.run([&](const Context& context) { rms_norm(x.in(), weight.in(), out.out(), {.eps = eps}, context); });
  c.expect(out, expected, 4 * epsilon(compute_type(type)));
}

TEST(RmsNormRange, SquaresMayOverflow) {
  for (const DType type : {f32, bf16}) {
    expect_norm(type, {2e19}, 1e-6, {1});
    expect_norm(type, {-3e38, 3e38}, 1e-6, {-1, 1});
    expect_norm(type, Values(100, 1e19), 1e-6, Values(100, 1));
  }
  expect_norm(f64, {2e154}, 1e-6, {1});
  expect_norm(f64, {-1.7e308, 1.7e308}, 1e-6, {-1, 1});
}

TEST(RmsNormRange, SquaresMayUnderflow) {
  for (const DType type : {f32, bf16}) {
    expect_norm(type, {1e-30}, 0, {1});
    expect_norm(type, {0x1p-133, 0, 0, 0}, 0, {2, 0, 0, 0});
    expect_norm(type, {0x1p-72}, 0x3p-144, {0.5});
  }
  expect_norm(f32, {0x1p-149, 0, 0, 0}, 0, {2, 0, 0, 0});
  expect_norm(f64, {1e-200}, 0, {1});
  expect_norm(f64, {0x1p-1074, 0, 0, 0}, 0, {2, 0, 0, 0});
}

TEST(RmsNormRange, ZerosAndInfinitiesAreNotRescued) {
  for (const DType type : kFloats) {
    expect_norm(type, {0, 0}, 1e-6, {0, 0});
    expect_norm(type, {0, 0}, 0, {kNan, kNan});
    expect_norm(type, {kInf, 1}, 1e-6, {kNan, 0});
  }
}

/// The root of mean(x * x) + eps, over a power of two that keeps every step in range.
struct ScaledRoot {
  int exponent;
  double root;

  static ScaledRoot of(const Values& row, double eps) {
    double largest = std::sqrt(eps);
    for (const double x : row) largest = std::max(largest, std::abs(x));
    const int exponent = largest > 0 ? std::ilogb(largest) : 0;
    Sum squares;
    for (const double x : row) squares.add(std::pow(std::ldexp(x, -exponent), 2));
    return {exponent,
            std::sqrt(squares.value() / static_cast<double>(row.size()) + std::ldexp(eps, -2 * exponent))};
  }
};

TEST(RmsNormRange, RowsAndStretchesOfAnyMagnitudeShareACall) {
  for_cases(100, [](Case& c) {
    const DType type = c.pick({f32, f32, bf16, f64});
    const DType compute = compute_type(type);
    const int64_t columns = c.chance(0.4) ? c.extent_near(c.budget() / 2) : c.extent(c.budget());
    const Shape shape{std::clamp<int64_t>(c.budget() / columns, 1, 40), columns};
    const bool adds = c.chance(0.3);
    const Array x = c.in_out("x", type, shape);
    const Array stored = adds ? c.in_out("residual", c.pick({type, compute}), shape) : x;
    const Array out = c.output("out", type, shape);
    const Array weight = c.input("weight", type, {columns});
    const double eps = c.note("eps", c.pick({1e-6, 0.0, 0.0, 0x1p-100}));
    // Both ends of the range, and the whole of it.
    const int64_t most = type == f64 ? 1020 : 124;
    const auto magnitude = [&] {
      return std::ldexp(1, static_cast<int>(c.pick<int64_t>({0, most, -most - 6, c.integer(-most, most)})));
    };
    if (adds) x.fill(0);
    for (int64_t row = 0; row < shape[0]; ++row) {
      c.fill_normal(stored.select(0, row), magnitude());
      if (c.chance(0.5)) c.fill_normal(c.some_stretch(stored.select(0, row)), magnitude());
    }
    const Values weights = weight.values();
    Expected expected(0);
    for (int64_t row = 0; row < shape[0]; ++row) {
      const Values inputs = stored.select(0, row).values();
      const auto [exponent, root] = ScaledRoot::of(inputs, eps);
      for (int64_t i = 0; i < columns; ++i) {
        expected.values.push_back(std::ldexp(inputs[i], -exponent) / root * weights[i]);
        // Results near the bottom of the range have lost bits.
        expected.slack.push_back(kSumEpsilons * epsilon(compute) * std::abs(expected.values.back()) +
                                 (type == f64 ? 0x1p-1000 : 0x1p-110));
      }
    }
    c.run([&](const Context& context) {
      const auto residual = adds ? std::optional(stored.out()) : std::nullopt;
      rms_norm(x.in(), weight.in(), out.out(), {.eps = eps, .residual = residual}, context);
    });
    c.expect_within(out, expected);
  });
}

}  // namespace
}  // namespace eaves::test
