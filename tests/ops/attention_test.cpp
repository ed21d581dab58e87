#include "support/attention.h"

#include <algorithm>
#include <map>

namespace eaves::test {
namespace {

using enum DType;

/// Entries past a sequence's length are wild.
Array draw_page_table(Case& c, const Values& lengths, int64_t entries, int64_t page_size) {
  const Shape order = c.permutation(std::ssize(lengths) * entries);
  Values table(order.begin(), order.end());
  for (int64_t i = 0; i < std::ssize(table); ++i) {
    if (static_cast<double>(i % entries * page_size) >= lengths[i / entries]) table[i] = c.pick({-1.0, 1e9});
  }
  return c.given("page_table", c.pick(kIndices), {std::ssize(lengths), entries}, table);
}

void draw_options(Case& c, Attention& a, int64_t longest) {
  const DType type = a.q.type();
  if (c.chance(0.3)) a.window = c.note("window", c.extent(2 * longest));
  if (c.chance(0.4)) a.scale = c.note("scale", c.pick({0.03125, 1.0, -0.25}));
  if (c.chance(0.25)) a.softcap = c.note("softcap", c.pick({0.5, 30.0, 1e30}));
  if (c.chance(0.3)) a.sinks = c.input("sinks", c.pick({type, compute_type(type)}), {a.q.size(1)});
}

TEST(DecodeAttention, MatchesTheReference) {
  for_cases(200, [](Case& c) {
    const DType type = c.pick({f16, bf16, bf16, f32, f64});
    const auto draw_features = [&] {
      return c.chance(0.75) ? c.pick({32, 64, 64, 80, 96, 128, 128, 192, 256}) : c.extent(600);
    };
    const int64_t features = draw_features();
    const int64_t v_features = c.chance(0.8) ? features : draw_features();
    const int64_t sequences = c.pick({1, 1, 2, 3, 7});
    const int64_t heads = c.pick({1, 1, 2, 3});
    const int64_t group = c.pick({1, 1, 2, 3, 4, 4, 7, 8, 16, 20});
    const bool several = c.chance(0.4);
    Values offsets{0};
    while (std::ssize(offsets) <= sequences)
      offsets.push_back(offsets.back() +
                        (several ? c.pick({0, 1, 1, 2, 3, 5, 80 / static_cast<int>(group)}) : 1));
    const int64_t queries = std::llround(offsets.back()) + (several ? c.pick({0, 0, 1, 9}) : 0);
    const int64_t token_cost =
        std::max(sequences, queries) * heads * std::max(features, v_features) * (group + 3) / 4;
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
        .q = c.input("q", type, {queries, heads * group, features}),
        .k = Cache::draw(c, "k_cache", k_type, type, {sequences * entries, page_size, heads, features}),
        .v = Cache::draw(c, "v_cache", v_type, type, {sequences * entries, page_size, heads, v_features}),
        .lengths = c.given("lengths", c.pick(kIndices), {sequences}, c.note("lengths", lengths)),
        .out = c.output("out", type, {queries, heads * group, v_features}),
        .lse = c.output("lse", compute_type(type), {queries, heads * group})};
    if (paged) a.page_table = draw_page_table(c, lengths, entries, page_size);
    if (several)
      a.query_offsets = c.given("query_offsets", c.pick(kIndices), {sequences + 1}, c.note("offsets", offsets));
    draw_options(c, a, longest);
    expect_attention(c, a);
  });
}

/// Sequences whose pages are drawn from a small pool, so that they can be long, and their newest queries.
class Conversation {
 public:
  explicit Conversation(Case& c) : c_(c), pool_(draw_pool(c)) {
    const bool huge = !target().traits.emulated && c.chance(0.2);
    const int64_t longest = c.note("longest", huge ? 40000 : c.pick({70, 200, 200, 400, 400, 1100, 2300}));
    for (int sequence = 0; sequence < kSequences; ++sequence) {
      lengths_.push_back(sequence == 0 ? c.integer(longest * 9 / 10, longest) : c.extent(longest));
      Shape& pages = pages_.emplace_back(lengths_.back() / pool_.k.array.size(1) + 1);
      for (int64_t& page : pages) page = c.integer(0, kPages - 1);
    }
    draw_options(c, pool_, longest);
  }

