#include "support/attention.h"

#include <algorithm>

#include "support/scores.h"
#include "support/sums.h"

namespace eaves::test {
namespace {

/// The slots that each query attends to, but for the padding.
std::vector<Shape> attended_slots(const Attention& a) {
  const int64_t page_size = a.k.array.size(1);
  const int64_t capacity = page_size * (a.page_table ? a.page_table->size(1) : 1);
  const Values lengths = a.lengths.values();
  const Values offsets = a.query_offsets ? a.query_offsets->values() : counting(std::ssize(lengths) + 1);
  std::vector<Shape> slots;
  for (int64_t b = 0; b < std::ssize(lengths); ++b) {
    const Values pages = a.page_table ? a.page_table->select(0, b).values() : Values{static_cast<double>(b)};
    const int64_t length = std::clamp<int64_t>(std::llround(lengths[b]), 0, capacity);
    for (int64_t end = length + 1 - std::llround(offsets[b + 1] - offsets[b]); end <= length; ++end) {
      Shape& seen = slots.emplace_back();
      for (int64_t token = std::max<int64_t>(0, end - a.window.value_or(end)); token < end; ++token)
        seen.push_back(std::llround(pages[token / page_size]) * page_size + token % page_size);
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

}  // namespace

Work attending(const Attention& a) {
  return [=](const Context& context) {
    decode_attention(a.q.in(), a.k.array.in(), a.v.array.in(), a.lengths.in(), a.out.out(), a.lse.out(),
                     {.page_table = in(a.page_table),
                      .window = a.window,
                      .scale = a.scale,
                      .k_scale = a.k.option,
                      .v_scale = a.v.option,
                      .query_offsets = in(a.query_offsets),
                      .softcap = a.softcap,
                      .sinks = in(a.sinks)},
                     context);
  };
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
  const double underflow = type == DType::f16 ? 0x1p-25 : 0;
  const Values queries = a.q.values();
  const Values keys = a.k.array.values();
  const Values values = a.v.array.values();
  Expected out(a.out.size());
  Expected lse(a.lse.size());
  const Values sinks = a.sinks ? a.sinks->values() : Values{};
  std::ranges::fill(lse.values, -kInf);
  for (int64_t row = 0; row < std::ssize(slots) * query_heads; ++row) {
    const Shape& tokens = slots[row / query_heads];
    const int64_t head = row % query_heads / (query_heads / heads);
    Values scores;
    double error = 0;
    for (const int64_t slot : tokens) {
      const Sum sum =
          Sum::of_products(&queries[row * features], &keys[(slot * heads + head) * features], features);
      const double score = scale * sum.value();
      scores.push_back(a.softcap ? *a.softcap * std::tanh(score / *a.softcap) : score);
      error = std::max(error, 4 * epsilon(a.lse.type()) * std::abs(scale) * sum.magnitude());
    }
    if (a.sinks) scores.push_back(sinks[row % query_heads]);
    const RowTotal total = RowTotal::of(scores);
    lse.values[row] = total.logsumexp();
    lse.slack[row] = error + exp_error(a.lse.type(), std::abs(total.peak));
    std::vector<long double> sums(v_features);
    for (std::size_t t = 0; t < tokens.size(); ++t) {
      const double weight = total.probability(scores[t]);
      const double slack = weight * (2 * lse.slack[row] + narrowing) + underflow / total.total;
      const double* value = values.data() + (tokens[t] * heads + head) * v_features;
      double* slacks = out.slack.data() + row * v_features;
      for (int64_t i = 0; i < v_features; ++i) {
        sums[i] += weight * a.v.scale * value[i];
        slacks[i] += slack * a.v.scale * std::abs(value[i]);
      }
    }
    std::ranges::copy(sums, out.values.begin() + row * v_features);
  }
  c.run(attending(a));
  c.expect_within(a.out, out);
  c.expect_within(a.lse, lse);
}

}  // namespace eaves::test
