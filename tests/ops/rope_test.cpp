#include <algorithm>
#include <numbers>

#include "support/case.h"
#include "support/rotation.h"

namespace eaves::test {
namespace {

using enum DType;

/// Split-half RoPE of [1, 2, 3, 4] at position 1 with base 10000.
Values rotated_example() { return {-1.984110649, 1.959900667, 2.462377902, 4.019799668}; }

/// q, perhaps k, and their outputs.
class Heads {
 public:
  explicit Heads(Case& c)
      : type(c.pick(kFloats)),
        layout(static_cast<RopeLayout>(c.note("0 bhsd, 1 bshd, 2 thd", c.pick({0, 1, 2})))),
        features(draw_head_size(c)),
        interleaved(c.note("interleaved", c.chance(0.4))),
        backward(c.note("backward", c.chance(0.3))) {
    const int64_t q_heads = c.extent(std::min<int64_t>(40, c.budget() / features + 2));
    const int64_t k_heads = c.chance(0.3) ? 0 : c.extent(q_heads + 1);
    const Shape outer = c.shape(2, c.budget() / (features * q_heads) + 2);
    batches = layout == RopeLayout::thd ? 1 : std::min(outer[0], outer[1]);
    tokens = layout == RopeLayout::thd ? count_of(outer) : std::max(outer[0], outer[1]);
    const bool in_place = c.note("in place", c.chance(0.35));
    const int head_axis = layout == RopeLayout::bhsd ? -3 : -2;
    if (in_place && k_heads > 0 && c.chance(0.5)) {
      const Array packed = c.in_out("packed qkv", type, shape(q_heads + 2 * k_heads));
      inputs = outputs = {packed.slice(head_axis, 0, q_heads), packed.slice(head_axis, q_heads, k_heads)};
      return;
    }
    for (const auto& [name, heads] : {std::pair{"q", q_heads}, std::pair{"k", k_heads}}) {
      if (heads == 0) continue;
      inputs.push_back(in_place ? c.in_out(name, type, shape(heads)) : c.input(name, type, shape(heads)));
      outputs.push_back(in_place ? inputs.back() : c.output(name + std::string(" out"), type, shape(heads)));
    }
  }

  /// The leading axes of a table or of positions: (S), (1, S) or (B, S).
  [[nodiscard]] Shape per_token(Case& c) const {
    return c.pick({Shape{tokens}, Shape{1, tokens}, Shape{batches, tokens}});
  }
  [[nodiscard]] std::optional<View> k() const {
    return inputs.size() > 1 ? std::optional(inputs[1].in()) : std::nullopt;
  }
  [[nodiscard]] std::optional<MutableView> k_out() const {
    return outputs.size() > 1 ? std::optional(outputs[1].out()) : std::nullopt;
  }

  void expect_rotated(Case& c, Angles angles, const Work& work) const {
    for (double& sine : angles.sin) sine = backward ? -sine : sine;
    std::vector<Expected> expected;
    expected.reserve(inputs.size());
    for (const Array& input : inputs) expected.push_back(rotated(token_major(input), angles, interleaved));
    c.run(work);
    for (std::size_t i = 0; i < outputs.size(); ++i) c.expect_within(token_major(outputs[i]), expected[i]);
  }

  DType type;
  RopeLayout layout;
  int64_t features;
  bool interleaved;
  bool backward;
  int64_t batches;
  int64_t tokens;
  std::vector<Array> inputs;
  std::vector<Array> outputs;

