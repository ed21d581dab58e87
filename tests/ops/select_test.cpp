#include "eaves/select.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "support/case.h"

namespace eaves::test {
namespace {

using enum DType;
using Row = std::span<const double>;

Shape rank_order(Row row) {
  Shape order(row.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
    return !std::isnan(row[b]) && (std::isnan(row[a]) || row[a] > row[b]);
  });
  return order;
}

Shape shape_of_rows(Case& c) {
  if (c.chance(0.2)) return {c.integer(1, 20), c.extent(600)};
  if (c.chance(0.8)) return {c.integer(1, 3), c.extent_near(c.budget() / 2 + 1)};
  Shape shape = c.shape(c.rank(1), std::min<int64_t>(c.budget(), 300));
  shape.back() = std::max<int64_t>(shape.back(), 1);
  return shape;
}

/// Random rows, and those that strain a selection: ties, runs, masks, and a period that suits a block's
/// threads.
Array awkward_rows(Case& c, DType type, const Shape& shape, bool with_nan) {
  const int kind = c.note("kind of rows", static_cast<int>(c.integer(0, 9)));
  const int64_t period = int64_t{1} << c.integer(6, 11);
  const double spread = c.pick({0.01, 1.0, 4.0, 30.0});
  Values values(count_of(shape));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t column = i % shape.back();
    double& value = values[i];
    value = spread * (c.uniform(-1, 1) + c.uniform(-1, 1));
    if (kind == 0) value = c.pick({0.0, -0.0, 1.0, -1.0, 6e-8, -kInf});
    if (kind == 1) value = spread;
    if (kind == 2) value = spread * 1e-3 * static_cast<double>(column);
    if (kind == 3 && c.chance(0.995)) value = -kInf;
    if (kind == 4 && column % period < period / 2) value += 5 * spread;
    if (kind == 5 && c.chance(with_nan ? 0.01 : 0.3 / static_cast<double>(shape.back())))
      value = c.pick({kNan, -kNan, kInf});
    if (kind == 6) value += 1000;
  }
  return c.given("x", type, shape, values);
}

void check_top_k(Case& c, const Array& x, int64_t k) {
  const int64_t columns = x.size(-1);
  Shape shape = x.shape();
  shape.back() = c.note("k", k);
  const Array values = c.output("values", x.type(), shape);
  const Array indices = c.output("indices", i64, shape);
  const Values inputs = x.values();
  const Bytes input_bits = x.bits();
  const int width = size_of(x.type());
  Values places;
  Bytes bits;
  for (int64_t row = 0; row < std::ssize(inputs); row += columns) {
    const Shape order = rank_order(Row(inputs).subspan(row, columns));
    for (const int64_t column : std::span(order).first(k)) {
      places.push_back(static_cast<double>(column));
      std::copy_n(&input_bits[(row + column) * width], width, std::back_inserter(bits));
    }
  }
  c.run([&](const Context& context) { top_k(x.in(), k, values.out(), indices.out(), context); });
  c.expect(indices, places);
  c.expect_bits(values, bits);
}

TEST(TopK, MatchesAStableSort) {
  for_cases(160, [](Case& c) {
    const Array x = awkward_rows(c, c.pick(kFloats), shape_of_rows(c), true);
    const int64_t most = std::min<int64_t>(x.size(-1), kMaxTopK);
    check_top_k(c, x, c.chance(0.1) ? most : c.extent(std::min<int64_t>(most, c.pick({8, 64, kMaxTopK}))));
  });
}

// Enough rows that a GPU gives each to a warp.
TEST(TopK, MatchesAStableSortOfManyRows) {
  for_cases(target().traits.emulated ? 40 : 12, [](Case& c) {
    const int64_t rows = target().traits.emulated ? c.integer(24, 28) : c.integer(1200, 1300);
    const Array x = awkward_rows(c, c.pick({f16, bf16, f32}), {rows, 40 + c.extent(c.pick({600, 3000}))}, true);
    check_top_k(c, x, c.integer(1, std::min<int64_t>(x.size(-1), c.pick({8, 70, 200}))));
  });
}

TEST(TopK, GivesDifferentIndicesForARowOfNan) {
  for (const int64_t columns : {3, 3000}) {
    Case c;
    check_top_k(c, c.given("x", f32, {columns}, Values(columns, kNan)), 2);
  }
}

