// Sums and products of very large, very small and subnormal numbers. Every back end must meet one reference.

#include <algorithm>

#include "support/exponents.h"
#include "support/scores.h"
#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

/// Each row of `left` times each row of `right`.
Values products_of(const Array& left, const Array& right) {
  const Values rows = left.values();
  const Values columns = right.values();
  const int64_t depth = left.size(-1);
  Values products;
  for (int64_t row = 0; row < left.size(); row += depth) {
    for (int64_t column = 0; column < right.size(); column += depth)
      products.push_back(Sum::of_products(&rows[row], &columns[column], depth).value());
  }
  return products;
}

TEST(Range, GemvAndDotAreExactAtBothEnds) {
  for_cases(150, [](Case& c) {
    const DType type = c.pick(kAnyFloats);
    const DType compute = compute_type(type);
    const DType vector = c.pick({type, compute});
    const auto [a_exponent, x_exponent] = draw_exponents(c, type, vector);
    const int64_t columns = c.extent(4096);
    const int64_t rows = c.extent(8192 / columns);
    const Array a = c.chance(0.5)
                        ? multiples(c, "a", type, {rows, columns}, a_exponent)
                        : multiples(c, "a transposed", type, {columns, rows}, a_exponent).permuted({1, 0});
    const Array x = multiples(c, "x", vector, {columns}, x_exponent);
    const Array out = c.output("out", compute, {rows});
    const Values sums = products_of(a, x);
    const int back =
        std::clamp(-a_exponent - x_exponent, exponents_of(compute).least, exponents_of(compute).most);
    const double alpha = c.pick({1.0, std::ldexp(1.0, back)});
    const Scalar scalar = c.scalar("alpha", compute, alpha);
    Values scaled = sums;
    for (double& sum : scaled) sum *= alpha;
    c.run([&](const Context& context) { gemv(a.in(), x.in(), out.out(), {.alpha = scalar}, context); });
    c.expect(out, scaled);
    if (vector != type) return;
    c.run([&](const Context& context) { dot(a.select(0, 0).in(), x.in(), out.select(0, 0).out(), context); });
    c.expect(out.select(0, 0), {sums[0]});
  });
}

TEST(Range, ColumnSumIsExactAtBothEnds) {
  for_cases(80, [](Case& c) {
    const DType type = c.pick(kAnyFloats);
    const Exponents limits = exponents_of(compute_type(type));
    const int64_t rows = c.extent(4096);
    const Array x = multiples(c, "x", type, {rows, c.extent(8192 / rows)},
                              draw_exponent(c, type, {limits.least, limits.most - 12}));
    const Array out = c.output("out", c.pick({type, compute_type(type)}), {x.size(1)});
    const Array ones = c.given("ones", f64, {rows}, Values(rows, 1));
    c.run([&](const Context& context) { column_sum(x.in(), out.out(), {}, context); });
    c.expect(out, products_of(x.permuted({1, 0}), ones));
  });
}

TEST(Range, Nrm2ReachesTheLargestAndTheLeastNumbers) {
  for (const DType type : kAnyFloats) {
    const auto [least, most] = exponents_of(type);
    for (const int side : {1, 2, 200}) {
      const int highest = std::min(most, exponents_of(compute_type(type)).most - std::ilogb(side) - 1);
      for (const int exponent : {least, highest}) {
        Case c;
        const double element = std::ldexp(-3.0, c.note("exponent", exponent));
        const Array x = c.given("x", type, {int64_t{side} * side}, Values(int64_t{side} * side, element));
        const Array out = c.output("out", compute_type(type), {});
        c.run([&](const Context& context) { nrm2(x.in(), out.out(), context); });
        c.expect(out, {-element * side}, -element * side * (kSumEpsilons * epsilon(out.type())));
      }
    }
  }
}

TEST(Range, AnEmptyProductIsZeroWhateverScalesIt) {
  Case c;
  const Array a = c.input("a", f32, {2, 0});
  const Array row_scale = c.given("row_scale", f32, {2}, {kInf, 1});
  const Array out = c.in_out("out", f32, {2}, {1, 2});
  c.run([&](const Context& context) {
    gemv(a.in(), a.select(0, 0).in(), out.out(), {.alpha = kInf, .beta = 2, .row_scale = row_scale.in()},
         context);
  });
  c.expect(out, {2, 4});
}

/// One sequence, with one cached head.
struct Attention {
  Array q;
  Array k;
  Array v;
  double scale = 1;
  std::optional<Scalar> v_scale = std::nullopt;
};

