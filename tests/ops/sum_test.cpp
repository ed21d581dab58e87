#include "support/case.h"
#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

TEST(Add, RoundsCorrectly) {
  for_cases(300, [](Case& c) {
    const DType type = c.pick(kAnyFloats);
    const Shape shape = c.shape(c.rank());
    const bool in_place = c.chance(0.25);
    const Array a = in_place ? c.in_out("a and out", type, shape) : c.input("a", type, shape);
    const Array b = c.input("b", type, c.chance(0.35) ? c.shrunk(shape) : shape);
    const Array out = in_place ? a : c.output("out", type, shape);
    if (c.chance(0.2)) c.fill_bits(a);
    const bool swapped = c.note("swapped", c.chance(0.5));
    Values sums = a.values();
    const Values terms = b.broadcast_to(shape).values();
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += terms[i];
    c.run([&](const Context& context) {
      add((swapped ? b : a).in(), (swapped ? a : b).in(), out.out(), context);
    });
    c.expect(out, sums);
  });
}

TEST(Add, RepeatsAnOddRowOverALargeMatrix) {
  for (const auto& [type, columns] : {std::pair{f32, 3}, {bf16, 12}, {e4m3, 7}, {f64, 5}, {f16, 101}}) {
    Case c;
    const Shape shape{std::max<int64_t>(target().traits.max_elements, 80'000) / columns | 1, columns};
    const Array a = c.input("a", type, shape);
    const Array b = c.input("b", type, {columns});
    const Array out = c.output("out", type, shape);
    const bool swapped = columns % 3 == 0;
    Values sums = a.values();
    const Values terms = b.values();
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += terms[i % terms.size()];
    c.run([&](const Context& context) {
      add((swapped ? b : a).in(), (swapped ? a : b).in(), out.out(), context);
    });
    c.expect(out, sums);
  }
}

TEST(Add, BroadcastsBothSides) {
  Case c;
  const Array a = c.given("a", f32, {2, 1}, {10, 20});
  const Array b = c.given("b", f32, {3}, {1, 2, 3});
  const Array out = c.output("out", f32, {2, 3});
  c.run([&](const Context& context) { add(a.in(), b.in(), out.out(), context); });
  c.expect(out, {11, 12, 13, 21, 22, 23});
}

TEST(Add, KeepsTheTail) {
  Case c;
  const Array ones = c.given("ones", f32, {2, 6}, Values(12, 1));
  const Array out = c.output("out", f32, {2, 6});
  c.run([&](const Context& context) { add(ones.in(), ones.in(), out.out(), context); });
  c.expect(out, Values(12, 2));
}

TEST(Add, TakesMisalignedViews) {
  Case c;
  const Array b = c.given("b", bf16, {18}, counting(18));
  const Array out = c.output("out", bf16, {16});
  c.run(
      [&](const Context& context) { add(b.slice(0, 1, 16).in(), b.slice(0, 2, 16).in(), out.out(), context); });
  c.expect(out, {3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31, 33});
}

TEST(Add, TakesInterleavedViewsOfOneBuffer) {
  Case c;
  const Array all = c.in_out("all", f32, {6}, counting(6));
  const Array even = all.slice(0, 0, 3, 2);
  c.run([&](const Context& context) { add(even.in(), even.in(), all.slice(0, 1, 3, 2).out(), context); });
  c.expect(all, {0, 0, 2, 4, 4, 8});
}

TEST(Add, RefusesBadArguments) {
  Case c;
  const Array a = c.in_out("a", f32, {4, 4});
  const Array out = c.output("out", f32, {4, 4});
  const auto adding = [](const Array& left, const Array& right, const Array& result) -> Work {
    return [=](const Context& context) { add(left.in(), right.in(), result.out(), context); };
  };
  c.expect_refusal<TypeError>("add: b ", adding(a, c.input("b", f16, {4, 4}), out));
  c.expect_refusal<TypeError>("add: a ", adding(c.input("a", i32, {4, 4}), a, out));
  c.expect_refusal("add: b ", adding(a, a.slice(1, 0, 3), out));
  c.expect_refusal("add: out ", adding(a, a, out.slice(0, 0, 3)));
  c.expect_refusal("add: out ", adding(a, a, a.permuted({1, 0})));
  c.expect_refusal("add: out ", adding(a, a.select(0, 0), a));
  c.expect_refusal("add: out ", adding(a, a, out.select(0, 0).broadcast_to({4, 4})));
  c.expect_refusal("add: b ", [&](const Context& context) {
    add(a.in(), View(a.in().data(), f32, {4, 4}, Device::cuda(5)), out.out(), context);
  });
}

TEST(ColumnSum, MatchesTheReference) {
  for_cases(300, [](Case& c) {
    const DType type = c.pick(kAnyFloats);
    const Array x = c.input("x", type, c.shape(c.rank(c.chance(0.9) ? 2 : 1)));
    const int64_t columns = x.size(-1);
    const bool accumulate = c.note("accumulate", c.chance(0.3));
    const DType out_type = c.pick({type, compute_type(type), c.pick(kAnyFloats)});
    const Array out = accumulate ? c.in_out("out", out_type, {columns}) : c.output("out", out_type, {columns});
    const double error = sum_error(c, compute_type(type, out_type), {x});
    const Values terms = x.values();
    const Values before = out.values();
    std::vector<Sum> sums(columns);
    for (int64_t row = 0; row < x.size(); row += columns) {
      for (int64_t column = 0; column < columns; ++column) sums[column].add(terms[row + column]);
    }
    Expected expected(columns);
    for (int64_t column = 0; column < columns; ++column) {
      const double start = accumulate ? before[column] : 0;
      expected.values[column] = start + sums[column].value();
      expected.slack[column] = error * sums[column].magnitude();
      if (accumulate) expected.slack[column] += epsilon(compute_type(type)) * std::abs(expected.values[column]);
    }
    c.run([&](const Context& context) { column_sum(x.in(), out.out(), {.accumulate = accumulate}, context); });
    c.expect_within(out, expected);
  });
}

void expect_column_sums(Case& c, const Array& x, const Values& sums) {
  const Array out = c.output("out", x.type(), {x.size(-1)});
  c.run([&](const Context& context) { column_sum(x.in(), out.out(), {}, context); });
  c.expect(out, sums);
}

TEST(ColumnSum, TakesRepeatedRowsAndNoRows) {
  Case c;
  expect_column_sums(c, c.given("x", f32, {3}, {1, 2, 3}).broadcast_to({2, 3}), {2, 4, 6});
  expect_column_sums(c, c.input("x", f32, {0, 3}), {0, 0, 0});
}

TEST(ColumnSum, AccumulatesWiderThanTheData) {
  Case c;
  expect_column_sums(c, c.given("x", f16, {3000, 2}, Values(6000, 1)), {3000, 3000});
}

TEST(ColumnSum, RefusesBadArguments) {
  Case c;
  const Array x = c.in_out("x", f32, {4, 3});
  const auto summing = [](const Array& terms, const Array& result) -> Work {
    return [=](const Context& context) { column_sum(terms.in(), result.out(), {}, context); };
  };
  c.expect_refusal("column_sum: out ", summing(x, c.output("out", f32, {4})));
  c.expect_refusal("column_sum: out ", summing(x, x.select(0, 1)));
  c.expect_refusal("column_sum: x ", summing(c.input("x", f32, {}), x.select(0, 1)));
  c.expect_refusal<TypeError>("column_sum: out ", summing(x, c.output("out", i32, {3})));
}

}  // namespace
}  // namespace eaves::test
