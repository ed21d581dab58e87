#include <algorithm>

#include "support/sums.h"
#include "support/weights.h"

namespace eaves::test {
namespace {

using enum DType;

/// Mostly whole packs of any code, since other lengths are read element by element.
int64_t draw_columns(Case& c, int64_t limit) {
  if (c.chance(0.02)) return 0;
  return c.chance(0.75) ? 32 * c.extent(limit / 32) : 2 * c.extent(limit / 2);
}

AnyWeight draw_weight(Case& c, DType x_type, Shape shape) {
  if (x_type != f64 && c.chance(0.65)) return {c, SmallFormat::drawn(c), shape};
  if (c.chance(0.1)) ++shape.back();
  return AnyWeight(c.input("weight", x_type == f32 ? c.pick({f32, f16, bf16}) : x_type, shape));
}

DType draw_x_type(Case& c) { return c.pick({f16, f16, bf16, bf16, bf16, f32, f32, f64}); }

/// Each row of x times the matrix that it chose, plus that one's bias.
Expected products(const Array& x, const AnyWeight& weight, const Values& choices,
                  const std::optional<Array>& bias, DType compute) {
  const int64_t outputs = weight.shape().end()[-2];
  const int64_t columns = weight.shape().back();
  const Values rows = x.values();
  const Values matrices = weight.values();
  const Values biases = bias ? bias->values() : Values();
  Expected expected(std::ssize(choices) * outputs);
  for (int64_t i = 0; i < std::ssize(expected.values); ++i) {
    if (choices[i / outputs] < 0) continue;
    const int64_t line = static_cast<int64_t>(choices[i / outputs]) * outputs + i % outputs;
    Sum sum = Sum::of_products(rows.data() + i / outputs * columns, matrices.data() + line * columns, columns);
    if (bias) sum.add(biases[line]);
    expected.values[i] = sum.value();
    expected.slack[i] = kSumEpsilons * epsilon(compute) * sum.magnitude();
  }
  return expected;
}

void run_linear(Case& c, const Array& x, const AnyWeight& weight, const Array& out,
                const std::optional<Array>& bias = std::nullopt) {
  c.run([&](const Context& context) {
    weight.visit([&](const auto& any) { linear(x.in(), any, out.out(), {.bias = in(bias)}, context); });
  });
}

void expect_linear(Case& c, const Array& x, const AnyWeight& weight, DType out_type,
                   const std::optional<Array>& bias = std::nullopt) {
  const Shape rows = without(x.shape(), -1);
  const Array out = c.output("out", out_type, joined(rows, {weight.shape()[0]}));
  run_linear(c, x, weight, out, bias);
  c.expect_within(out, products(x, weight, Values(count_of(rows)), bias, compute_type(x.type(), out_type)));
}

TEST(Linear, MatchesTheReference) {
  for_cases(400, [](Case& c) {
    const DType type = draw_x_type(c);
    const int64_t columns = draw_columns(c, std::min<int64_t>(c.budget() + 300, 5000));
    const int64_t outputs = c.extent_near(std::min<int64_t>(c.budget() / (columns + 8) + 20, 3000));
    const AnyWeight weight = draw_weight(c, type, {outputs, columns});
    const Shape rows = c.shape(c.pick({0, 1, 1, 1, 2, 3}), c.extent(150));
    const Array x = c.input("x", type, joined(rows, {weight.shape()[1]}));
    std::optional<Array> bias;
    if (c.chance(0.5)) bias = c.input("bias", c.pick({type, compute_type(type)}), {outputs});
    expect_linear(c, x, weight, c.pick({type, compute_type(type), compute_type(type), c.pick(kAnyFloats)}),
                  bias);
  });
}

TEST(Linear, TakesEveryFormatAtEveryNumberOfRows) {
  // A GPU takes all the rows at once only by a weight that is tall enough to keep it busy.
  const Shape wide{37, 800};
  const Shape tall{on_cpu() ? 37 : target().traits.max_elements / 256, 288};
  const std::vector<std::pair<int64_t, Shape>> products{{3, wide},  {13, wide}, {27, wide},
                                                        {61, wide}, {27, tall}, {61, tall}};
  for (const DType type : {f16, bf16}) {
    for (const auto& [rows, shape] : products) {
      const auto expect = [&](const std::optional<SmallFormat>& format) {
        Case c;
        const AnyWeight weight =
            format ? AnyWeight(c, *format, shape) : AnyWeight(c.input("weight", type, shape));
        expect_linear(c, c.input("x", type, {rows, shape[1]}), weight, f32);
      };
      expect(std::nullopt);
      for (const Code code : kCodes) {
        for (const int64_t group : {16, 32, 128})
          expect(SmallFormat{code, {1, group}, group == 32 ? u8 : type, code == Code::uint4 && type == f16});
      }
    }
  }
}

TEST(Linear, GivesARowTheSameBitsInAnyBatch) {
  for_cases(120, [](Case& c) {
    const DType type = draw_x_type(c);
    const int64_t outputs = c.extent(200);
    const AnyWeight weight = draw_weight(c, type, {outputs, draw_columns(c, 40000 / (outputs + 8))});
    const int64_t columns = weight.shape()[1];
    const Array bias = c.input("bias", type, {outputs});
    const int64_t rows = c.extent(100);
    const Array x = c.input("x", type, {rows, columns});
    const Array all = c.output("all", compute_type(type), {rows, outputs});
    run_linear(c, x, weight, all, bias);
    for (const int64_t count : {int64_t{1}, c.extent(rows)}) {
      const int64_t first = c.integer(0, rows - count);
      const Array some = c.given("some of x", type, {count, columns}, x.slice(0, first, count).values());
      const Array out = c.output("out", all.type(), {count, outputs});
      run_linear(c, some, weight, out, bias);
      c.expect_bits(out, all.slice(0, first, count).bits());
    }
  });
}

/// Times the identity, every code must come back exactly, at either end of the range.
TEST(Linear, CutsNeitherCodesNorScalesToTheRangeOfX) {
  constexpr int64_t kSize = 64;
  Values identity(kSize * kSize);
  for (int64_t i = 0; i < kSize; ++i) identity[i * (kSize + 1)] = 1;
  for (const DType type : {f16, bf16}) {
    for (const Code code : kCodes) {
      for (const auto [size, scale] : {std::array{0x1p-20, 0x1p90}, std::array{0x1p15, 0x1p-90},
                                       std::array{type == bf16 ? 0x1p-110 : 0x1p-24, 1.0}}) {
        Case c;
        const AnyWeight weight(c, {code, {1, 32}}, {8, kSize});
        Bytes bytes(weight.stored().size());
        for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = std::byte(i % 128 == 127 ? 0 : i);
        weight.stored().assign_bits(bytes);
        weight.scales().fill(scale);
        Values x = identity;
        for (double& value : x) value *= size;
        expect_linear(c, c.given("x", type, {kSize, kSize}, x), weight, f32);
      }
    }
  }
}

TEST(Linear, KeepsEveryBitOfAWideX) {
  Case c;
  const Values sizes{0x1.FFFFFEp127, -0x1.234566p0, 0x1.FFFFFEp-110, kInf};
  const Array x = c.input("x", f32, {std::ssize(sizes), 16});
  x.fill(0);
  x.select(1, 5).assign(sizes);
  const Array codes = c.given("codes", e4m3, {1, 16}, Values(16, 1));
  const Array scales = c.given("scales", f32, {1, 1}, {1});
  const Array out = c.output("out", f32, {std::ssize(sizes), 1});
  const Quantized weight{.codes = codes.in(), .scales = scales.in(), .code = Code::e4m3, .block = {1, 16}};
  c.run([&](const Context& context) { linear(x.in(), weight, out.out(), {}, context); });
  c.expect(out, sizes);
}

TEST(Linear, KeepsNanToItsOwnRowAndOutput) {
  for (const DType type : {f16, bf16, f32}) {
    for (const Code code : kCodes) {
      Case c;
      const AnyWeight weight(c, {code, {1, 32}, u8}, {20, 96});
      const Array x = c.input("x", type, {5, 96});
      x.select(0, 3).slice(0, 0, 1).fill(kNan);
      weight.scales().select(0, 7).slice(0, 0, 1).assign_bits({std::byte{255}});
      if (code == Code::e4m3) weight.stored().select(0, 11).slice(0, 50, 1).fill(kNan);
      expect_linear(c, x, weight, f32);
    }
  }
}

TEST(Linear, RefusesWhatDoesNotFit) {
  Case c;
  const Array x = c.input("x", bf16, {2, 64});
  const Array weight = c.input("weight", bf16, {4, 64});
  const Array out = c.output("out", bf16, {2, 4});
  const Array other = c.input("other", f16, {4, 64});
  const auto refuses = [&]<class Refusal = ValueError>(const char* start, const Array& rows, const auto& matrix,
                                                       const Array& target, const LinearOptions& options = {}) {
    c.expect_refusal<Refusal>(std::string("linear: ") + start, [&](const Context& context) {
      linear(rows.in(), matrix, target.out(), options, context);
    });
  };
  refuses("x must have 64 columns", x.slice(1, 0, 32), weight.in(), out);
  refuses("weight must", x, weight.select(0, 0).in(), out);
  refuses("out must have shape", x, weight.in(), out.slice(1, 0, 3));
  refuses("out must", x, weight.in(), x.slice(1, 0, 4));
  refuses("bias must have shape", x, weight.in(), out, {.bias = weight.select(0, 0).in()});
  refuses.operator()<TypeError>("weight must have type", x, other.in(), out);
  refuses.operator()<TypeError>("bias must have type", x, weight.in(), out, {.bias = other.select(1, 0).in()});

  const Quantized good = AnyWeight(c, {Code::e2m1, {1, 32}}, {4, 64}).quantized();
  const auto changed = [&](const auto& change) {
    Quantized small = good;
    change(small);
    return small;
  };
  refuses("scales must have shape (4, 4)", x, changed([](Quantized& q) { q.block.columns = 16; }), out);
  refuses("block must", x, changed([](Quantized& q) { q.block.rows = 0; }), out);
  refuses("zeros must be absent", x, changed([](Quantized& q) { q.zeros = q.codes; }), out);
  refuses("factor must", x, changed([](Quantized& q) { q.factor = q.scales; }), out);
  refuses.operator()<TypeError>("codes must have type", x, changed([](Quantized& q) { q.code = Code::int8; }),
                                out);
  refuses.operator()<TypeError>("x must have type", c.input("wide", f64, {2, 64}), good, out);
}

/// A few experts are the most chosen, and some choices are padding.
Array draw_choices(Case& c, const Shape& shape, int64_t experts) {
  Values choices(count_of(shape));
  const double padding = c.pick({0.0, 0.2});
  for (double& choice : choices)
    choice = static_cast<double>(c.chance(padding) ? -c.extent(9) : c.integer(0, c.integer(0, experts - 1)));
  return c.given("experts", c.pick(kIndices), shape, choices);
}

void run_experts(Case& c, const Array& x, const AnyWeight& weight, const Array& experts, const Array& out,
                 const std::optional<Array>& bias, const std::optional<Array>& mix) {
  c.run([&](const Context& context) {
    weight.visit([&](const auto& any) {
      expert_linear(x.in(), any, experts.in(), out.out(), {.bias = in(bias), .mix = in(mix)}, context);
    });
  });
}

Expected mixed(const Expected& rows, const Array& mix, int64_t outputs) {
  const Values shares = mix.values();
  Expected sums(mix.size(0) * outputs);
  for (int64_t i = 0; i < std::ssize(rows.values); ++i) {
    const int64_t target = i / outputs / mix.size(1) * outputs + i % outputs;
    sums.values[target] += shares[i / outputs] * rows.values[i];
    sums.slack[target] += std::abs(shares[i / outputs]) * rows.slack[i];
  }
  return sums;
}

TEST(ExpertLinear, MatchesTheReferenceAndGivesATokenTheSameBitsAlone) {
  for_cases(120, [](Case& c) {
    const DType type = draw_x_type(c);
    const DType compute = compute_type(type);
    const int64_t count = c.extent(9);
    const int64_t tokens = c.extent(90);
    const int64_t each = c.chance(0.03) ? 0 : c.integer(1, 4);
    const int64_t outputs = c.extent(70);
    const AnyWeight weight = draw_weight(c, type, {count, outputs, draw_columns(c, 12000 / (outputs + 8))});
    const int64_t columns = weight.shape()[2];
    const Array experts = draw_choices(c, {tokens, each}, count);
    const bool shared = c.chance(0.5);
    const Array x = c.input("x", type, {tokens, shared ? 1 : each, columns});
    const Array given = shared ? x.select(1, 0) : x;
    std::optional<Array> bias;
    std::optional<Array> mix;
    if (c.chance(0.5)) bias = c.input("bias", c.pick({type, compute}), {count, outputs});
    if (c.chance(0.5)) mix = c.input("mix", c.pick({type, compute}), {tokens, each});
    const Shape row = mix ? Shape{outputs} : Shape{each, outputs};
    const Array out = c.output("out", c.pick({type, compute}), joined({tokens}, row));
    run_experts(c, given, weight, experts, out, bias, mix);
    const Expected rows =
        products(x.broadcast_to({tokens, each, columns}), weight, experts.values(), bias, compute);
    c.expect_within(out, mix ? mixed(rows, *mix, outputs) : rows);

    const int64_t token = c.integer(0, tokens - 1);
    const Array alone = c.output("alone", out.type(), joined({1}, row));
    if (mix) mix = mix->slice(0, token, 1);
    run_experts(c, given.slice(0, token, 1), weight, experts.slice(0, token, 1), alone, bias, mix);
    c.expect_bits(alone, out.slice(0, token, 1).bits());
  });
}

TEST(ExpertLinear, IgnoresWhatPaddingHolds) {
  Case c;
  const AnyWeight weight(c.given("weight", bf16, {3, 1, 2}, {kNan, kNan, kNan, kNan, 3, 4}));
  const Array x = c.given("x", bf16, {1, 2, 2}, {1, 2, kNan, kNan});
  const Array experts = c.given("experts", i32, {1, 2}, {2, -1});
  const Array out = c.output("out", bf16, {1, 1});
  run_experts(c, x, weight, experts, out, std::nullopt, c.given("mix", f32, {1, 2}, {0.5, kNan}));
  c.expect(out, {5.5});
}

TEST(ExpertLinear, NeverReadsAnExpertThatDoesNotExist) {
  for (const int64_t tokens : {1, 7}) {
    Case c;
    const Array weight = c.given("weight", f16, {2, 1, 1}, {3, 5});
    const Array x = c.given("x", f16, {1, 1}, {2}).broadcast_to({tokens, 1});
    const Array experts = c.given("experts", i64, {1, 3}, {2, 1, 0x1p32}).broadcast_to({tokens, 3});
    const Array out = c.output("out", f16, {tokens, 3, 1});
    const Work work = [&](const Context& context) {
      expert_linear(x.in(), weight.in(), experts.in(), out.out(), {}, context);
    };
    if (on_cpu()) {
      c.expect_refusal("expert_linear: experts must be below the 2 experts", work);
      continue;
    }
    c.run(work);
    for (int64_t token = 0; token < tokens; ++token) c.expect(out.select(0, token), {kNan, 10, kNan});
  }
}

}  // namespace
}  // namespace eaves::test