TEST(TopK, RefusesBadArguments) {
  Case c;
  const Array x = c.in_out("x", f32, {3000});
  const Array values = c.output("values", f32, {2});
  const Array indices = c.output("indices", i64, {2});
  const auto choosing = [](const Array& from, int64_t k, const Array& best, const Array& places) -> Work {
    return [=](const Context& context) { top_k(from.in(), k, best.out(), places.out(), context); };
  };
  for (const int64_t k : {-1, 0, 2049}) c.expect_refusal("top_k: k ", choosing(x, k, values, indices));
  c.expect_refusal("top_k: k ", choosing(x.slice(0, 0, 1), 2, values, indices));
  c.expect_refusal("top_k: x ", choosing(x.slice(0, 0, 0), 2, values, indices));
  c.expect_refusal("top_k: out[0] ", choosing(x, 3, values, indices));
  c.expect_refusal("top_k: out[0] ", choosing(x, 2, x.slice(0, 5, 2), indices));
  c.expect_refusal<TypeError>("top_k: out[1] ", choosing(x, 2, values, c.output("narrow", i32, {2})));
  c.expect_refusal<TypeError>("top_k: x ", choosing(c.input("fp8", e4m3, {4}), 2, values, indices));
}

struct Cuts {
  double temperature;
  int64_t top_k;
  double top_p;
  double min_p;
};

/// Whether a token is right, once rounding may move a cut or the draw by `slack` of the probability.
bool is_right_token(Row row, const Cuts& cuts, double uniform, int64_t token, double slack) {
  const Shape order = rank_order(row);
  const double peak = row[order[0]];
  if (std::isnan(peak) || peak == -kInf) return token == -1;
  if (cuts.temperature == 0 || peak == kInf) return token == order[0];
  Values weights;
  for (const int64_t column : order) weights.push_back(std::exp((row[column] - peak) / cuts.temperature));
  if (cuts.top_k > 0 && cuts.top_k < std::ssize(weights)) weights.resize(cuts.top_k);
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  // Whatever the options, the first so many in rank are kept.
  double kept = 0;
  double before = 0;
  double own = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (i > 0 && (kept >= (cuts.top_p + slack) * total || weights[i] < cuts.min_p * (1 - slack))) break;
    kept += weights[i];
    before += order[i] < token ? weights[i] : 0;
    own += order[i] == token ? weights[i] : 0;
    const bool may_end = i + 1 == weights.size() || (cuts.top_p < 1 && kept >= (cuts.top_p - slack) * total) ||
                         weights[i + 1] < cuts.min_p * (1 + slack);
    if (may_end && own > 0 && before / kept - slack <= uniform && uniform < (before + own) / kept + slack)
      return true;
  }
  return false;
}

Cuts some_cuts(Case& c, int64_t columns) {
  return {.temperature = c.pick({1.0, 1.0, 0.75, 0.125, 20.0, c.chance(0.3) ? 0.0 : 2.0}),
          .top_k = c.chance(0.4) ? 0 : c.extent(c.pick({int64_t{30}, int64_t{300}, 2 * columns})),
          .top_p = c.chance(0.3)    ? 1
                   : c.chance(0.05) ? 0
                                    : rounded(f32, c.uniform(0, 1)),
          .min_p = c.chance(0.7) ? 0 : c.pick({1.0, 0.5, 0x1p-4, 0x1p-20})};
}

SampleOptions options_of(const Cuts& cuts) { return {cuts.temperature, cuts.top_k, cuts.top_p, cuts.min_p}; }

