#include <algorithm>

#include "support/caches.h"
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

struct Attention {
  Array q;
  Cache k;
  Cache v;
  Array lengths;
  Array out;
  Array lse;
  std::optional<Array> page_table = std::nullopt;
  std::optional<int64_t> window = std::nullopt;
  std::optional<double> scale = std::nullopt;
};

Work attending(const Attention& a) {
  return [=](const Context& context) {
    decode_attention(a.q.in(), a.k.array.in(), a.v.array.in(), a.lengths.in(), a.out.out(), a.lse.out(),
                     {.page_table = in(a.page_table),
                      .window = a.window,
                      .scale = a.scale,
                      .k_scale = a.k.option,
                      .v_scale = a.v.option},
                     context);
  };
}

/// The slots that each sequence attends to.
std::vector<Shape> attended_slots(const Attention& a) {
  const int64_t page_size = a.k.array.size(1);
  const int64_t capacity = page_size * (a.page_table ? a.page_table->size(1) : 1);
  const Values lengths = a.lengths.values();
  std::vector<Shape> slots(lengths.size());
  for (int64_t b = 0; b < std::ssize(lengths); ++b) {
    const Values pages = a.page_table ? a.page_table->select(0, b).values() : Values{static_cast<double>(b)};
    const int64_t length = std::clamp<int64_t>(std::llround(lengths[b]), 0, capacity);
    for (int64_t token = std::max<int64_t>(0, length - a.window.value_or(length)); token < length; ++token) {
      slots[b].push_back(std::llround(pages[token / page_size]) * page_size + token % page_size);
    }
  }
  return slots;
}

/// What no sequence attends to must not reach a result, even as a product with zero.
void poison_other_slots(const Attention& a, const std::vector<Shape>& slots) {
  const int64_t page_size = a.k.array.size(1);
  std::vector<bool> used(a.k.array.size(0) * page_size);
  for (const Shape& sequence : slots) {
    for (const int64_t slot : sequence) used[slot] = true;
  }
  for (int64_t slot = 0; slot < std::ssize(used); ++slot) {
    if (used[slot]) continue;
    for (const Array& cache : {a.k.array, a.v.array})
      cache.select(0, slot / page_size).select(0, slot % page_size).fill(kNan);
  }
}

void expect_attention(Case& c, const Attention& a) {
  const std::vector<Shape> slots = attended_slots(a);
  poison_other_slots(a, slots);
  const DType type = a.q.type();
  const int64_t query_heads = a.q.size(1);
  const int64_t heads = a.k.array.size(2);
  const int64_t features = a.q.size(2);
  const int64_t v_features = a.out.size(2);
  const double scale = a.scale.value_or(1 / std::sqrt(features)) * a.k.scale;
  // Tensor cores take the probabilities in q's type, where f16 also has few subnormals.
  const double narrowing = size_of(type) == 2 ? epsilon(type) : 0;
  const double underflow = type == f16 ? 0x1p-25 : 0;
  const Values queries = a.q.values();
  const Values keys = a.k.array.values();
  const Values values = a.v.array.values();
  Expected out(a.out.size());
  Expected lse(a.lse.size());
  for (int64_t row = 0; row < a.lse.size(); ++row) {
    const Shape& tokens = slots[row / query_heads];
    const int64_t head = row % query_heads / (query_heads / heads);
    Values scores;
    double error = 0;
    for (const int64_t slot : tokens) {
      const Sum sum =
          Sum::of_products(&queries[row * features], &keys[(slot * heads + head) * features], features);
      scores.push_back(scale * sum.value());
      error = std::max(error, 4 * epsilon(a.lse.type()) * std::abs(scale) * sum.magnitude());
    }
    const RowTotal total = RowTotal::of(scores);
    lse.values[row] = total.logsumexp();
    lse.slack[row] = error + exp_error(a.lse.type(), std::abs(total.peak));
    for (std::size_t t = 0; t < tokens.size(); ++t) {
      const double weight = total.probability(scores[t]);
      const double slack = weight * (2 * lse.slack[row] + narrowing) + underflow / total.total;
      const double* value = values.data() + (tokens[t] * heads + head) * v_features;
      double* sums = out.values.data() + row * v_features;
      double* slacks = out.slack.data() + row * v_features;
      for (int64_t i = 0; i < v_features; ++i) {
        sums[i] += weight * a.v.scale * value[i];
        slacks[i] += slack * a.v.scale * std::abs(value[i]);
      }
    }
  }
  c.run(attending(a));
  c.expect_within(a.out, out);
  c.expect_within(a.lse, lse);
}

/// Entries past a sequence's length are wild.
Array draw_page_table(Case& c, const Values& lengths, int64_t entries, int64_t page_size) {
  const Shape order = c.permutation(std::ssize(lengths) * entries);
  Values table(order.begin(), order.end());
  for (int64_t i = 0; i < std::ssize(table); ++i) {
    if (static_cast<double>(i % entries * page_size) >= lengths[i / entries]) table[i] = c.pick({-1.0, 1e9});
  }
  return c.given("page_table", c.pick(kIndices), {std::ssize(lengths), entries}, table);
}

