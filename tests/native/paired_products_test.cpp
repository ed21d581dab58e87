// matmul_softmax on the shapes that take the product of bf16 pairs, where the CPU has it.

#include <cmath>

#include "support/case.h"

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

}  // namespace
}  // namespace eaves::test
