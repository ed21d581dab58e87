// The CPU's plans for arrays larger than the random cases reach.

#include <algorithm>
#include <numeric>

#include "support/scores.h"
#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

class CpuPlans : public testing::Test {
 protected:
  void SetUp() override {
    if (!on_cpu()) GTEST_SKIP() << "needs the CPU";
  }
};

/// The output's last axis is followed by a gap of `padding` elements.
void expect_permutation(DType type, const Shape& shape, const Shape& axes, int64_t padding = 0) {
  Case c;
  const Array x = c.input("x", type, shape);
  const Array permuted = x.permuted(axes);
  Shape padded = permuted.shape();
  padded.back() += padding;
  const Array out = c.output("out", type, padded).slice(x.rank() - 1, 0, permuted.size(-1));
  c.run([&](const Context& context) { permute(x.in(), Dims(axes), out.out(), context); });
  c.expect_bits(out, permuted.bits());
}

TEST_F(CpuPlans, LargeTransposesStream) {
  expect_permutation(bytes1, {2111, 4099}, {1, 0});
  expect_permutation(bytes2, {2048, 2070}, {1, 0});
  expect_permutation(bytes4, {60001, 37}, {1, 0});
  expect_permutation(bytes8, {1031, 1029}, {1, 0}, 1);
  expect_permutation(bytes8, {5, 24, 8, 33, 35}, {0, 4, 3, 2, 1});
}