/// Each weight may be off by the precision of q's type, however small it is.
void expect_attention(Case& c, const Attention& a) {
  const DType type = a.q.type();
  const int64_t heads = a.q.size(1);
  const int64_t tokens = a.k.size(1);
  const int64_t features = a.v.size(3);
  const Array lengths = c.given("lengths", i32, {1}, {static_cast<double>(tokens)});
  const Array out = c.output("out", type, {1, heads, features});
  const Array lse = c.output("lse", compute_type(type), {1, heads});
  Values scores = products_of(a.q, a.k);
  for (double& score : scores) score *= a.scale;
  const Values values = a.v.values();
  const double v_scale = a.v_scale ? a.v_scale->value() : 1;
  Expected sums(out.size());
  Expected logs(heads);
  for (int64_t head = 0; head < heads; ++head) {
    const RowTotal total = RowTotal::of(std::span(scores).subspan(head * tokens, tokens));
    logs.values[head] = total.logsumexp();
    logs.slack[head] = exp_error(lse.type(), std::abs(total.peak));
    for (int64_t token = 0; token < tokens; ++token) {
      const double score = scores[head * tokens + token];
      const double error = epsilon(type) + exp_error(lse.type(), std::abs(total.peak) + std::abs(score));
      for (int64_t i = 0; i < features; ++i) {
        const double term = total.probability(score) * values[token * features + i] * v_scale;
        sums.values[head * features + i] += term;
        sums.slack[head * features + i] +=
            error * std::abs(term) + std::ldexp(1.0, exponents_of(lse.type()).least);
      }
    }
  }
  c.run([&](const Context& context) {
    decode_attention(a.q.in(), a.k.in(), a.v.in(), lengths.in(), out.out(), lse.out(),
                     {.scale = a.scale, .v_scale = a.v_scale}, context);
  });
  c.expect_within(out, sums);
  c.expect_within(lse, logs);
}

/// Of q and of the caches.
constexpr std::pair<DType, DType> kAttentionTypes[] = {{bf16, e4m3}, {bf16, e5m2}, {bf16, bf16}, {f16, e4m3},
                                                       {f16, e5m2},  {f16, f16},   {f32, e4m3},  {f32, f32}};

/// For head h, one token scores gaps[h] and has the value 0. The others score 0, and are the whole result.
Attention with_a_sink(Case& c, DType type, DType cache, const Shape& shape, const Values& gaps, double value) {
  const Shape caches{1, shape[0], 1, shape[1]};
  const Shape queries{1, std::ssize(gaps), shape[1]};
  Attention a{.q = c.given("q", type, queries, Values(count_of(queries), 0)),
              .k = c.given("k_cache", cache, caches, Values(count_of(caches), 0)),
              .v = c.given("v_cache", cache, caches, Values(count_of(caches), value))};
  const int64_t sink = c.note("sink", c.integer(0, shape[0] - 1));
  a.q.select(2, 0).assign(gaps);
  a.k.select(1, sink).select(2, 0).fill(1);
  a.v.select(1, sink).fill(0);
  return a;
}

TEST(Range, AttentionKeepsSmallWeights) {
  for (const auto& [type, cache] : kAttentionTypes) {
    for (const Shape& shape : {Shape{600, 64}, Shape{9, 128}, Shape{40, 256}}) {
      Case c;
      const double largest = std::ldexp(3.0, std::min(exponents_of(cache).most, 14));
      Attention a = with_a_sink(c, type, cache, shape, {5, 12, 18, 22, 27, 45, 52, 80}, largest);
      // Brings the results of the larger gaps into the range of f16.
      if (size_of(cache) == 1 && shape[1] == 128) a.v_scale = 0x1p60;
      expect_attention(c, a);
    }
  }
  Case c;
  expect_attention(c, with_a_sink(c, bf16, e4m3, {2048, 64}, {18}, 1));
}

TEST(Range, AttentionKeepsAnInfiniteValueBesideSmallWeights) {
  for (const DType cache : {f16, e5m2}) {
    Case c;
    const Attention a = with_a_sink(c, f16, cache, {8, 64}, {23}, 1);
    // A store to fp8 would saturate.
    const Bytes infinity = cache == f16 ? Bytes{std::byte{0}, std::byte{0x7C}} : Bytes{std::byte{0x7C}};
    for (int token = 0; token < 8; ++token) a.v.select(1, token).select(2, 5).assign_bits(infinity);
    const Array lengths = c.given("lengths", i32, {1}, {8});
    const Array out = c.output("out", f16, {1, 1, 64});
    const Array lse = c.output("lse", f32, {1, 1});
    c.run([&](const Context& context) {
      decode_attention(a.q.in(), a.k.in(), a.v.in(), lengths.in(), out.out(), lse.out(), {.scale = 1}, context);
    });
    EXPECT_EQ(out.values()[5], kInf);
  }
}

