#include <algorithm>

#include "support/scores.h"
#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

struct Loss {
  Array logits;
  Array targets;
  Array loss;
  std::optional<Array> gradient = std::nullopt;
  std::optional<Array> row_scale = std::nullopt;
  CrossEntropyOptions options = {};

  void operator()(const Context& context) const {
    CrossEntropyOptions all = options;
    all.gradient = out(gradient);
    all.row_scale = in(row_scale);
    cross_entropy(logits.in(), targets.in(), loss.out(), all, context);
  }
};

/// Appends one row's results.
void add_reference(const Loss& call, const double* x, double target, double weight, Expected& loss,
                   Expected& gradient) {
  const int64_t columns = call.logits.size(-1);
  const auto count = static_cast<double>(columns);
  const auto append = [](Expected& to, double value, double slack) {
    to.values.push_back(value);
    to.slack.push_back(slack);
  };
  const bool ignored = target == static_cast<double>(call.options.ignore_index);
  if (ignored || target < 0 || target >= count) {
    append(loss, ignored ? 0 : kNan, 0);
    for (int64_t i = 0; i < columns; ++i) append(gradient, ignored ? 0 : kNan, 0);
    return;
  }
  const std::optional<double> cap = call.options.softcap;
  const double smoothing = call.options.label_smoothing;
  Values scores(x, x + columns);
  double peak = -kInf;
  Sum mean;
  for (double& score : scores) {
    if (cap) score = *cap * std::tanh(score / *cap);
    peak = std::max(peak, score);
    mean.add(score / count);
  }
  Sum total;
  for (const double score : scores) total.add(std::exp(score - peak));
  const double unit = epsilon(call.loss.type());
  // The error of any exponent, in epsilons.
  const double shared = kSumEpsilons + (cap ? 8 * *cap : 0);
  const auto hit = static_cast<int64_t>(target);
  double gap = peak - scores[hit];
  if (smoothing > 0) gap = (1 - smoothing) * gap + smoothing * (peak - mean.value());
  const double value = gap + std::log(total.value());
  append(loss, value,
         unit * (shared + 4 * value + (smoothing > 0 ? kSumEpsilons * smoothing * mean.magnitude() : 0)));
  for (int64_t i = 0; i < columns; ++i) {
    const double p = std::exp(scores[i] - peak) / total.value();
    const double wanted = smoothing / count + (i == hit ? 1 - smoothing : 0);
    const double ratio = cap ? std::min(std::abs(x[i]) / *cap, 1e3) : 0;
    const double slope = weight * std::pow(std::cosh(ratio), -2);
    const double error =
        unit * (p * (shared + 2 * std::min(peak - scores[i], 1e3)) + (4 + 6 * ratio) * (p + wanted));
    append(gradient, slope * (p - wanted),
           std::abs(slope) * error + (1 + 4 * std::abs(weight)) * least_probability(call.loss.type()));
  }
}

void check_loss(Case& c, DType type, const Shape& shape, int form) {
  c.note("0 no gradient, 1 apart, 2 in place", form);
  const DType compute = compute_type(type);
  const int64_t columns = shape.back();
  const Shape rows = without(shape, static_cast<int>(shape.size()) - 1);
  const Array logits = form == 2 ? c.in_out("logits", type, shape) : c.input("logits", type, shape);
  c.fill_normal(logits, c.pick({1, 4, 30}), c.pick({0, 0, 1000}));
  if (logits.size() > 0 && c.chance(0.3)) spoil_rows(c, logits, -1);
  Loss call{logits, c.input("targets", c.pick(kIndices), rows), c.output("loss", compute, rows)};
  call.options.ignore_index = c.note("ignore_index", c.pick<int64_t>({-100, -100, 0, columns}));
  call.options.label_smoothing = c.note("label_smoothing", c.pick({0.0, 0.0, 0.1}));
  if (c.chance(0.3)) call.options.softcap = c.note("softcap", c.pick({2.0, 30.0}));
  Values choices{0, static_cast<double>(columns - 1), static_cast<double>(call.options.ignore_index)};
  for (int i = 0; i < 12; ++i) choices.push_back(static_cast<double>(c.integer(0, columns - 1)));
  if (!on_cpu()) choices.push_back(c.pick({-1.0, static_cast<double>(columns), 2e9}));
  c.fill_from(call.targets, choices);
  const double alpha = form == 0 ? 1 : c.pick({1.0, 0.25, -3.0});
  if (form != 0) {
    call.gradient = form == 2 ? logits : c.output("gradient", type, shape);
    call.options.alpha = c.scalar("alpha", compute, alpha);
    if (c.chance(0.4)) call.row_scale = c.input("row_scale", compute, rows);
  }
  const Values inputs = logits.values();
  const Values targets = call.targets.values();
  const Values scales = call.row_scale ? call.row_scale->values() : Values(targets.size(), 1);
  Expected loss(0);
  Expected gradient(0);
  for (std::size_t row = 0; row < targets.size(); ++row)
    add_reference(call, &inputs[row * columns], targets[row], alpha * scales[row], loss, gradient);
  c.run(call);
  c.expect_within(call.loss, loss);
  if (call.gradient) c.expect_within(*call.gradient, gradient);
}