TEST_F(CpuPlans, DenseTilesAreReorderedWhereTheyLie) {
  for (const int64_t channels : {3, 5, 11}) {
    expect_permutation(bytes1, {900'001 / channels, channels}, {1, 0});
    expect_permutation(bytes1, {channels, 900'001 / channels}, {1, 0});
    expect_permutation(bytes2, {20'001, channels, 3}, {0, 2, 1});
  }
  expect_permutation(bytes1, {5, 70'001, 3}, {1, 0, 2});
  expect_permutation(bytes4, {5, 50'001}, {1, 0}, 1);
}

TEST_F(CpuPlans, TinyRowsAreShuffledTogether) {
  for (const DType type : {bytes1, bytes2}) {
    for (const Shape& widths : {Shape{1, 1, 1}, {2, 1}, {1, 4, 2}}) {
      for (const int64_t padding : {0, 1}) {
        Case c;
        constexpr int64_t kRows = 70'001;
        const int64_t columns = std::reduce(widths.begin(), widths.end());
        const Array out = c.output("out", type, {kRows, columns + padding}).slice(1, 0, columns);
        std::vector<Array> pieces;
        std::vector<View> views;
        for (const int64_t width : widths) {
          pieces.push_back(c.input("piece", type, {kRows, width + padding}).slice(1, 0, width));
          views.push_back(pieces.back().in());
        }
        c.run([&](const Context& context) { concat(views, out.out(), {.axis = 1}, context); });
        int64_t start = 0;
        for (const Array& piece : pieces) {
          c.expect_bits(out.slice(1, start, piece.size(1)), piece.bits());
          start += piece.size(1);
        }
      }
    }
  }
}

TEST_F(CpuPlans, GemvReadsBandsAtEveryAlignment) {
  for (const DType type : {f32, f64}) {
    for (const Shape& shape : {Shape{141, 67}, {316, 316}, {777, 402}, {150, 4201}, {523, 528}}) {
      for (const bool transposed : {false, true}) {
        Case c;
        const Array stored = c.input("a", type, shape);
        const Array a = transposed ? stored.permuted({1, 0}) : stored;
        const Array x = c.input("x", type, {a.size(1)});
        const Array out = c.output("out", type, {a.size(0)});
        const Values matrix = a.values();
        const Values vector = x.values();
        Expected expected(out.size());
        for (int64_t row = 0; row < out.size(); ++row) {
          const Sum sum = Sum::of_products(&matrix[row * x.size()], vector.data(), x.size());
          expected.values[row] = sum.value();
          expected.slack[row] = kSumEpsilons * epsilon(type) * sum.magnitude();
        }
        c.run([&](const Context& context) { gemv(a.in(), x.in(), out.out(), {}, context); });
        c.expect_within(out, expected);
      }
    }
  }
}

TEST_F(CpuPlans, LinearSumsTheColumnsOfATransposedWeight) {
  constexpr int64_t kRows = 7;
  constexpr int64_t kOutputs = 1101;
  constexpr int64_t kColumns = 263;
  for (const DType type : {bf16, f32, f64}) {
    Case c;
    const Array x = c.input("x", type, {kRows, kColumns});
    const Array weight = c.input("weight transposed", type, {kColumns, kOutputs}).permuted({1, 0});
    const Array out = c.output("out", compute_type(type), {kRows, kOutputs});
    const Array alone = c.output("alone", out.type(), {kOutputs});
    const Values rows = x.values();
    const Values matrix = weight.values();
    Expected expected(out.size());
    for (int64_t i = 0; i < out.size(); ++i) {
      const Sum sum =
          Sum::of_products(&rows[i / kOutputs * kColumns], &matrix[i % kOutputs * kColumns], kColumns);
      expected.values[i] = sum.value();
      expected.slack[i] = kSumEpsilons * epsilon(out.type()) * sum.magnitude();
    }
    c.run([&](const Context& context) { linear(x.in(), weight.in(), out.out(), {}, context); });
    c.expect_within(out, expected);
    c.run([&](const Context& context) { linear(x.select(0, 5).in(), weight.in(), alone.out(), {}, context); });
    c.expect_bits(alone, out.select(0, 5).bits());
  }
}

/// In a batch a thread keeps a row's exponentials. Alone, the threads share the row and make them twice.
TEST_F(CpuPlans, ALongSoftmaxHasTheSameBitsKeptOrMadeAgain) {
  constexpr int64_t kColumns = 40'003;
  Case c;
  const Array x = c.input("x", f32, {12, kColumns});
  c.fill_normal(x, 20);
  const Array out = c.output("out", f32, x.shape());
  const Array alone = c.output("alone", f32, {kColumns});
  c.run([&](const Context& context) { softmax(x.in(), out.out(), {}, context); });
  c.expect_within(out, softmax_reference(Form::softmax, x.values(), 12, f32, 0));
  c.run([&](const Context& context) { softmax(x.select(0, 5).in(), alone.out(), {}, context); });
  c.expect_bits(alone, out.select(0, 5).bits());
}

TEST_F(CpuPlans, MatmulSoftmaxTakesLongRowsAndDeepProducts) {
  for (const DType type : {bf16, f32, f64}) {
    for (const Shape& sizes : {Shape{1, 3001, 67}, {200, 1301, 9}, {15, 333, 601}}) {
      const int64_t m = sizes[0];
      const int64_t n = sizes[1];
      const int64_t k = sizes[2];
      Case c;
      const Array a = c.input("a", type, {m, k});
      const Array b = c.input("b transposed", type, {n, k});
      const Array out = c.output("out", type, {m, n});
      c.fill_normal(a, 0.25);
      const Values rows = a.values();
      const Values columns = b.values();
      Values scores(out.size());
      double magnitude = 0;
      for (int64_t i = 0; i < out.size(); ++i) {
        const Sum sum = Sum::of_products(&rows[i / n * k], &columns[i % n * k], k);
        scores[i] = sum.value();
        magnitude = std::max(magnitude, sum.magnitude());
      }
      c.run([&](const Context& context) {
        matmul_softmax(a.in(), b.permuted({1, 0}).in(), out.out(), {}, context);
      });
      const DType compute = compute_type(type);
      c.expect_within(out,
                      softmax_reference(Form::softmax, scores, m, compute, 4 * epsilon(compute) * magnitude));
    }
  }
}

}  // namespace
}  // namespace eaves::test