  /// A call for `count` queries of each of these sequences, up to the one that has `later` queries after it.
  struct Request {
    int sequence;
    int64_t later;
    int64_t count;
  };
  static constexpr int kSequences = 3;
  static constexpr int64_t kQueries = 20;

  /// Moves the pages, widens the table and picks new layouts. Each query must repeat its first bits.
  void ask(const std::vector<Request>& requests, bool against_reference = false) {
    Case call(c_);
    static_cast<Draws&>(call) = Draws(c_.integer(0, 1 << 30));
    const Shape places = call.permutation(kPages);
    const auto moved = [&](const std::string& name, const Cache& cache) {
      Cache copy = cache;
      copy.array = call.in_out(name, cache.array.type(), cache.array.shape());
      for (int page = 0; page < kPages; ++page)
        copy.array.select(0, places[page]).assign_bits(cache.array.select(0, page).bits());
      return copy;
    };
    const auto entries = std::ssize(pages_[0]) * call.pick({2, 2, 5}) + 1;
    Shape rows;
    Values offsets{0};
    Values lengths;
    Values table;
    for (const auto& [sequence, later, count] : requests) {
      for (int64_t i = 0; i < count; ++i) rows.push_back((sequence + 1) * kQueries - later - count + i);
      offsets.push_back(static_cast<double>(rows.size()));
      lengths.push_back(static_cast<double>(lengths_[sequence] - later));
      for (const int64_t page : pages_[sequence]) table.push_back(static_cast<double>(places[page]));
      table.resize(lengths.size() * entries, -1);
    }
    const bool single =
        std::ranges::all_of(requests, [](const Request& request) { return request.count == 1; });
    const int64_t queries = std::ssize(rows) + (single ? 0 : call.pick({0, 3}));
    Attention a = pool_;
    a.k = moved("k_cache", pool_.k);
    a.v = moved("v_cache", pool_.v);
    a.q = call.in_out("q", a.q.type(), joined({queries}, without(a.q.shape(), 0)));
    for (int64_t i = 0; i < std::ssize(rows); ++i)
      a.q.select(0, i).assign_bits(pool_.q.select(0, rows[i]).bits());
    a.out = call.output("out", a.q.type(), a.q.shape());
    a.lse = call.output("lse", compute_type(a.q.type()), without(a.q.shape(), 2));
    a.lengths = call.given("lengths", i64, {std::ssize(lengths)}, call.note("lengths", lengths));
    a.page_table = call.given("page_table", i32, {std::ssize(lengths), entries}, table);
    if (!single)
      a.query_offsets = call.given("query_offsets", i32, {std::ssize(offsets)}, call.note("offsets", offsets));
    against_reference ? expect_attention(call, a) : call.run(attending(a));
    for (int64_t i = 0; i < std::ssize(rows) && !call.failed(); ++i) {
      const std::pair bits(a.out.select(0, i).bits(), a.lse.select(0, i).bits());
      if (known_.emplace(rows[i], bits).first->second != bits)
        call.fail("Query " + std::to_string(i) + " changed.");
    }
    if (call.failed()) c_.fail("One of the calls failed.");
  }

 private:
  static constexpr int kPages = 12;

  Attention draw_pool(Case& c) {
    const DType type = c.pick({f16, bf16, bf16, bf16, f32, f64});
    const DType cache = c.pick({type, type, e4m3});
    const int64_t features = c.pick({24, 64, 64, 64, 128, 136});
    const int64_t heads = c.pick({1, 1, 1, 2});
    const Shape shape{kPages, c.pick({5, 16, 16, 100}), heads, features};
    const int64_t group = size_of(type) == 2 ? c.pick({1, 3, 4}) : 1;
    const Array q = store_.in_out("q", type, {kSequences * kQueries, heads * group, features});
    const Cache k{store_.in_out("k_cache", cache, shape)};
    const Cache v{store_.in_out("v_cache", cache, shape)};
    for (const Array& array : {q, k.array, v.array}) c.fill_normal(array, 1);
    return {.q = q, .k = k, .v = v, .lengths = q, .out = q, .lse = q};
  }

