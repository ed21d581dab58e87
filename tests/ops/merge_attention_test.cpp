#include <algorithm>
#include <numbers>

#include "support/scores.h"

namespace eaves::test {
namespace {

using enum DType;

struct Part {
  Array value;
  Array lse;
};

Work merging(const Part& stack, const Part& out, double base = std::numbers::e) {
  return [=](const Context& context) {
    merge_attention(stack.value.in(), stack.lse.in(), out.value.out(), out.lse.out(), {.base = base}, context);
  };
}

Work merging_list(const std::vector<Part>& parts, const Part& out, double base = std::numbers::e) {
  return [=](const Context& context) {
    std::vector<View> values;
    std::vector<View> lse;
    for (const Part& part : parts) {
      values.push_back(part.value.in());
      lse.push_back(part.lse.in());
    }
    merge_attention(values, lse, out.value.out(), out.lse.out(), {.base = base}, context);
  };
}

/// Empties some parts of a row, and now and then all of them.
void empty_some(Case& c, const std::vector<Part>& parts) {
  if (parts.empty() || parts[0].lse.size() == 0 || c.chance(0.5)) return;
  const double share = c.pick({0.3, 0.7, 1.0});
  const int64_t row = parts[0].lse.rank() > 0 ? c.integer(0, parts[0].lse.size(-1) - 1) : -1;
  for (const Part& part : parts) {
    if (!c.chance(share)) continue;
    (row < 0 ? part.lse : part.lse.select(-1, row)).fill(c.pick({-kInf, kInf}));
    (row < 0 ? part.value : part.value.select(-2, row)).fill(kNan);
  }
}

void expect_merge(Case& c, const std::vector<Part>& parts, const Part& out, double base, const Work& work) {
  const double center = c.pick({0, 0, 150, -150});
  for (const Part& part : parts) c.fill_normal(part.lse, 2, center);
  empty_some(c, parts);
  const int64_t rows = out.lse.size();
  const int64_t features = out.value.size(-1);
  const auto count = std::ssize(parts);
  Values scores(rows * count);
  for (int64_t p = 0; p < count; ++p) {
    const Values lse = parts[p].lse.values();
    for (int64_t row = 0; row < rows; ++row) {
      scores[row * count + p] = std::isinf(lse[row]) ? -kInf : lse[row] * std::log(base);
    }
  }
  const Expected weights = softmax_reference(Form::softmax, scores, rows, out.lse.type());
  Expected lse = softmax_reference(Form::logsumexp, scores, rows, out.lse.type());
  for (double& logarithm : lse.values) logarithm /= std::log(base);
  Expected value(rows * features);
  for (int64_t p = 0; p < count; ++p) {
    const Values terms = parts[p].value.values();
    for (int64_t i = 0; i < rows * features; ++i) {
      const int64_t weight = i / features * count + p;
      if (scores[weight] == -kInf) continue;
      value.values[i] += weights.values[weight] * terms[i];
      value.slack[i] += weights.slack[weight] * std::abs(terms[i]);
    }
  }
  c.run(work);
  c.expect_within(out.value, value);
  c.expect_within(out.lse, lse);
}

Part make_part(Case& c, DType type, const Shape& shape) {
  return {c.in_out("value", type, shape), c.in_out("lse", compute_type(type), without(shape, -1))};
}

Part make_output(Case& c, DType type, const Shape& shape) {
  return {c.output("out", type, shape), c.output("out lse", compute_type(type), without(shape, -1))};
}

/// The type, or now and then the accumulator that may stand in for it.
DType or_wider(Case& c, DType type) { return c.chance(0.2) ? compute_type(type) : type; }

int64_t draw_count(Case& c) { return c.chance(0.15) ? c.integer(9, 150) : c.pick({0, 1, 2, 2, 2, 3, 4, 5, 8}); }

Shape draw_shape(Case& c, int64_t count) {
  const int64_t elements = 2 * c.budget() / (count + 1) + 1;
  if (c.chance(0.5)) return c.shape(std::min(c.rank(1), kMaxRank - 1), elements);
  const int64_t features = c.pick({32, 64, 96, 128, 256, 512});
  return joined(c.shape(c.pick({1, 2}), elements / features + 1), {features});
}

TEST(MergeAttention, JoinsAStack) {
  for_cases(200, [](Case& c) {
    const DType type = c.pick(kFloats);
    const int64_t count = draw_count(c);
    const Shape shape = draw_shape(c, count);
    const double base = c.note("base", c.pick({std::numbers::e, 2.0}));
    const Part stack = make_part(c, or_wider(c, type), joined({count}, shape));
    std::vector<Part> parts;
    parts.reserve(count);
    for (int64_t p = 0; p < count; ++p) parts.push_back({stack.value.select(0, p), stack.lse.select(0, p)});
    const Part out = count > 0 && c.chance(0.25) ? c.pick(parts) : make_output(c, or_wider(c, type), shape);
    expect_merge(c, parts, out, base, merging(stack, out, base));
  });
}

TEST(MergeAttention, JoinsTransposedParts) {
  for_cases(12, [](Case& c) {
    const DType type = c.pick(kFloats);
    const Shape shape{c.integer(50, 140), c.extent(3), c.pick({24, 64, 70})};
    std::vector<Part> parts;
    for (int64_t p = c.extent(3); p > 0; --p) {
      parts.push_back({c.in_out("value transposed", type, {shape[1], shape[2], shape[0]}).permuted({2, 0, 1}),
                       c.in_out("lse", compute_type(type), without(shape, -1))});
    }
    const Part out = c.chance(0.25) ? c.pick(parts) : make_output(c, type, shape);
    expect_merge(c, parts, out, 2, merging_list(parts, out, 2));
  });
}

TEST(MergeAttention, JoinsAList) {
  for_cases(150, [](Case& c) {
    const DType type = c.pick(kFloats);
    const int64_t count = draw_count(c);
    const Shape shape = draw_shape(c, count);
    const double base = c.note("base", c.pick({std::numbers::e, 2.0}));
    std::vector<Part> parts;
    parts.reserve(count);
    for (int64_t p = 0; p < count; ++p) parts.push_back(make_part(c, or_wider(c, type), shape));
    const Part out = count > 0 && c.chance(0.3) ? c.pick(parts) : make_output(c, or_wider(c, type), shape);
    expect_merge(c, parts, out, base, merging_list(parts, out, base));
  });
}

void expect_pair(const Values& values, const Values& lse, double base, const Values& value, double joint) {
  Case c;
  const Part out = make_output(c, f32, {2});
  c.run(merging({c.given("values", f32, {2, 2}, values), c.given("lse", f32, {2}, lse)}, out, base));
  c.expect(out.value, value, 3e-7);
  c.expect(out.lse, {joint}, 1e-6);
}

TEST(MergeAttention, IgnoresEmptyParts) {
  expect_pair({0, 0, 0, 0}, {-kInf, -kInf}, std::numbers::e, {0, 0}, -kInf);
  expect_pair({kNan, kNan, 1, 2}, {kInf, 0.5}, std::numbers::e, {1, 2}, 0.5);
}

TEST(MergeAttention, TakesLogarithmsToBaseTwo) {
  expect_pair({1, 0, 0, 1}, {1, 3}, 2, {0.2, 0.8}, 3.321928095);
}

TEST(MergeAttention, RefusesBadArguments) {
  Case c;
  const Part stack = make_part(c, f16, {2, 3, 4});
  const Part part = make_part(c, f16, {3, 4});
  const Part out = make_output(c, f16, {3, 4});
  c.expect_refusal("merge_attention: base ", merging(stack, out, 10));
  c.expect_refusal("merge_attention: lse ", merging({stack.value, stack.lse.slice(1, 0, 2)}, out));
  c.expect_refusal<TypeError>("merge_attention: lse ", merging({stack.value, stack.value.select(2, 0)}, out));
  c.expect_refusal("merge_attention: out[0] ",
                   merging(stack, {stack.value.select(0, 0).slice(0, 2, 3, -1), out.lse}));
  c.expect_refusal("merge_attention: values[1] ", merging_list({part, make_part(c, f16, {3, 5})}, out));
  c.expect_refusal<TypeError>("merge_attention: values[1] ",
                              merging_list({part, make_part(c, bf16, {3, 4})}, out));
}

/// Merges one row, each of whose parts holds one value in all its features.
void expect_row(DType type, const Values& values, const Values& lse, double tolerance) {
  for (const int64_t features : {8, 3}) {
    Case c;
    const auto parts = std::ssize(values);
    const Part stack{c.in_out("values", type, {parts, features}),
                     c.given("lse", compute_type(type), {parts}, lse)};
    for (int64_t i = 0; i < features; ++i) stack.value.select(1, i).assign(values);
    const Values stored = stack.value.select(1, 0).values();
    const Values scores = stack.lse.values();
    const double peak = std::ranges::max(scores);
    long double total = 0;
    long double sum = 0;
    for (int64_t p = 0; p < parts; ++p) {
      total += std::exp(scores[p] - peak);
      sum += static_cast<long double>(std::exp(scores[p] - peak)) * stored[p];
    }
    const auto value = static_cast<double>(sum / total);
    const double joint = peak + static_cast<double>(std::log(total));
    const Part out = make_output(c, type, {features});
    c.run(merging(stack, out));
    c.expect(out.value, Values(features, value), std::isinf(value) ? 0 : tolerance * std::abs(value));
    c.expect(out.lse, {joint}, 4 * epsilon(out.lse.type()) * std::abs(joint));
  }
}

TEST(MergeAttention, KeepsTheWholeRange) {
  for (const DType type : {bf16, f32}) {
    for (const int parts : {4, 64, 256}) expect_row(type, Values(parts, 3e38), Values(parts, 0), 1e-6);
    expect_row(type, {0x1p-130, 0x3p-130}, {1, 1}, 0);
    expect_row(type, {0, 1e38}, {1, -90}, 1e-4);  // a subnormal weight
    expect_row(type, {1, 3, 7}, {3e38, 3e38, -3e38}, 0);
    Values one_infinite(200, 1);
    one_infinite[0] = kInf;
    expect_row(type, one_infinite, Values(200, 0), 0);
  }
  expect_row(f16, Values(64, 65504), Values(64, 0), 0);
  expect_row(f64, Values(4, 1e308), Values(4, 0), 1e-15);
  expect_row(f64, {0, 1e308}, {1, -715}, 1e-11);
}

TEST(MergeAttention, StaysAccurateOverAMillionParts) {
  const int64_t parts = target().traits.emulated ? 1 << 15 : 1 << 20;
  Values rising = counting(parts);
  for (double& lse : rising) lse /= static_cast<double>(parts);
  expect_row(f32, Values(parts, 0.1), Values(parts, 0), 1e-6);
  expect_row(f32, rising, rising, 1e-6);
}

}  // namespace
}  // namespace eaves::test
