// Sums of very many equal terms, in which a running total's rounding errors all fall the same way.

#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

constexpr double kTenth = 0.1F;
constexpr double kError = 2 * kSumEpsilons * 0x1p-23;

/// The arrays are broadcast, so they take no memory.
class LongSums : public testing::Test, public Case {
 protected:
  void SetUp() override {
    if (!on_cpu()) GTEST_SKIP() << "needs the CPU";
  }

  Array constant(double value, const Shape& shape) {
    return given("constant", f32, {}, {value}).broadcast_to(shape);
  }

  void expect_all(const Array& array, double value, double error = kError) {
    expect(array, Values(array.size(), value), error * std::abs(value));
  }
};

TEST_F(LongSums, MergeAttentionOfManyParts) {
  for (const int64_t parts : {65, 1000, 1 << 20}) {
    const Array values = constant(kTenth, {parts, 3});
    const Array lse = constant(0, {parts});
    const Array out = output("out", f32, {3});
    const Array out_lse = output("lse", f32, {});
    run([&](const Context&) { merge_attention(values.in(), lse.in(), out.out(), out_lse.out()); });
    expect_all(out, kTenth);
    expect_all(out_lse, std::log(parts));
  }
}

TEST_F(LongSums, MergeAttentionKeepsLightParts) {
  constexpr int64_t kParts = 1 << 18;
  const Array values = constant(1, {kParts, 1});
  const Array lse = given("lse", f32, {kParts}, Values(kParts, -18));
  lse.select(0, 0).fill(0);
  const Array out = output("out", f32, {1});
  const Array out_lse = output("lse", f32, {});
  run([&](const Context&) { merge_attention(values.in(), lse.in(), out.out(), out_lse.out()); });
  expect_all(out, 1);
  expect(out_lse, {std::log1p((kParts - 1) * std::exp(-18))}, kError);
}

TEST_F(LongSums, SoftmaxKeepsLightScores) {
  for (const int64_t columns : {1 << 15, 1 << 20}) {
    const Array x = given("x", f32, {columns}, Values(columns, -17));
    x.select(0, 0).fill(0);
    const Array out = output("out", f32, {});
    run([&](const Context&) { logsumexp(x.in(), out.out()); });
    // The total of 1 meets up to 256 terms and then 32 chains of them, and each sum may lose half a place.
    expect(out, {std::log1p(static_cast<double>(columns - 1) * std::exp(-17))}, 288 * 0x1p-24);
  }
}

TEST_F(LongSums, SoftmaxBackwardOfEqualTerms) {
  constexpr int64_t kColumns = 1 << 15;
  const Array y = given("y", f32, {kColumns}, Values(kColumns, 1.0 / kColumns));
  const Array dy = given("dy", f32, {kColumns}, Values(kColumns, kTenth));
  const Array out = output("out", f32, {kColumns});
  run([&](const Context&) { softmax_backward(y.in(), dy.in(), out.out()); });
  expect(out, Values(kColumns, 0), kError * kTenth / kColumns);
}

TEST_F(LongSums, FinalizeOfManyTiles) {
  constexpr int64_t kTiles = 1 << 26;
  const Array peak = constant(0, {kTiles, 1});
  const Array total = constant(kTenth, {kTiles, 1});
  const Array out_peak = output("peak", f32, {1});
  const Array inverse = output("inverse", f32, {1});
  run([&](const Context&) { softmax_finalize(peak.in(), total.in(), out_peak.out(), inverse.out()); });
  expect_all(inverse, 1 / (kTenth * kTiles));
}

TEST_F(LongSums, ColumnSumOfShortRuns) {
  constexpr int64_t kRuns = 1 << 20;
  const Array rows = given("x", f32, {kRuns + 2}, Values(kRuns + 2, kTenth));
  // Runs of two rows, which the axis outside them does not continue.
  const View x(rows.in().data(), f32, {kRuns / 4, 2, 1}, {4, 1, 1});
  const Array out = output("out", f32, {1});
  run([&](const Context&) { column_sum(x, out.out()); });
  expect_all(out, kTenth * kRuns / 2);
}

TEST_F(LongSums, GemvOfManyTerms) {
  constexpr int64_t kTerms = 1 << 25;
  const Array a = given("a", f32, {2, 1}, {kTenth, kTenth}).broadcast_to({2, kTerms});
  const Array x = constant(1, {kTerms});
  const Array out = output("out", f32, {2});
  run([&](const Context&) { gemv(a.in(), x.in(), out.out()); });
  expect_all(out, kTenth * kTerms);
}

TEST_F(LongSums, MatmulSoftmaxOfManyTerms) {
  for (const int64_t terms : {8193, 5 * 8192 + 7, 1 << 20}) {
    // A row's two scores are 0 and about its number, from 1.
    const double term = static_cast<float>(1.1 / static_cast<double>(terms));
    const Array a = given("a", f32, {2, 1}, {1, 2}).broadcast_to({2, terms});
    const Array b = given("b", f32, {2}, {0, term}).broadcast_to({terms, 2});
    const Array out = output("out", f32, {2, 2});
    run([&](const Context&) { matmul_softmax(a.in(), b.in(), out.out()); });
    const double first = 1 / (1 + std::exp(term * static_cast<double>(terms)));
    const double second = 1 / (1 + std::exp(2 * term * static_cast<double>(terms)));
    expect(out, {first, 1 - first, second, 1 - second}, kError);
  }
}

TEST_F(LongSums, AttentionOverManyTokens) {
  constexpr int64_t kTokens = 1 << 23;
  const Array q = constant(0, {1, 1, 1});
  const Array cache = constant(kTenth, {1, kTokens, 1, 1});
  const Array lengths = given("lengths", i64, {1}, {kTokens});
  const Array out = output("out", f32, {1, 1, 1});
  const Array lse = output("lse", f32, {1, 1});
  run([&](const Context&) {
    decode_attention(q.in(), cache.in(), cache.in(), lengths.in(), out.out(), lse.out());
  });
  // A segment's running sum has up to 2048 terms.
  expect_all(out, kTenth, 3e-5);
  expect_all(lse, std::log(kTokens));
}

}  // namespace
}  // namespace eaves::test