TEST(Sample, MatchesTheReference) {
  for_cases(160, [](Case& c) {
    const Array logits = awkward_rows(c, c.pick(kFloats), shape_of_rows(c), false);
    const int64_t columns = logits.size(-1);
    const Shape shape = without(logits.shape(), logits.rank() - 1);
    const bool per_row = c.note("options are arrays", c.chance(0.4));
    std::vector<Cuts> cuts(count_of(shape), some_cuts(c, columns));
    if (per_row) std::ranges::generate(cuts, [&] { return some_cuts(c, columns); });
    const auto array_of = [&](const char* name, DType type, auto get) {
      Values values;
      for (const Cuts& row : cuts) values.push_back(static_cast<double>(std::invoke(get, row)));
      return c.given(name, type, shape, c.note(name, values));
    };
    const Array uniform =
        array_of("uniform", c.pick({f32, f64}), [&](const Cuts&) { return c.uniform(0, 0.99999); });
    const SampleOptions arrays{array_of("temperature", f32, &Cuts::temperature).in(),
                               array_of("top_k", c.pick(kIndices), &Cuts::top_k).in(),
                               array_of("top_p", f32, &Cuts::top_p).in(),
                               array_of("min_p", f32, &Cuts::min_p).in()};
    const Array out = c.output("out", i64, shape);
    const SampleOptions options = per_row || cuts.empty() ? arrays : options_of(cuts[0]);
    c.run([&](const Context& context) { sample(logits.in(), uniform.in(), out.out(), options, context); });
    const Values values = logits.values();
    const Values uniforms = uniform.values();
    const Values tokens = out.values();
    // A float's exp is off by its argument's rounding, and a fixed-point mass by up to 2^-61 for each column.
    const double slack = logits.type() == f64 ? 1e-7 : 4e-6;
    for (std::size_t i = 0; i < cuts.size(); ++i) {
      const auto token = static_cast<int64_t>(tokens[i]);
      if (!is_right_token(Row(values).subspan(i * columns, columns), cuts[i], uniforms[i], token, slack)) {
        c.fail("Row " + std::to_string(i) + " gave " + std::to_string(token) + ".");
      }
    }
  });
}

/// The tokens of one row, given as often as there are draws.
Values tokens_for(const Values& row, const Values& draws, const SampleOptions& options = {}) {
  Case c;
  const Shape shape{std::ssize(draws)};
  const Array logits = c.given("logits", f32, {std::ssize(row)}, row).broadcast_to({shape[0], std::ssize(row)});
  const Array uniform = c.given("uniform", f64, shape, draws);
  const Array out = c.output("out", i64, shape);
  c.run([&](const Context& context) { sample(logits.in(), uniform.in(), out.out(), options, context); });
  return out.values();
}

constexpr double kAlmostOne = 1 - 0x1p-53;

TEST(Sample, BreaksTiesByIndex) {
  Values row(512);
  row[5] = row[256] = 1;
  EXPECT_EQ(tokens_for(row, {0, 0.7, kAlmostOne}, {.top_k = 1}), Values({5, 5, 5}));
  EXPECT_EQ(tokens_for(row, {0, 0.5, kAlmostOne}, {.top_k = 3}), Values({0, 5, 256}));
  EXPECT_EQ(tokens_for(Values(1000), {0, 0.5, kAlmostOne}, {.top_p = 0.25}), Values({0, 125, 249}));
}

TEST(Sample, KeepsAtLeastOneAndAtMostAll) {
  const Values row{std::log(0.125), std::log(0.5), std::log(0.125), std::log(0.25)};
  const Values draws{0, 0.3, 0.7, kAlmostOne};
  EXPECT_EQ(tokens_for(row, draws, {.top_p = 0}), Values({1, 1, 1, 1}));
  EXPECT_EQ(tokens_for(row, draws, {.top_p = 0.6}), Values({1, 1, 3, 3}));
  EXPECT_EQ(tokens_for(row, draws, {.top_p = 1}), Values({0, 1, 2, 3}));
}

TEST(Sample, NeverGivesATokenOfProbabilityZero) {
  const Values draws{0, kAlmostOne, 1, -3, kInf, kNan};
  for (const double temperature : {1.0, 1e-320, 1e308}) {
    EXPECT_EQ(tokens_for({-kInf, 0, -kInf}, draws, {.temperature = temperature}), Values(6, 1));
  }
  EXPECT_EQ(tokens_for({-70, 0, -70}, {0, 0.5}), Values({0, 1}));
}

