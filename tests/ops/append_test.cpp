#include <algorithm>

#include "support/caches.h"
#include "support/rotation.h"

namespace eaves::test {
namespace {

using enum DType;

Expected exactly(const Array& array) {
  Expected expected(array.size());
  expected.values = array.values();
  return expected;
}

/// What the cache must hold once each token has gone to its slot.
Expected stored(const Cache& cache, const Expected& tokens, const Values& slots, DType data) {
  const int64_t token_size = cache.array.size(2) * cache.array.size(3);
  const double division = cache.scale == 1 ? 0 : 2 * epsilon(compute_type(data));
  Expected expected = exactly(cache.array);
  for (int64_t token = 0; token < std::ssize(slots); ++token) {
    if (slots[token] < 0 || slots[token] >= static_cast<double>(cache.array.size(0) * cache.array.size(1)))
      continue;
    for (int64_t i = 0; i < token_size; ++i) {
      const int64_t place = std::llround(slots[token]) * token_size + i;
      expected.values[place] = tokens.values[token * token_size + i] / cache.scale;
      expected.slack[place] =
          tokens.slack[token * token_size + i] / cache.scale + division * std::abs(expected.values[place]);
    }
  }
  return expected;
}

struct Appending {
  Array k;
  Array v;
  Cache k_cache;
  Cache v_cache;
  Array slots;
};

Appending draw_appending(Case& c) {
  const DType type = c.pick(kFloats);
  const int64_t features = draw_head_size(c);
  const int64_t v_features = c.chance(0.75) ? features : draw_head_size(c);
  const int64_t heads = c.extent(9);
  const int64_t tokens = c.shape(1, c.budget() / (4 * heads * std::max(features, v_features)) + 3)[0];
  const int64_t page_size = c.pick<int64_t>({1, 5, 16, tokens + 1});
  const int64_t pages = tokens / page_size + c.integer(1, 2);
  const DType index_type = c.pick(kIndices);
  Values skipped{-1, -7};
  if (!on_cpu()) {
    skipped.insert(skipped.end(),
                   {static_cast<double>(pages * page_size), index_type == i64 ? 0x1p32 : 0x1p31 - 1});
  }
  const Shape order = c.permutation(pages * page_size);
  Values slots(order.begin(), order.begin() + tokens);
  for (double& slot : slots) slot = c.chance(0.15) ? c.pick(skipped) : slot;
  const auto [k_type, v_type] = draw_cache_types(c, type);
  return {.k = c.input("k", type, {tokens, heads, features}),
          .v = c.input("v", type, {tokens, heads, v_features}),
          .k_cache = Cache::draw(c, "k_cache", k_type, type, {pages, page_size, heads, features}),
          .v_cache = Cache::draw(c, "v_cache", v_type, type, {pages, page_size, heads, v_features}),
          .slots = c.given("slots", index_type, {tokens}, slots)};
}

void expect_appended(Case& c, const Appending& a, const Expected& keys, const Work& work) {
  const Expected k_cache = stored(a.k_cache, keys, a.slots.values(), a.k.type());
  const Expected v_cache = stored(a.v_cache, exactly(a.v), a.slots.values(), a.k.type());
  c.run(work);
  c.expect_within(a.k_cache.array, k_cache);
  c.expect_within(a.v_cache.array, v_cache);
}

Work appending(const Appending& a) {
  return [=](const Context& context) {
    append_kv(a.k.in(), a.v.in(), a.k_cache.array.out(), a.v_cache.array.out(), a.slots.in(),
              {.k_scale = a.k_cache.option, .v_scale = a.v_cache.option}, context);
  };
}

TEST(AppendKv, MatchesTheReference) {
  for_cases(150, [](Case& c) {
    const Appending a = draw_appending(c);
    expect_appended(c, a, exactly(a.k), appending(a));
  });
}

TEST(AppendKv, TakesTransposedTokens) {
  for_cases(12, [](Case& c) {
    const int64_t tokens = c.integer(30, 100);
    const int64_t heads = c.extent(3);
    const int64_t features = c.pick({24, 64, 70});
    const auto [k_type, v_type] = draw_cache_types(c, bf16);
    const Shape order = c.permutation(7 * 16);
    const Appending a{.k = c.input("k transposed", bf16, {heads, features, tokens}).permuted({2, 0, 1}),
                      .v = c.input("v transposed", bf16, {features, heads, tokens}).permuted({2, 1, 0}),
                      .k_cache = Cache::draw(c, "k_cache", k_type, bf16, {7, 16, heads, features}),
                      .v_cache = Cache::draw(c, "v_cache", v_type, bf16, {7, 16, heads, features}),
                      .slots = c.given("slots", i32, {tokens}, {order.begin(), order.begin() + tokens})};
    expect_appended(c, a, exactly(a.k), appending(a));
  });
}

TEST(RopeAppend, MatchesTheReference) {
  for_cases(200, [](Case& c) {
    const Appending a = draw_appending(c);
    const DType type = a.k.type();
    const Shape shape{a.k.size(0), a.k.size(1) * c.pick({1, 2, 3, 4}), a.k.size(2)};
    const bool in_place = c.chance(0.4);
    const Array q = in_place ? c.in_out("q and out", type, shape) : c.input("q", type, shape);
    const Array out = in_place ? q : c.output("out", type, shape);
    const bool interleaved = c.note("interleaved", c.chance(0.4));
    const RopeFrequencies frequencies = draw_frequencies(c, shape[2]);
    const Array positions = draw_positions(c, frequencies, {shape[0]}, type);
    const Angles angles = exact_angles(frequencies, positions, {shape[0]}, type);
    const Expected queries = rotated(q, angles, interleaved);
    expect_appended(c, a, rotated(a.k, angles, interleaved), [&](const Context& context) {
      rope_append(q.in(), a.k.in(), a.v.in(), frequencies, positions.in(), a.k_cache.array.out(),
                  a.v_cache.array.out(), a.slots.in(), out.out(),
                  {.interleaved = interleaved, .k_scale = a.k_cache.option, .v_scale = a.v_cache.option},
                  context);
    });
    c.expect_within(out, queries);
  });
}

Appending small_example(Case& c) {
  const Array tokens = c.given("tokens", f32, {3, 1, 1}, {1, 2, 3});
  return {.k = tokens,
          .v = tokens,
          .k_cache = {c.in_out("k_cache", f32, {2, 2, 1, 1}, Values(4, 9))},
          .v_cache = {c.in_out("v_cache", f32, {2, 2, 1, 1}, Values(4, 9))},
          .slots = c.given("slots", i32, {3}, {2, -1, 0})};
}

TEST(AppendKv, SkipsPadding) {
  Case c;
  const Appending a = small_example(c);
  c.run(appending(a));
  c.expect(a.k_cache.array, {3, 9, 1, 9});
  c.expect(a.v_cache.array, {3, 9, 1, 9});
}

TEST(AppendKv, RefusesBadArguments) {
  Case c;
  const Appending sound = small_example(c);
  const auto with = [&](auto member, const auto& value) {
    Appending changed = sound;
    changed.*member = value;
    return appending(changed);
  };
  c.expect_refusal("append_kv: slots ", with(&Appending::slots, sound.slots.slice(0, 0, 2)));
  if (on_cpu())
    c.expect_refusal("append_kv: slots ", with(&Appending::slots, c.given("slots", i32, {3}, {0, 4, 1})));
  c.expect_refusal("append_kv: v ", with(&Appending::v, sound.v.slice(0, 0, 2)));
  c.expect_refusal("append_kv: k_cache ", with(&Appending::v_cache, sound.k_cache));
  c.expect_refusal("append_kv: k_scale ", with(&Appending::k_cache, Cache{sound.k_cache.array, 2, 2.0}));
  c.expect_refusal<TypeError>("append_kv: k_cache ",
                              with(&Appending::k_cache, Cache{c.output("k_cache", f16, {2, 2, 1, 1})}));
}

/// (tokens, heads, features) that lie dense, shifted off 16 bytes, or with the tokens innermost.
Array draw_view(Case& c, const std::string& name, DType type, int64_t tokens, int64_t heads, int64_t features) {
  const int64_t columns = heads * features;
  const int kind = c.note(name + ": 0 dense, 1 shifted, 2 transposed", c.pick({0, 1, 2}));
  const Array flat = c.in_out(name, type, {tokens * (columns + (kind == 1 ? 8 : 0))});
  const Array matrix = kind == 0   ? flat.split_into({tokens, columns})
                       : kind == 1 ? flat.split_into({tokens, columns + 8}).slice(1, c.integer(1, 7), columns)
                                   : flat.split_into({columns, tokens}).permuted({1, 0});
  return matrix.split_into({tokens, heads, features});
}

TEST(RopeAppend, TakesLargeOddShiftedAndTransposedViews) {
  for_cases(12, [](Case& c) {
    const DType type = c.pick(kFloats);
    const int64_t features = c.pick({24, 37, 128, 1027});
    const int64_t heads = c.pick({1, 3});
    const int64_t tokens = (target().traits.emulated ? 8000 : 500000) / (heads * features) + c.integer(1, 9);
    const Shape cache_shape{tokens / 16 + 1, 16, heads, features};
    const Shape order = c.permutation(cache_shape[0] * 16);
    const auto [k_type, v_type] = draw_cache_types(c, type);
    const Appending a{.k = draw_view(c, "k", type, tokens, heads, features),
                      .v = draw_view(c, "v", type, tokens, heads, features),
                      .k_cache = Cache::draw(c, "k_cache", k_type, type, cache_shape),
                      .v_cache = Cache::draw(c, "v_cache", v_type, type, cache_shape),
                      .slots = c.given("slots", i64, {tokens}, Values(order.begin(), order.begin() + tokens))};
    const Array q = draw_view(c, "q", type, tokens, heads, features);
    const Array out = c.chance(0.3) ? q : draw_view(c, "out", type, tokens, heads, features);
    const RopeFrequencies frequencies(static_cast<int>(std::min<int64_t>(128, features / 4 * 4)));
    const Array positions = draw_positions(c, frequencies, {tokens}, type);
    const Angles angles = exact_angles(frequencies, positions, {tokens}, type);
    const Expected queries = rotated(q, angles, false);
    expect_appended(c, a, rotated(a.k, angles, false), [&](const Context& context) {
      rope_append(q.in(), a.k.in(), a.v.in(), frequencies, positions.in(), a.k_cache.array.out(),
                  a.v_cache.array.out(), a.slots.in(), out.out(),
                  {.k_scale = a.k_cache.option, .v_scale = a.v_cache.option}, context);
    });
    c.expect_within(out, queries);
  });
}

}  // namespace
}  // namespace eaves::test
