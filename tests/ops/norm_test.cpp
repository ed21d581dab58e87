// layer_norm, rms_norm's options, and the backward passes of both.

#include <algorithm>

#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

/// A row normalised in long double, whose range holds every square.
struct Normalised {
  Values unit;
  long double factor;
  /// What the rounding of the mean may add to each unit, in epsilons.
  double drift = 0;

  Normalised(const double* x, int64_t columns, double eps, bool centred) : unit(columns) {
    const long double first = centred ? x[0] : 0;
    long double mean = 0;
    // Where the first element is an outlier, one pass would round the same way at every term.
    for (int pass = 0; centred && pass < 2; ++pass) {
      long double rest = 0;
      for (int64_t i = 0; i < columns; ++i) rest += x[i] - first - mean;
      mean += rest / columns;
    }
    long double squares = 0;
    for (int64_t i = 0; i < columns; ++i) squares += (x[i] - first - mean) * (x[i] - first - mean);
    factor = 1 / std::sqrt(squares / columns + eps);
    for (int64_t i = 0; i < columns; ++i) {
      unit[i] = static_cast<double>((x[i] - first - mean) * factor);
      if (centred) drift += std::abs(unit[i]) / static_cast<double>(columns);
    }
  }

  [[nodiscard]] double size(int64_t i) const { return std::abs(unit[i]) + drift; }
};

/// Results near the bottom of the range have lost bits.
double underflow(DType type) { return type == f64 ? 0x1p-1000 : 0x1p-110; }

/// The arguments that both directions share.
struct Norm {
  bool centred;
  DType type;
  Shape shape;
  int64_t columns;
  double eps;
  std::optional<Array> weight;
  double offset;
  double error;

  explicit Norm(Case& c)
      : Norm{c, c.chance(0.6), c.pick(kFloats),
             c.chance(0.4) ? Shape{c.integer(1, 3), c.extent_near(c.budget() / 2)} : c.shape(c.rank(1))} {}

  Norm(Case& c, bool is_centred, DType of, const Shape& sizes)
      : centred(c.note("centred", is_centred)),
        type(of),
        shape(sizes),
        columns(shape.back()),
        eps(c.note("eps", c.pick({1e-6, 1e-5, 0.5, 0x1p-100}))),
        weight(parameter(c, "weight")),
        offset(c.note("weight_offset", weight && !centred ? c.pick({0.0, 1.0, -0.25}) : 0)),
        error(kSumEpsilons * epsilon(compute_type(type))) {}

  std::optional<Array> parameter(Case& c, const char* name) const {
    if (c.chance(0.2)) return std::nullopt;
    return c.input(name, c.pick({type, type, type == f32 ? c.pick({f16, bf16}) : compute_type(type)}),
                   {columns});
  }

  [[nodiscard]] Values weights() const {
    Values values = weight ? weight->values() : Values(columns, 1);
    for (double& value : values) value = rounded(compute_type(type), value + offset);
    return values;
  }

  /// Some rows get a large mean, an extreme size, a constant or NaN.
  void fill(Case& c, const Array& x) const {
    c.fill_normal(x, c.pick({1.0, 1e-3, 500.0}), c.pick({0.0, 0.0, 1e4}));
    for (int i = x.size() > 0 ? c.pick({0, 1, 4}) : 0; i > 0; --i) {
      const int64_t most = type == f64 ? 1020 : type == f16 ? 12 : 124;
      const double size =
          std::ldexp(1, static_cast<int>(c.pick<int64_t>({most, -most, c.integer(-most, most)})));
      const Array line = c.some_line(x, -1);
      if (c.chance(0.3)) {
        line.fill(c.pick({0.0, 1.1 * size, kNan}));
      } else {
        c.fill_normal(c.chance(0.5) ? line : c.some_stretch(line), size);
      }
    }
  }
};

void check_forward(Case& c, const Norm& n, double residual_chance) {
  const bool in_place = c.chance(0.25);
  const Array x = in_place ? c.in_out("x and out", n.type, n.shape) : c.input("x", n.type, n.shape);
  const Array result = in_place ? x : c.output("out", n.type, n.shape);
  const std::optional<Array> bias = n.centred ? n.parameter(c, "bias") : std::nullopt;
  n.fill(c, x);
  Values inputs = x.values();
  std::optional<Array> residual;
  if (c.chance(residual_chance)) {
    residual = c.in_out("residual", c.pick({n.type, compute_type(n.type)}), n.shape);
    const Values before = residual->values();
    for (std::size_t i = 0; i < inputs.size(); ++i)
      inputs[i] = rounded(residual->type(), inputs[i] + before[i]);
  }
  const Values weights = n.weights();
  const Values biases = bias ? bias->values() : Values(n.columns);
  Expected expected(x.size());
  for (int64_t first = 0; first < x.size(); first += n.columns) {
    const Normalised row(&inputs[first], n.columns, n.eps, n.centred);
    for (int64_t i = 0; i < n.columns; ++i) {
      expected.values[first + i] = row.unit[i] * weights[i] + biases[i];
      expected.slack[first + i] =
          n.error * (row.size(i) * std::abs(weights[i]) + std::abs(biases[i])) + underflow(n.type);
    }
  }
  c.run([&](const Context& context) {
    const RmsNormOptions options{n.eps, out(residual), n.offset};
    if (n.centred)
      return layer_norm(x.in(), in(n.weight), in(bias), result.out(), {n.eps, out(residual)}, context);
    if (n.weight) return rms_norm(x.in(), n.weight->in(), result.out(), options, context);
    rms_norm(x.in(), std::nullopt, result.out(), options, context);
  });
  c.expect_within(result, expected);
  if (residual) c.expect(*residual, inputs);
}

