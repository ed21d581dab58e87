// geglu, swiglu's options, and the backward passes of both.

#include <algorithm>
#include <numbers>

#include "support/case.h"

namespace eaves::test {
namespace {

using enum DType;
using Approximation = GeluApproximation;

struct Gate {
  std::optional<GegluOptions> gelu = std::nullopt;
  SwigluOptions silu = {};

  /// What multiplies the gate, its derivative, and the size of the exponent that rounding errors grow with.
  struct Opening {
    double value;
    double slope;
    double exponent;
  };

  [[nodiscard]] Opening opening(double g) const {
    const double root = std::sqrt(2 / std::numbers::pi);
    if (gelu && gelu->approximate == Approximation::none)
      return {std::erfc(-g / std::numbers::sqrt2) / 2, root / 2 * std::exp(-g * g / 2), g * g / 2};
    const double z = gelu ? 2 * root * (g + 0.044715 * g * g * g) : silu.slope * g;
    const double dz = gelu ? 2 * root * (1 + 3 * 0.044715 * g * g) : silu.slope;
    return {1 / (1 + std::exp(-z)), dz / (2 + 2 * std::cosh(z)), std::abs(z)};
  }

  [[nodiscard]] Work forward(const Array& gate, const Array& up, const Array& out) const {
    return [=, *this](const Context& context) {
      gelu ? geglu(gate.in(), up.in(), out.out(), *gelu, context)
           : swiglu(gate.in(), up.in(), out.out(), silu, context);
    };
  }
  [[nodiscard]] Work backward(const Array& dy, const Array& gate, const Array& up, const Array& dgate,
                              const Array& dup) const {
    return [=, *this](const Context& context) {
      if (gelu) return geglu_backward(dy.in(), gate.in(), up.in(), dgate.out(), dup.out(), *gelu, context);
      swiglu_backward(dy.in(), gate.in(), up.in(), dgate.out(), dup.out(), silu, context);
    };
  }
};

constexpr std::array kGates{Gate{}, Gate{GegluOptions{}}, Gate{GegluOptions{Approximation::tanh}},
                            Gate{.silu = {.slope = 1.702, .limit = 7, .up_offset = 1}},
                            Gate{.silu = {.slope = -0.5, .limit = 0.5}}};

TEST(Gates, MatchTheReferenceBothWays) {
  for_cases(150, [](Case& c) {
    const Gate& form = kGates.at(c.note("gate", c.integer(0, 4)));
    const DType type = c.pick(kFloats);
    const Shape shape = c.shape(c.rank());
    const Shape replaced = c.note("the inputs that dgate and dup replace, if under 3", c.permutation(7));
    std::vector<Array> inputs;
    for (const char* name : {"dy", "gate", "up"}) {
      const bool written = replaced[0] == std::ssize(inputs) || replaced[1] == std::ssize(inputs);
      inputs.push_back(written ? c.in_out(name, type, shape) : c.input(name, type, shape));
    }
    const Array dgate = replaced[0] < 3 ? inputs[replaced[0]] : c.output("dgate", type, shape);
    const Array dup = replaced[1] < 3 ? inputs[replaced[1]] : c.output("dup", type, shape);
    const Array out = c.output("out", type, shape);
    c.fill_normal(inputs[1], c.pick({1, 4, 12, 50}));
    if (c.chance(0.2)) c.fill_from(inputs[1], {0, -0.5, 0.5, 7, 90, -90, 1000, -1000, kNan});
    if (c.chance(0.2)) c.fill_from(inputs[2], {0, -0.5, 0.5, 7, -7, 8, -8, kNan});
    const Values dys = inputs[0].values();
    const Values gates = inputs[1].values();
    const Values ups = inputs[2].values();
    const double limit = form.silu.limit.value_or(kInf);
    const double least = type == f64 ? 0x1p-1020 : 0x1p-146;
    Expected forward(out.size());
    Expected to_gate(out.size());
    Expected to_up(out.size());
    for (std::size_t i = 0; i < gates.size(); ++i) {
      const double g = std::min(gates[i], limit);
      const double u = std::clamp(ups[i], -limit, limit) + form.silu.up_offset;
      const auto [opening, slope, exponent] = form.opening(g);
      const double error = epsilon(compute_type(type)) * (10 + 3 * exponent);
      const double value_slack =
          std::abs(g) * ((opening < 0.5 ? error : 10 * epsilon(compute_type(type))) * opening + least);
      forward.values[i] = g * opening * u;
      forward.slack[i] = value_slack * std::abs(u) + least;
      if (!(gates[i] > limit)) {
        to_gate.values[i] = dys[i] * u * (opening + g * slope);
        to_gate.slack[i] = std::abs(dys[i] * u) * (std::min(error, 1e-3) * (opening + std::abs(g * slope)) +
                                                   least * (1 + 3 * exponent)) +
                           least;
      }
      if (!(std::abs(ups[i]) > limit)) {
        to_up.values[i] = dys[i] * g * opening;
        to_up.slack[i] = value_slack * std::abs(dys[i]) + least;
      }
    }
    c.run(form.forward(inputs[1], inputs[2], out));
    c.expect_within(out, forward);
    c.run(form.backward(inputs[0], inputs[1], inputs[2], dgate, dup));
    c.expect_within(dgate, to_gate);
    c.expect_within(dup, to_up);
  });
}

TEST(Gates, GeluKeepsItsTails) {
  for (const Gate& form : {kGates[1], kGates[2]}) {
    Case c;
    const bool tanh = form.gelu->approximate == Approximation::tanh;
    const Array gate = c.given("gate", f32, {5}, {-6, 1, 11, 1e20, -1e20});
    const Array ones = c.given("ones", f32, {5}, Values(5, 1));
    const Array out = c.output("out", f32, {5});
    const Array slopes = c.output("slopes", f32, {5});
    c.run(form.forward(gate, ones, out));
    c.expect(out.slice(0, 0, 1), {tanh ? -8.43965e-11 : -5.919526e-9}, tanh ? 1e-15 : 3e-14);
    c.expect(out.slice(0, 1, 4), {tanh ? 0.841192 : 0.8413447, 11, 1e20, 0}, 5e-7);
    c.run(form.backward(ones, gate, ones, slopes, out));
    c.expect(slopes.slice(0, 3, 2), {1, 0});
  }
}

TEST(Gates, RefuseBadArguments) {
  Case c;
  const Array x = c.in_out("x", f16, {2, 4});
  const Array y = c.in_out("y", f16, {2, 4});
  for (const double limit : {0.0, -1.0, kNan})
    c.expect_refusal("swiglu: limit ", Gate{.silu = {.limit = limit}}.forward(x, x, y));
  c.expect_refusal("swiglu: slope ", Gate{.silu = {.slope = kNan}}.forward(x, x, y));
  c.expect_refusal("geglu: up ", kGates[1].forward(x, x.select(0, 0), y));
  c.expect_refusal("swiglu_backward: out[1] ", kGates[0].backward(x, x, x, y, y));
  c.expect_refusal<TypeError>("geglu_backward: gate ",
                              kGates[1].backward(x, c.input("gate", f32, {2, 4}), x, x, y));
}

TEST(Gates, NewOverloadsLeaveShortCallsAsTheyWere) {
  const std::vector<float> x{3, 4};
  const std::vector<float> ones{1, 1};
  std::vector<float> out(2);
  swiglu(x, ones, out, {});
  EXPECT_FLOAT_EQ(out[0], 2.8577223F);
  swiglu(x, ones, out, {.slope = 0});
  EXPECT_FLOAT_EQ(out[0], 1.5F);
  rms_norm(x, {ones.data(), {2}}, out);
  EXPECT_FLOAT_EQ(out[0], 0.8485281F);
}

}  // namespace
}  // namespace eaves::test