TEST(DecodeAttention, MatchesTheReference) {
  for_cases(300, [](Case& c) {
    const DType type = c.pick({f16, bf16, bf16, f32, f64});
    const auto draw_features = [&] {
      return c.chance(0.75) ? c.pick({32, 64, 64, 80, 96, 128, 128, 192, 256}) : c.extent(600);
    };
    const int64_t features = draw_features();
    const int64_t v_features = c.chance(0.8) ? features : draw_features();
    const int64_t sequences = c.pick({1, 1, 2, 3, 7});
    const int64_t heads = c.pick({1, 1, 2, 3});
    const int64_t group = c.pick({1, 1, 2, 3, 4, 4, 7, 8, 16, 20});
    const int64_t token_cost = sequences * heads * std::max(features, v_features) * (group + 3) / 4;
    const int64_t longest = c.extent_near(c.budget() / token_cost + c.pick({4, 40, 150}));
    const bool paged = c.chance(0.6);
    const int64_t page_size = paged ? c.pick({1, 5, 16, 16, 64}) : longest;
    const int64_t entries = (longest + page_size - 1) / page_size;
    Values lengths(sequences);
    for (double& length : lengths) {
      length =
          static_cast<double>(c.chance(0.2) ? c.pick<int64_t>({-2, 0, 1, 1 << 30}) : c.extent_near(longest));
    }
    const auto [k_type, v_type] = draw_cache_types(c, type);
    Attention a{
        .q = c.input("q", type, {sequences, heads * group, features}),
        .k = Cache::draw(c, "k_cache", k_type, type, {sequences * entries, page_size, heads, features}),
        .v = Cache::draw(c, "v_cache", v_type, type, {sequences * entries, page_size, heads, v_features}),
        .lengths = c.given("lengths", c.pick(kIndices), {sequences}, c.note("lengths", lengths)),
        .out = c.output("out", type, {sequences, heads * group, v_features}),
        .lse = c.output("lse", compute_type(type), {sequences, heads * group})};
    if (paged) a.page_table = draw_page_table(c, lengths, entries, page_size);
    if (c.chance(0.3)) a.window = c.note("window", c.extent(2 * longest));
    if (c.chance(0.4)) a.scale = c.note("scale", c.pick({0.03125, 1.0, -0.25}));
    expect_attention(c, a);
  });
}

/// Two sequences of one full page each, in which every key is 0 and every value 3.
Attention small_example(Case& c, DType type, const Values& pages) {
  const Shape cache{2, 16, 1, 64};
  return {.q = c.input("q", type, {2, 2, 64}),
          .k = {c.given("k_cache", type, cache, Values(count_of(cache), 0))},
          .v = {c.given("v_cache", type, cache, Values(count_of(cache), 3))},
          .lengths = c.given("lengths", i32, {2}, {16, 16}),
          .out = c.output("out", type, {2, 2, 64}),
          .lse = c.output("lse", f32, {2, 2}),
          .page_table = c.given("page_table", i64, {2, 1}, pages)};
}

TEST(DecodeAttention, RefusesABadPageOrGivesNan) {
  for (const DType type : {bf16, f32}) {
    for (const double page : {-1.0, 2.0, 0x1p32}) {
      Case c;
      const Attention a = small_example(c, type, {c.note("page", page), 1});
      if (on_cpu()) {
        c.expect_refusal("decode_attention: page_table ", attending(a));
        continue;
      }
      c.run(attending(a));
      c.expect(a.out.select(0, 0), Values(128, kNan));
      c.expect(a.out.select(0, 1), Values(128, 3), 1e-6);
      c.expect(a.lse, {kNan, kNan, std::log(16), std::log(16)}, 1e-6);
    }
  }
}

TEST(DecodeAttention, RefusesBadArguments) {
  Case c;
  const Attention sound = small_example(c, f16, {0, 1});
  const auto with = [&](auto member, const auto& value) {
    Attention changed = sound;
    changed.*member = value;
    return attending(changed);
  };
  c.expect_refusal("decode_attention: window ", with(&Attention::window, 0));
  c.expect_refusal("decode_attention: lengths ", with(&Attention::lengths, sound.lengths.slice(0, 0, 1)));
  c.expect_refusal("decode_attention: k_cache ", with(&Attention::q, sound.q.slice(2, 0, 32)));
  c.expect_refusal("decode_attention: v_scale ", with(&Attention::v, Cache{sound.v.array, 2, 2.0}));
  c.expect_refusal("decode_attention: out[0] ", with(&Attention::q, sound.out));
  c.expect_refusal<TypeError>("decode_attention: out[1] ", with(&Attention::lse, c.output("lse", f16, {2, 2})));
}

}  // namespace
}  // namespace eaves::test