TEST(Norms, MatchTheReference) {
  for_cases(200, [](Case& c) { check_forward(c, Norm(c), 0.3); });
}

/// A GPU has other kernels with a residual than without, and longer runs for the longest rows.
TEST(Norms, MatchTheReferenceOnDenseRowsThatAreHeld) {
  for (const DType type : {f16, bf16, f32}) {
    for (const int64_t columns : {128, 320, 2048, 40000}) {
      for (int form = 0; form < 4; ++form) {
        Case c;
        check_forward(c, Norm(c, form >= 2, type, {2, columns}), form % 2);
      }
    }
  }
  // An f32 row is held only if its weight and bias are drawn as f32 too.
  for (const int64_t columns : {128, 2048})
    for_cases(40, [&](Case& c) { check_forward(c, Norm(c, true, f32, {2, columns}), 1); });
}

/// On a GPU a thread takes such a row alone, as two chunks.
TEST(Norms, MatchTheReferenceOnManyShortRows) {
  for_cases(24, [](Case& c) {
    const int64_t columns = c.pick({17, 20, 25, 32});
    const Shape shape{target().traits.max_elements / 8 / columns, columns};
    check_forward(c, Norm(c, false, c.pick({f16, bf16}), shape), 0.3);
  });
}

void check_backward(Case& c, const Norm& n) {
  const bool in_place = c.chance(0.25);
  const Array x = c.input("x", n.type, n.shape);
  const Array dy = in_place ? c.in_out("dy and dx", n.type, n.shape) : c.input("dy", n.type, n.shape);
  const Array dx = in_place ? dy : c.output("dx", n.type, n.shape);
  const auto sum = [&](const char* name) {
    return n.weight && c.chance(0.9) ? std::optional(c.output(name, n.weight->type(), {n.columns}))
                                     : std::nullopt;
  };
  const std::optional<Array> dweight = sum("dweight");
  const std::optional<Array> dbias = n.centred ? sum("dbias") : std::nullopt;
  n.fill(c, x);
  const Values inputs = x.values();
  const Values incoming = dy.values();
  const Values weights = n.weights();
  Expected to_x(x.size());
  Expected to_weight(n.columns);
  Expected to_bias(n.columns);
  std::vector<Sum> weight_sums(n.columns);
  std::vector<Sum> bias_sums(n.columns);
  for (int64_t first = 0; first < x.size(); first += n.columns) {
    const Normalised row(&inputs[first], n.columns, n.eps, n.centred);
    const double* g = &incoming[first];
    Sum mean;
    Sum projection;
    double reach = 0;
    for (int64_t i = 0; i < n.columns; ++i) {
      const double share = g[i] * weights[i] / static_cast<double>(n.columns);
      if (n.centred) mean.add(share);
      projection.add(share * row.unit[i]);
      reach += std::abs(share) * row.size(i);
    }
    // unit * projection may underflow before the factor multiplies it.
    const auto lost = static_cast<double>((n.type == f64 ? 0x1p-1074L : 0x1p-149L) * row.factor);
    for (int64_t i = 0; i < n.columns; ++i) {
      const double pull = g[i] * weights[i];
      to_x.values[first + i] =
          static_cast<double>((pull - mean.value() - row.unit[i] * projection.value()) * row.factor);
      to_x.slack[first + i] =
          static_cast<double>(n.error * (std::abs(pull) + mean.magnitude() + row.size(i) * reach) *
                              row.factor) +
          underflow(n.type) + lost;
      weight_sums[i].add(g[i] * row.unit[i]);
      bias_sums[i].add(g[i]);
      to_weight.slack[i] += n.error * std::abs(g[i]) * row.size(i) + underflow(n.type);
      to_bias.slack[i] += n.error * std::abs(g[i]);
    }
  }
  std::ranges::transform(weight_sums, to_weight.values.begin(), &Sum::value);
  std::ranges::transform(bias_sums, to_bias.values.begin(), &Sum::value);
  c.run([&](const Context& context) {
    if (n.centred)
      return layer_norm_backward(dy.in(), x.in(), in(n.weight), dx.out(), out(dweight), out(dbias), {n.eps},
                                 context);
    rms_norm_backward(dy.in(), x.in(), in(n.weight), dx.out(), out(dweight), {n.eps, n.offset}, context);
  });
  c.expect_within(dx, to_x);
  if (dweight) c.expect_within(*dweight, to_weight);
  if (dbias) c.expect_within(*dbias, to_bias);
}