TEST(Range, AttentionTakesFactorsOfAnySize) {
  for_cases(120, [](Case& c) {
    const auto [type, cache] = c.pick(kAttentionTypes);
    const auto [q_exponent, k_exponent] = draw_exponents(c, type, cache);
    const Shape caches{1, c.extent(40), 1, c.pick({64, 64, 128, 256})};
    expect_attention(c, {.q = multiples(c, "q", type, {1, 2, caches[3]}, q_exponent),
                         .k = multiples(c, "k_cache", cache, caches, k_exponent),
                         .v = multiples(c, "v_cache", cache, caches, draw_exponent(c, cache, {-149, 120})),
                         .scale = scale_for(c, q_exponent + k_exponent)});
  });
}

TEST(Range, AttentionTakesATinyQueryWithAHugeScale) {
  for (const DType cache : kFp8) {
    Case c;
    const Shape caches{1, 20, 1, 64};
    expect_attention(c, {.q = multiples(c, "q", bf16, {1, 4, 64}, -100),
                         .k = multiples(c, "k_cache", cache, caches, 0),
                         .v = multiples(c, "v_cache", cache, caches, 0),
                         .scale = rounded(f32, 1e29)});
  }
}

/// `columns` is b transposed. The scores must be exact in the compute type.
void expect_matmul_softmax(Case& c, const Array& a, const Array& columns, double scale, bool masked) {
  const Array out = c.output("out", a.type(), {a.size(0), columns.size(0)});
  std::optional<Array> mask;
  if (masked) mask = c.given("mask", boolean, {columns.size(0)}, Values(columns.size(0), 1));
  Values scores = products_of(a, columns);
  for (int64_t row = 0; row < a.size(0); ++row) {
    const std::span line = std::span(scores).subspan(row * out.size(1), out.size(1));
    for (double& score : line) score *= scale;
    lower_huge_scores(line);
  }
  c.run([&](const Context& context) {
    matmul_softmax(a.in(), columns.permuted({1, 0}).in(), out.out(), {.scale = scale, .mask = in(mask)},
                   context);
  });
  c.expect_within(out, softmax_reference(Form::softmax, scores, a.size(0), compute_type(a.type())));
}

TEST(Range, MatmulSoftmaxTakesFactorsOfAnySize) {
  for_cases(100, [](Case& c) {
    const DType type = c.pick({f16, bf16, bf16, f32});
    const auto [a_exponent, b_exponent] = draw_exponents(c, type, type);
    const int64_t k = c.pick({16, 64, 128, 200, 260});
    const Array a = multiples(c, "a", type, {c.extent(20), k}, a_exponent);
    const Array columns = multiples(c, "b transposed", type, {c.pick({8, 40, 75}), k}, b_exponent);
    const double scale = scale_for(c, a_exponent + b_exponent);
    expect_matmul_softmax(c, a, columns, scale, c.chance(0.3));
  });
}

TEST(Range, MatmulSoftmaxOrdersTheLargestScores) {
  // One pass, two passes, split columns, and the kernel that uses no tensor cores.
  for (const Shape& shape : {Shape{8, 64}, Shape{136, 128}, Shape{67, 16}, Shape{530, 136}, Shape{5, 264}}) {
    for (const auto& [type, exponent] : {std::pair{bf16, 63}, {bf16, 0}, {f16, 7}}) {
      for (const bool masked : {false, true}) {
        Case c;
        const Array a = c.given("a", type, {3, shape[1]}, Values(3 * shape[1], 0));
        const Array columns = c.given("b transposed", type, shape, Values(count_of(shape), 0));
        const double unit = std::ldexp(1.0, exponent);
        // The scores are 2.6e38, 3e38 and 3.2e38, then their negatives, then a half of them.
        a.select(1, 0).assign({unit, -unit, unit / 2});
        c.fill_from(columns.select(1, 0), {unit, 1.125 * unit, 1.25 * unit});
        expect_matmul_softmax(c, a, columns, 0x1.8p127 / (unit * unit), masked);
      }
    }
  }
}

}  // namespace
}  // namespace eaves::test