 private:
  [[nodiscard]] Shape shape(int64_t heads) const {
    if (layout == RopeLayout::thd) return {tokens, heads, features};
    return layout == RopeLayout::bshd ? Shape{batches, tokens, heads, features}
                                      : Shape{batches, heads, tokens, features};
  }
  [[nodiscard]] Array token_major(const Array& array) const {
    return layout == RopeLayout::bhsd ? array.permuted({0, 2, 1, 3}) : array;
  }
};

/// The rows of a table at some positions, with NaN for those outside it.
Values looked_up(const Array& table, const Values& positions) {
  Values rows;
  for (const double position : positions) {
    const bool inside = position >= 0 && position < static_cast<double>(table.size(0));
    const Values row = inside ? table.select(0, std::llround(position)).values() : Values(table.size(1), kNan);
    rows.insert(rows.end(), row.begin(), row.end());
  }
  return rows;
}

TEST(Rope, MatchesTheReference) {
  for_cases(350, [](Case& c) {
    const Heads heads(c);
    const int64_t pairs = c.note("pairs", draw_pairs(c, heads.features));
    const bool looks_up = c.chance(0.4);
    const Shape leading = heads.per_token(c);
    const Shape table_shape = looks_up ? Shape{c.integer(1, 50), pairs} : joined(leading, {pairs});
    const Array cos = c.input("cos", c.pick({heads.type, compute_type(heads.type)}), table_shape);
    const Array sin = c.input("sin", cos.type(), table_shape);
    RopeOptions options{.interleaved = heads.interleaved, .backward = heads.backward};
    if (2 * pairs != heads.features) options.rotary_dim = 2 * pairs;
    Angles angles{.pairs = pairs, .cos = {}, .sin = {}, .error = 0};
    if (looks_up) {
      const Array positions = c.input("positions", c.pick(kIndices), leading);
      Values choices = counting(cos.size(0));
      if (!on_cpu() && 2 * pairs == heads.features && c.chance(0.4)) {
        const double far = positions.type() == i64 ? 0x1p32 : 0x1p31 - 1;
        choices.insert(choices.end(), {-1, static_cast<double>(cos.size(0)), far, -far});
      }
      c.fill_from(positions, choices);
      options.positions = positions.in();
      const Values places = positions.broadcast_to({heads.batches, heads.tokens}).values();
      angles.cos = looked_up(cos, places);
      angles.sin = looked_up(sin, places);
    } else {
      angles.cos = cos.broadcast_to({heads.batches, heads.tokens, pairs}).values();
      angles.sin = sin.broadcast_to({heads.batches, heads.tokens, pairs}).values();
    }
    heads.expect_rotated(c, angles, [&](const Context& context) {
      rope(heads.inputs[0].in(), heads.k(), cos.in(), sin.in(), heads.layout, heads.outputs[0].out(),
           heads.k_out(), options, context);
    });
  });
}

TEST(RopeAt, MatchesTheReference) {
  for_cases(250, [](Case& c) {
    const Heads heads(c);
    const RopeFrequencies frequencies = draw_frequencies(c, heads.features);
    const Array positions = draw_positions(c, frequencies, heads.per_token(c), heads.type);
    const Angles angles = exact_angles(frequencies, positions, {heads.batches, heads.tokens}, heads.type);
    heads.expect_rotated(c, angles, [&](const Context& context) {
      rope_at(heads.inputs[0].in(), heads.k(), frequencies, positions.in(), heads.layout,
              heads.outputs[0].out(), heads.k_out(),
              {.interleaved = heads.interleaved, .backward = heads.backward}, context);
    });
  });
}

TEST(RopeTable, MatchesTheReference) {
  for_cases(80, [](Case& c) {
    const DType type = c.pick(kFloats);
    const RopeFrequencies frequencies = draw_frequencies(c, draw_head_size(c));
    const int64_t pairs = frequencies.rotary_dim() / 2;
    const Shape shape = c.shape(c.pick({0, 1, 1, 2, 3}), c.budget() / (2 * pairs) + 1);
    const Array positions = draw_positions(c, frequencies, shape, type);
    const Array cos = c.output("cos", type, joined(shape, {pairs}));
    const Array sin = c.output("sin", type, cos.shape());
    const Angles angles = exact_angles(frequencies, positions, shape, type);
    c.run([&](const Context& context) { frequencies.table(positions.in(), cos.out(), sin.out(), context); });
    c.expect(cos, angles.cos, angles.error);
    c.expect(sin, angles.sin, angles.error);
  });
}

Work rotating_at(const Array& q, const RopeFrequencies& frequencies, const Array& positions) {
  return [=](const Context& context) {
    rope_at(q.in(), std::nullopt, frequencies, positions.in(), RopeLayout::thd, q.out(), std::nullopt, {},
            context);
  };
}

Work rotating(const Array& q, const Array& cos, const Array& sin, const RopeOptions& options = {}) {
  return [=](const Context& context) {
    rope(q.in(), std::nullopt, cos.in(), sin.in(), RopeLayout::thd, q.out(), std::nullopt, options, context);
  };
}

TEST(Rope, RotatesASliceInPlace) {
  Case c;
  const Array heads = c.in_out("heads", f32, {1, 2, 6}, {9, 9, 1, 2, 3, 4, 9, 9, 1, 2, 3, 4});
  const Array cos = c.given("cos", f32, {1, 2}, {std::cos(1), std::cos(0.01)});
  const Array sin = c.given("sin", f32, {1, 2}, {std::sin(1), std::sin(0.01)});
  c.run(rotating(heads.slice(2, 2, 4), cos, sin));
  for (const int head : {0, 1}) c.expect(heads.slice(2, 2, 4).select(1, head), rotated_example(), 1e-6);
  c.expect(heads.slice(2, 0, 2), Values(4, 9));
}

TEST(Rope, ComputesWiderThanItsData) {
  Case c;
  const Array q = c.in_out("q", f16, {1, 1, 2}, {842, 541});
  c.run(rotating(q, c.given("cos", f16, {1, 1}, {0.54052734}), c.given("sin", f16, {1, 1}, {0.84130859})));
  c.expect(q.select(2, 0), {-0.02392578});
}

TEST(Rope, TurnsTwelveHeadsOfSizeNinetySix) {
  Case c;
  const Array q = c.in_out("q", f32, {1, 12, 96});
  const Values first = q.slice(2, 0, 48).values();
  Values second = q.slice(2, 48, 48).values();
  for (double& value : second) value = -value;
  c.run(rotating(q, c.given("cos", f32, {1, 48}, Values(48, 0)), c.given("sin", f32, {1, 48}, Values(48, 1))));
  c.expect(q.slice(2, 0, 48), second);
  c.expect(q.slice(2, 48, 48), first);
}

void expect_at(const RopeFrequencies& frequencies, const Values& places, const Values& x,
               const Values& result) {
  Case c;
  const Array q = c.in_out("q", f32, {1, 1, std::ssize(x)}, x);
  c.run(rotating_at(q, frequencies,
                    c.given("positions", i32, places.size() == 3 ? Shape{3, 1} : Shape{1}, places)));
  c.expect(q, result, 2e-6);
}

TEST(RopeAt, GivesKnownValues) {
  expect_at(RopeFrequencies(4), {1}, {1, 2, 3, 4}, rotated_example());
  expect_at(RopeFrequencies(2), {0x1p24 + 1}, {1, 0}, {0.994383964, 0.105832567});
  expect_at(RopeFrequencies(6, 1e6).with_sections({1, 1, 1}), {1, 2, 3}, {1, 1, 1, 0, 0, 0},
            {0.5403023, 0.9998000, 0.99999996, 0.8414710, 0.0199987, 0.0003});
}

TEST(Rope, RefusesBadArguments) {
  Case c;
  const Array q = c.in_out("q", f32, {3, 2, 8});
  const Array table = c.input("table", f32, {3, 4});
  const Array wide = c.input("wide", f32, {3, 8});
  const Array half = c.input("half", f16, {3, 4});
  const Array positions = c.given("positions", i32, {3}, {0, 3, 1});
  for (const int rotary_dim : {7, 10, -2}) {
    c.expect_refusal("rope: rotary_dim ", rotating(q, table, table, {.rotary_dim = rotary_dim}));
  }
  c.expect_refusal("rope: cos ", rotating(q, wide, wide));
  c.expect_refusal("rope: cos ", rotating(q, table.slice(0, 0, 2), table.slice(0, 0, 2)));
  c.expect_refusal("rope: sin ", rotating(q, table, wide));
  c.expect_refusal<TypeError>("rope: cos ", rotating(q, half, half));
  c.expect_refusal("rope: q ", rotating(q.select(1, 0), table, table));
  c.expect_refusal("rope: positions ", rotating(q, table, table, {.positions = positions.slice(0, 0, 2).in()}));
  if (on_cpu()) c.expect_refusal("rope: positions ", rotating(q, table, table, {.positions = positions.in()}));
  c.expect_refusal("rope: out[0] ", [&](const Context& context) {
    rope(q.in(), q.in(), table.in(), table.in(), RopeLayout::thd, q.out(), q.out(), {}, context);
  });
  c.expect_refusal("rope_at: frequencies ", rotating_at(q, RopeFrequencies(10), positions));
  c.expect_refusal("rope_at: positions ",
                   rotating_at(q, RopeFrequencies(6).with_sections({1, 1, 1}), positions));
  c.expect_refusal<TypeError>("rope_at: positions ", rotating_at(q, RopeFrequencies(8), table.select(1, 0)));
}

TEST(Rope, KeepsTheWholeRange) {
  // The second size is rotated in tiles.
  for (const int64_t tokens : {int64_t{1}, target().traits.emulated ? 256 : int64_t{1} << 18}) {
    for (const DType type : {bf16, f32}) {
      Case c;
      const Array q = c.in_out("q", type, {tokens, 1, 8});
      const Values row{0x1.8p127, 0x1p-130, 0x1p-126, 0x1p127, 0x1.8p127, 0x3p-130, 0x1p-126, 0x1p-131};
      for (int i = 0; i < 8; ++i) q.select(2, i).fill(row[i]);
      const Array half = c.given("cos and sin", f32, {1, 4}, Values(4, 0.5)).broadcast_to({tokens, 4});
      c.run(rotating(q, half, half));
      const Values result{0, -0x1p-130, 0, 0x1p126, 0x1.8p127, 0x1p-129, 0x1p-126, 0x1p126};
      for (int i = 0; i < 8; ++i) c.expect(q.select(2, i), Values(tokens, result[i]));
    }
  }
}

}  // namespace
}  // namespace eaves::test