TEST(Norms, BackwardMatchesTheReference) {
  for_cases(250, [](Case& c) { check_backward(c, Norm(c)); });
}

/// A GPU shares such rows among blocks, in a cluster or not, and each block takes several.
TEST(Norms, BackwardMatchesTheReferenceOnManyLongRows) {
  for_cases(24, [](Case& c) {
    const int64_t most = target().traits.max_elements;
    const int64_t columns = c.extent_near(most / c.pick({3, 8, 24, 50})) + c.integer(0, 1);
    check_backward(c, Norm(c, c.chance(0.5), c.pick(kFloats), {most * (on_cpu() ? 1 : 2) / columns, columns}));
  });
}

void expect_layer_norm(DType type, const Values& row, double eps, const Values& expected) {
  Case c;
  const Array x = c.given("x", type, {std::ssize(row)}, c.note("row", row));
  const Array out = c.output("out", type, x.shape());
  c.run([&](const Context& context) { layer_norm(x.in(), {}, {}, out.out(), {.eps = eps}, context); });
  c.expect(out, expected, 1e-6);
}

TEST(Norms, TheVarianceSurvivesALargeMeanAndAnyRange) {
  expect_layer_norm(f32, counting(4, 1e4), 1e-5, {-1.341635, -0.447212, 0.447212, 1.341635});
  expect_layer_norm(f32, {0x1p24, 0x1p24 + 2}, 0, {-1, 1});
  for (const DType type : {f32, bf16}) {
    expect_layer_norm(type, {3e38, -3e38}, 1e-5, {1, -1});
    expect_layer_norm(type, {0x1p-133, 0}, 0, {1, -1});
    expect_layer_norm(type, Values(777, 3e38), 1e-5, Values(777, 0));
    expect_layer_norm(type, {kInf, 1}, 1e-5, {kNan, kNan});
  }
}

TEST(Norms, TheOffsetIsAddedInTheComputeType) {
  Case c;
  const Array x = c.given("x", bf16, {2}, {3, 4});
  const Array weight = c.given("weight", bf16, {2}, {0x1p-8, 0x1p-8});
  const Array out = c.output("out", bf16, {2});
  c.run([&](const Context& context) {
    rms_norm(x.in(), weight.in(), out.out(), {.eps = 0, .weight_offset = 1}, context);
  });
  c.expect(out, {0.8515625, 1.1328125});
}

TEST(Norms, ManyRowsLoseNoTerm) {
  for (const int64_t columns : {2, 40}) {
    Case c;
    const Shape shape{target().traits.max_elements / columns, columns};
    const Array x = c.input("x", f32, shape);
    const Array dy = c.input("dy", f32, shape);
    const Array weight = c.input("weight", f32, {columns});
    const Array dx = c.output("dx", f32, shape);
    const Array dbias = c.output("dbias", f32, {columns});
    dy.fill(1);
    c.run([&](const Context& context) {
      layer_norm_backward(dy.in(), x.in(), weight.in(), dx.out(), {}, dbias.out(), {}, context);
    });
    c.expect(dbias, Values(columns, static_cast<double>(shape[0])));
  }
}

TEST(Norms, RefuseBadArguments) {
  Case c;
  const Array x = c.in_out("x", f16, {2, 4});
  const Array dy = c.in_out("dy", f16, {2, 4});
  const Array weight = c.in_out("weight", f16, {4});
  const Array sums = c.output("sums", f16, {4});
  const Array wide = c.output("wide", f32, {4});
  const auto shifting = [&](const Array& bias) -> Work {
    return [=](const Context& context) { layer_norm(x.in(), {}, bias.in(), dy.out(), {}, context); };
  };
  c.expect_refusal("layer_norm: bias ", shifting(weight.slice(0, 0, 3)));
  c.expect_refusal<TypeError>("layer_norm: bias ", shifting(c.input("bias", bf16, {4})));
  c.expect_refusal("layer_norm: out ", shifting(dy.select(0, 1)));
  c.expect_refusal("rms_norm: weight_offset ", [&](const Context& context) {
    rms_norm(x.in(), std::nullopt, dy.out(), {.weight_offset = 1}, context);
  });
  using Maybe = std::optional<Array>;
  const auto backward = [&](const Maybe& weights, const Array& dx, const Maybe& dweight,
                            const Maybe& dbias) -> Work {
    return [=](const Context& context) {
      layer_norm_backward(dy.in(), x.in(), in(weights), dx.out(), out(dweight), out(dbias), {}, context);
    };
  };
  c.expect_refusal("layer_norm_backward: out[0] ", backward(weight, x, {}, {}));
  c.expect_refusal("layer_norm_backward: out[1] ", backward({}, dy, sums, {}));
  c.expect_refusal("layer_norm_backward: out[1] ", backward(weight, dy, weight, {}));
  c.expect_refusal<TypeError>("layer_norm_backward: out[2] ", backward(weight, dy, sums, wide));
  c.expect_refusal("layer_norm_backward: out[2] ", backward(weight, dy, sums, sums));
}

}  // namespace
}  // namespace eaves::test
