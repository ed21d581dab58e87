#include <algorithm>

#include "support/scores.h"
#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

TEST(RmsNorm, MatchesTheReference) {
  for_cases(350, [](Case& c) {
    const DType type = c.pick(kFloats);
    const DType compute = compute_type(type);
    const Shape shape =
        c.chance(0.4) ? Shape{c.integer(1, 3), c.extent_near(c.budget() / 2)} : c.shape(c.rank(1));
    const int64_t columns = shape.back();
    const bool in_place = c.chance(0.25);
    const Array x = in_place ? c.in_out("x and out", type, shape) : c.input("x", type, shape);
    const Array out = in_place ? x : c.output("out", type, shape);
    const Array weight = c.input("weight", c.pick({type, compute}), {columns});
    const double eps = c.note("eps", c.pick({1e-6, 1e-5, 0.5}));
    c.fill_normal(x, c.pick({1.0, 1e-3, 500.0}));
    if (x.size() > 0 && c.chance(0.2)) c.some_line(x, -1).fill(c.pick({0.0, kNan}));
    Values inputs = x.values();
    std::optional<Array> residual;
    if (c.chance(0.5)) {
      residual = c.in_out("residual", c.pick({type, compute}), shape);
      const Values before = residual->values();
      for (std::size_t i = 0; i < inputs.size(); ++i)
        inputs[i] = rounded(residual->type(), inputs[i] + before[i]);
    }
    const Values weights = weight.values();
    Expected expected(x.size());
    for (int64_t row = 0; row < std::ssize(inputs); row += columns) {
      const double squares = Sum::of_products(&inputs[row], &inputs[row], columns).value();
      const double root = std::sqrt(squares / static_cast<double>(columns) + eps);
      for (int64_t i = row; i < row + columns; ++i) {
        expected.values[i] = inputs[i] / root * weights[i - row];
        expected.slack[i] = kSumEpsilons * epsilon(compute) * std::abs(expected.values[i]);
      }
    }
    c.run([&](const Context& context) {
      rms_norm(x.in(), weight.in(), out.out(), {.eps = eps, .residual = test::out(residual)}, context);
    });
    c.expect_within(out, expected);
    if (residual) c.expect(*residual, inputs);
  });
}

TEST(Swiglu, MatchesTheReference) {
  for_cases(120, [](Case& c) {
    const DType type = c.pick(kFloats);
    const Shape shape = c.shape(c.rank());
    const int replaced = c.note("out is 1 gate, 2 up", c.pick({0, 0, 0, 1, 2}));
    const Array gate = replaced == 1 ? c.in_out("gate", type, shape) : c.input("gate", type, shape);
    const Array up = replaced == 2 ? c.in_out("up", type, shape) : c.input("up", type, shape);
    const Array out = replaced == 0 ? c.output("out", type, shape) : replaced == 1 ? gate : up;
    c.fill_normal(gate, c.pick({1, 4, 50}));
    if (c.chance(0.2)) c.fill_from(gate, {0, -0.5, 90, -90, 1000, -1000, kNan, kInf});
    const Values gates = gate.values();
    const Values ups = up.values();
    Expected expected(gate.size());
    for (std::size_t i = 0; i < gates.size(); ++i) {
      const double sigmoid = 1 / (1 + std::exp(-gates[i]));
      const double error = sigmoid * epsilon(compute_type(type)) * (8 + 2 * std::max(-gates[i], 0.0));
      expected.values[i] = gates[i] * sigmoid * ups[i];
      expected.slack[i] = std::abs(gates[i] * ups[i]) * (error + least_probability(compute_type(type)));
    }
    c.run([&](const Context& context) { swiglu(gate.in(), up.in(), out.out(), context); });
    c.expect_within(out, expected);
  });
}

TEST(RmsNormAndSwiglu, RefuseBadArguments) {
  Case c;
  const Array x = c.in_out("x", f16, {2, 4});
  const Array weight = c.input("weight", f16, {4});
  const Array out = c.output("out", f16, {2, 4});
  const auto normalising = [&](const Array& weights, const RmsNormOptions& options) -> Work {
    return [=](const Context& context) { rms_norm(x.in(), weights.in(), out.out(), options, context); };
  };
  c.expect_refusal("rms_norm: weight ", normalising(weight.slice(0, 0, 3), {}));
  c.expect_refusal<TypeError>("rms_norm: weight ", normalising(c.input("weight", bf16, {4}), {}));
  c.expect_refusal("rms_norm: eps ", normalising(weight, {.eps = -1}));
  c.expect_refusal("rms_norm: residual ", normalising(weight, {.residual = x.out()}));
  c.expect_refusal("rms_norm: out ", normalising(weight, {.residual = out.out()}));
  c.expect_refusal("swiglu: up ",
                   [&](const Context& context) { swiglu(x.in(), weight.in(), out.out(), context); });
}

}  // namespace
}  // namespace eaves::test