  Case& c_;
  Case store_;
  Attention pool_;
  Shape lengths_;
  std::vector<Shape> pages_;
  std::map<int64_t, std::pair<Bytes, Bytes>> known_;
};

TEST(Invariance, DecodeAttention) {
  for_cases(target().traits.emulated ? 12 : 60, [](Case& c) {
    Conversation conversation(c);
    const int64_t prompt = c.pick({6, 6, 20});
    const auto some = [&](int64_t most) {
      const int64_t count = c.integer(1, most);
      return Conversation::Request{static_cast<int>(c.integer(0, 2)), c.integer(0, prompt - count), count};
    };
    conversation.ask({{0, 0, prompt}, {1, 0, prompt}, {2, 0, prompt}});
    conversation.ask({{0, c.integer(0, prompt - 1), 1}}, true);
    conversation.ask({some(1), {0, 0, 1}, some(1)});
    conversation.ask({some(4), {1, 0, 0}, {0, 1, c.integer(2, 5)}});
    // Enough sequences to fill a real GPU, which then divides them otherwise.
    std::vector<Conversation::Request> crowd(target().traits.emulated ? 0 : on_cpu() ? 20 : 300);
    for (auto& request : crowd) request = some(1);
    if (!crowd.empty()) conversation.ask(crowd);
  });
}

TEST(DecodeAttention, FindsTheQueriesOfManySequences) {
  for (const DType type : {bf16, f32}) {
    Case c;
    constexpr int64_t kSequences = 1100;
    Values offsets{0};
    for (int b = 0; b < kSequences; ++b) offsets.push_back(offsets.back() + (b % 157 == 1 ? 19 : 0));
    const int64_t queries = std::llround(offsets.back()) + 18;
    expect_attention(c, {.q = c.input("q", type, {queries, 1, 8}),
                         .k = {c.in_out("k_cache", type, {kSequences, 20, 1, 8})},
                         .v = {c.in_out("v_cache", type, {kSequences, 20, 1, 8})},
                         .lengths = c.given("lengths", i32, {kSequences}, Values(kSequences, 20)),
                         .out = c.output("out", type, {queries, 1, 8}),
                         .lse = c.output("lse", f32, {queries, 1}),
                         .query_offsets = c.given("query_offsets", i32, {kSequences + 1}, offsets)});
  }
}

TEST(DecodeAttention, SharesOutAFewLongSequencesAmongMany) {
  for_cases(6, [](Case& c) {
    const DType type = c.pick({bf16, bf16, f32});
    constexpr int64_t kSequences = 70;
    constexpr int64_t kEntries = 200;
    Values lengths(kSequences, 3);
    Values offsets{0};
    for (double& length : lengths) {
      const bool is_long = c.chance(0.06);
      if (is_long) length = static_cast<double>(c.integer(1000, 16 * kEntries));
      offsets.push_back(offsets.back() + (is_long && type == bf16 ? c.pick({1, 20}) : c.pick({0, 1})));
    }
    const int64_t queries = std::llround(offsets.back());
    const Array pages = c.given("page_table", i32, {1, kEntries}, counting(kEntries));
    expect_attention(c, {.q = c.input("q", type, {queries, 1, 8}),
                         .k = {c.in_out("k_cache", type, {kEntries, 16, 1, 8})},
                         .v = {c.in_out("v_cache", type, {kEntries, 16, 1, 8})},
                         .lengths = c.given("lengths", i32, {kSequences}, c.note("lengths", lengths)),
                         .out = c.output("out", type, {queries, 1, 8}),
                         .lse = c.output("lse", f32, {queries, 1}),
                         .page_table = pages.broadcast_to({kSequences, kEntries}),
                         .query_offsets = c.given("query_offsets", i32, {kSequences + 1}, offsets)});
  });
}

/// One sequence with one feature, whose queries are all 1.
Attention one_feature(Case& c, DType type, int64_t queries, const Values& keys, const Values& values) {
  const Shape cache{1, std::ssize(keys), 1, 1};
  return {.q = c.given("q", type, {queries, 1, 1}, Values(queries, 1)),
          .k = {c.given("k_cache", type, cache, keys)},
          .v = {c.given("v_cache", type, cache, values)},
          .lengths = c.given("lengths", i32, {1}, {static_cast<double>(keys.size())}),
          .out = c.output("out", type, {queries, 1, 1}),
          .lse = c.output("lse", f32, {queries, 1})};
}

TEST(DecodeAttention, CountsASinkOnce) {
  for (const DType type : {f16, f32}) {
    // Keys of -inf part the two that count, so that several blocks or threads take them.
    for (const int tokens : {2, 1500}) {
      Case c;
      Values keys(tokens, -kInf);
      Values values(tokens, 3);
      keys.front() = 0;
      keys.back() = values.front() = 1;
      Attention a = one_feature(c, type, 2, keys, values);
      a.sinks = c.given("sinks", type, {1}, {0.5});
      a.query_offsets = c.given("query_offsets", i32, {2}, {0, 1});
      c.run(attending(a));
      c.expect(a.out, {1.705765, 0}, type == f16 ? 1e-3 : 1e-6);
      c.expect(a.lse, {1.680270, -kInf}, 1e-6);
      a.lengths.fill(0);
      c.run(attending(a));
      c.expect(a.out, {0, 0});
      c.expect(a.lse, {0.5, -kInf});
    }
  }
}

TEST(DecodeAttention, GivesEachQueryItsOwnWindow) {
  for (const DType type : {bf16, f32}) {
    Case c;
    Attention a = one_feature(c, type, 3, Values(5, 0), {1, 2, 4, 8, 16});
    a.query_offsets = c.given("query_offsets", i64, {2}, {0, 3});
    a.window = 2;
    c.run(attending(a));
    c.expect(a.out, {3, 6, 12});
  }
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

TEST(DecodeAttention, RefusesBadOffsetsOrStaysInsideItsArrays) {
  for (const DType type : {bf16, f32}) {
    for (const Values& offsets : {Values{1, 1, 2}, {0, 2, 1}, {0, 1, 3}, {-5, 1e12, -1e12}}) {
      Case c(1);  // a seed that runs once, as two sequences may race for a row
      Attention a = small_example(c, type, {0, 1});
      a.query_offsets = c.given("query_offsets", i64, {3}, c.note("offsets", offsets));
      a.page_table = a.page_table->broadcast_to({2, 300});
      a.lengths.fill(200);
      on_cpu() ? c.expect_refusal("decode_attention: query_offsets ", attending(a)) : c.run(attending(a));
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
  for (const double softcap : {0.0, -1.0, kInf, kNan})
    c.expect_refusal("decode_attention: softcap ", with(&Attention::softcap, softcap));
  c.expect_refusal("decode_attention: sinks ", with(&Attention::sinks, c.input("sinks", f32, {3})));
  c.expect_refusal<TypeError>("decode_attention: sinks ", with(&Attention::sinks, c.input("sinks", bf16, {2})));
  c.expect_refusal("decode_attention: query_offsets ",
                   with(&Attention::query_offsets, sound.lengths.slice(0, 0, 0)));
  c.expect_refusal("decode_attention: lengths ", with(&Attention::query_offsets, sound.lengths));
  c.expect_refusal("decode_attention: lengths ", with(&Attention::lengths, sound.lengths.slice(0, 0, 1)));
  c.expect_refusal("decode_attention: k_cache ", with(&Attention::q, sound.q.slice(2, 0, 32)));
  c.expect_refusal("decode_attention: v_scale ", with(&Attention::v, Cache{sound.v.array, 2, 2.0}));
  c.expect_refusal("decode_attention: out[0] ", with(&Attention::q, sound.out));
  c.expect_refusal<TypeError>("decode_attention: out[1] ", with(&Attention::lse, c.output("lse", f16, {2, 2})));
}

}  // namespace
}  // namespace eaves::test