TEST(CrossEntropy, MatchesTheReference) {
  for_cases(250, [](Case& c) {
    const DType type = c.pick(kFloats);
    Shape shape = c.chance(0.4) ? Shape{c.integer(1, 3), c.extent_near(c.budget() / 2)} : c.shape(c.rank(1));
    shape.back() = std::max<int64_t>(shape.back(), 1);
    check_loss(c, type, shape, c.pick({0, 1, 2}));
  });
}

/// A GPU holds only such rows in registers, and random lengths seldom meet one.
TEST(CrossEntropy, MatchesTheReferenceOnRowsThatFillTheirTeams) {
  for (const DType type : {f16, bf16, f32}) {
    for (const int form : {0, 1, 2}) {
      for (const int64_t columns : {32, 256, 2048}) {
        Case c;
        check_loss(c, type, {20, columns}, form);
      }
    }
  }
}

Loss example(Case& c, const Values& logits, const Values& targets) {
  const Shape shape{std::ssize(targets), std::ssize(logits) / std::ssize(targets)};
  return {c.in_out("logits", f32, shape, logits), c.given("targets", i64, {shape[0]}, targets),
          c.output("loss", f32, {shape[0]}), c.output("gradient", f32, shape)};
}

TEST(CrossEntropy, GivesEachRowItsOwnGradient) {
  Case c;
  Loss call = example(c, {kNan, kInf, 2, 0, 1, 2, 0, 1, 2}, {255, 2, 0});
  call.options.ignore_index = 255;
  call.row_scale = c.given("row_scale", f32, {3}, {kNan, 2, 1});
  c.run(call);
  c.expect(call.loss, {0, 0.407606, 2.407606}, 1e-6);
  c.expect(*call.gradient, {0, 0, 0, 0.1800612, 0.489457, -0.669518, -0.9099694, 0.2447285, 0.665241}, 1e-6);
}

TEST(CrossEntropy, NeverMultipliesAHiddenLogit) {
  Case c;
  const Loss call = example(c, {-kInf, 0, 1}, {2});
  c.run(call);
  c.expect(call.loss, {0.3132617}, 1e-6);
  c.expect(*call.gradient, {0, 0.2689414, -0.2689414}, 1e-6);
}

TEST(CrossEntropy, CapsFarOut) {
  Case c;
  Loss call = example(c, {0, 30, 3000}, {1});
  call.options.softcap = 30;
  c.run(call);
  c.expect(call.loss, {7.152958}, 1e-5);
  c.expect(*call.gradient, {0, -0.4196457, 0}, 1e-6);
}

TEST(CrossEntropy, RefusesBadArguments) {
  Case c;
  const Loss good = example(c, counting(6), {0, 2});
  const auto with = [&](auto change) {
    Loss call = good;
    change(call);
    return call;
  };
  for (const double bad : {-0.1, 1.1, kNan})
    c.expect_refusal("cross_entropy: label_smoothing ",
                     with([&](Loss& call) { call.options.label_smoothing = bad; }));
  for (const double bad : {0.0, -1.0, kNan})
    c.expect_refusal("cross_entropy: softcap ", with([&](Loss& call) { call.options.softcap = bad; }));
  c.expect_refusal("cross_entropy: alpha ", Loss{good.logits, good.targets, good.loss, {}, {}, {.alpha = 2}});
  c.expect_refusal<TypeError>("cross_entropy: targets ", with([&](Loss& call) { call.targets = call.loss; }));
  c.expect_refusal("cross_entropy: targets ",
                   with([&](Loss& call) { call.targets = call.targets.slice(0, 0, 1); }));
  c.expect_refusal("cross_entropy: gradient ",
                   with([&](Loss& call) { call.gradient = call.logits.slice(0, 1, 2, -1); }));
  c.expect_refusal("cross_entropy: out ", with([&](Loss& call) { call.loss = call.gradient->select(1, 0); }));
  c.expect_refusal("cross_entropy: logits ", Loss{good.logits.slice(1, 0, 0), good.targets, good.loss});
  if (!on_cpu()) return;
  for (const double bad : {-1, 3}) {
    good.targets.assign({0, bad});
    c.expect_refusal("cross_entropy: targets ", good);
  }
}

}  // namespace
}  // namespace eaves::test