TEST(Sample, ClampsTheElementsOfArrays) {
  Case c;
  const Array logits = c.given("logits", f32, {3}, {0, 2, 1}).broadcast_to({5, 3});
  const Array uniform = c.given("uniform", f32, {5}, Values(5, 0.99));
  const Array out = c.output("out", i64, {5});
  const SampleOptions options{.temperature = c.given("temperature", f32, {5}, {kNan, -1, kInf, 1, 1}).in(),
                              .top_k = c.given("top_k", i64, {5}, {0, 0, -7, 1e15, 0}).in(),
                              .top_p = c.given("top_p", f32, {5}, {1, 1, 9, kNan, 1}).in(),
                              .min_p = c.given("min_p", f32, {5}, {0, 0, kNan, -1, 5}).in()};
  c.run([&](const Context& context) { sample(logits.in(), uniform.in(), out.out(), options, context); });
  c.expect(out, {1, 1, 2, 1, 1});
}

// Bisection finds two neighbouring draws with different tokens, where the least change in a sum would show.
TEST(Sample, IsBatchInvariantEvenOnTheEdgeBetweenTwoTokens) {
  for_cases(target().traits.emulated ? 4 : 8, [](Case& c) {
    const DType type = c.pick(kFloats);
    const int64_t columns = c.extent_near(target().traits.emulated ? 1500 : 20000);
    const Cuts cuts{
        .temperature = 1.5, .top_k = c.pick({0, 20, 700}), .top_p = c.pick({0.875, 1.0}), .min_p = 0};
    Values row(columns);
    for (double& value : row) value = c.uniform(-3, 3);
    const auto tokens_at = [&](const Values& draws, int64_t lead, bool as_array) {
      Case own;
      const int64_t rows = std::ssize(draws);
      const Array logits = own.input("logits", type, {lead + columns}).slice(0, lead, columns);
      logits.assign(row);
      const Array uniform = own.given("uniform", f64, {rows}, draws);
      const Array out = own.output("out", i64, {rows});
      SampleOptions options = options_of(cuts);
      if (as_array) options.top_k = own.given("top_k", i32, {}, {static_cast<double>(cuts.top_k)}).in();
      const View batch = logits.broadcast_to({rows, columns}).in();
      own.run([&](const Context& context) { sample(batch, uniform.in(), out.out(), options, context); });
      return out.values();
    };
    double low = 0.25;
    double high = 0.75;
    const double below = tokens_at({low}, 0, false)[0];
    for (int step = 0; step < 40; ++step)
      (tokens_at({(low + high) / 2}, 0, false)[0] == below ? low : high) = (low + high) / 2;
    const double above = tokens_at({high}, 0, false)[0];
    ASSERT_NE(below, above);
    Values draws;
    Values expected;
    for (int pair = 0; pair < (target().traits.emulated ? 3 : 100); ++pair) {
      draws.insert(draws.end(), {low, high});
      expected.insert(expected.end(), {below, above});
    }
    EXPECT_EQ(tokens_at(draws, c.integer(1, 7), c.chance(0.5)), expected);
  });
}

TEST(Sample, RefusesBadArguments) {
  Case c;
  const Array logits = c.input("logits", f16, {2, 5});
  const Array uniform = c.input("uniform", f32, {2});
  const Array out = c.output("out", i64, {2});
  const auto drawing = [&](const Array& draws, const SampleOptions& options) -> Work {
    return [=](const Context& context) { sample(logits.in(), draws.in(), out.out(), options, context); };
  };
  for (const double bad : {-1.0, kNan, kInf})
    c.expect_refusal("sample: temperature ", drawing(uniform, {.temperature = bad}));
  c.expect_refusal("sample: top_k ", drawing(uniform, {.top_k = -1}));
  c.expect_refusal("sample: top_p ", drawing(uniform, {.top_p = 1.5}));
  c.expect_refusal("sample: min_p ", drawing(uniform, {.min_p = 2}));
  c.expect_refusal("sample: top_p ", drawing(uniform, {.top_p = c.input("three", f32, {3}).in()}));
  c.expect_refusal("sample: out ", drawing(uniform, {.top_k = out.in()}));
  c.expect_refusal("sample: uniform ", drawing(uniform.slice(0, 0, 1), {}));
  c.expect_refusal<TypeError>("sample: uniform ", drawing(c.input("half", f16, {2}), {}));
  c.expect_refusal<TypeError>("sample: top_k ", drawing(uniform, {.top_k = uniform.in()}));
}

}  // namespace
}  // namespace eaves::test
