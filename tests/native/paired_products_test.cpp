// matmul_softmax and linear on the shapes that take the product of bf16 pairs, where the CPU has it.

#include <cmath>

#include "support/weights.h"

namespace eaves::test {
namespace {

using enum DType;

/// Each row's scores are 0 and `score`.
void expect_scores(const Values& a_row, const Values& b_column, double scale, double score) {
  constexpr int64_t kRows = 13;
  const auto terms = std::ssize(a_row);
  Case c;
  const Array a = c.given("a", bf16, {terms}, a_row).broadcast_to({kRows, terms});
  Values columns(terms, 0);
  columns.insert(columns.end(), b_column.begin(), b_column.end());
  const Array b = c.given("b transposed", bf16, {2, terms}, columns).permuted({1, 0});
  const Array out = c.output("out", bf16, {kRows, 2});
  c.run([&](const Context&) { matmul_softmax(a.in(), b.in(), out.out(), {.scale = scale}); });
  c.expect(out.select(1, 1), Values(kRows, 1 / (1 + std::exp(-score))), 1e-6);
}

TEST(PairedProducts, KeepSubnormalsThatShow) {
  if (!on_cpu()) GTEST_SKIP() << "needs the CPU";
  expect_scores({0x1p-127, 0}, {0x1p127, 0}, 1, 1);
  expect_scores({0, 0x1p127}, {0, 0x1p-127}, 1, 1);
  expect_scores({0x1p-127, 0}, {1, 0}, 0x1p127, 1);
  expect_scores({0x1p-64, 0}, {0x1p-63, 0}, 0x1p127, 1);
}

TEST(PairedProducts, TakeAnyDepth) {
  if (!on_cpu()) GTEST_SKIP() << "needs the CPU";
  for (const int64_t terms : {2, 130, 1026, 40'002}) {
    Values ends(terms, 0);
    ends.front() = 0.5;
    ends.back() = 1;
    expect_scores(Values(terms, 1), ends, 1, 1.5);
  }
}

/// The last row of x and of the weight hold these, and the others 1 and then zeros.
void expect_linear(double term, double factor) {
  constexpr int64_t kRows = 7;
  constexpr int64_t kOutputs = 45;
  const auto matrix = [](int64_t rows, double last) {
    Values values(rows * 64);
    for (int64_t row = 0; row < rows; ++row) values[row * 64] = row + 1 < rows ? 1 : last;
    return values;
  };
  Case c;
  const Array x = c.given("x", bf16, {kRows, 64}, matrix(kRows, term));
  const Array weight = c.given("weight", bf16, {kOutputs, 64}, matrix(kOutputs, factor));
  const Array out = c.output("out", f32, {kRows, kOutputs});
  c.run([&](const Context&) { linear(x.in(), weight.in(), out.out()); });
  Values expected;
  for (int64_t i = 0; i < kRows * kOutputs; ++i)
    expected.push_back((i / kOutputs + 1 < kRows ? 1 : term) * (i % kOutputs + 1 < kOutputs ? 1 : factor));
  c.expect(out, expected);
}

TEST(PairedProducts, KeepTheRangeOfLinear) {
  if (!on_cpu()) GTEST_SKIP() << "needs the CPU";
  expect_linear(0x1p-133, 0x1p127);
  expect_linear(0x1p100, 0x1p-133);
  expect_linear(0x1p127, 0x1p-133);
  expect_linear(0x1p-89, 0x1p-60);
  expect_linear(kInf, 0x1p-133);
  expect_linear(0, 0);
}

/// Times a multiple of the identity, every byte must come back as its codes.
TEST(PairedProducts, ReadEveryCode) {
  if (!on_cpu()) GTEST_SKIP() << "needs the CPU";
  constexpr int64_t kSize = 256;
  for (const SmallFormat& format : {SmallFormat{Code::e4m3, {1, 128}},
                                    {Code::e2m1, {1, 16}},
                                    {Code::uint4, {1, 64}},
                                    {Code::uint4, {1, 128}, f32, true}}) {
    for (const double size : {0x1p-133, 1.0, 0x1p110}) {
      Case c;
      const AnyWeight weight(c, format, {3, kSize});
      Bytes bytes(weight.stored().size());
      for (std::size_t i = 0; i < bytes.size(); ++i)
        bytes[i] = std::byte(format.code == Code::e4m3 && i % 128 == 127 ? 0 : i);
      weight.stored().assign_bits(bytes);
      weight.scales().fill(size < 1 ? 0x1p30 : 0x1p-4);
      Values identity(kSize * kSize);
      for (int64_t i = 0; i < kSize; ++i) identity[i * (kSize + 1)] = size;
      const Array x = c.given("x", bf16, {kSize, kSize}, identity);
      const Array out = c.output("out", f32, {kSize, 3});
      c.run([&](const Context&) { linear(x.in(), weight.quantized(), out.out()); });
      Values expected = weight.values();
      for (double& value : expected) value *= size;
      c.expect(out.permuted({1, 0}), expected, 2 * epsilon(f32));
    }
  }
}

}  // namespace
}  // namespace eaves::test
