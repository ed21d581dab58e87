// gemv and column_sum on the shapes that have kernels of their own, which random shapes seldom all reach.

#include <algorithm>

#include "support/case.h"
#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

const Values kSmallIntegers{-2, -1, 0, 1, 2};

/// Sums of small integers are exact, so a lost or repeated term shows.
Values exact_products(const Array& a, const Values& x) {
  const Values terms = a.values();
  Values sums(a.size(0));
  for (int64_t i = 0; i < a.size(0); ++i)
    sums[i] = Sum::of_products(&terms[i * a.size(1)], x.data(), a.size(1)).value();
  return sums;
}

void expect_exact_gemv(DType type, DType vector, const Shape& shape, int64_t pitch, int64_t x_step = 1) {
  Case c;
  const Array a = c.input("a", type, {shape[0], pitch}).slice(1, 0, shape[1]);
  const Array x = c.input("x", vector, {shape[1] * x_step}).slice(0, 0, shape[1], x_step);
  const Array out = c.output("out", compute_type(type), {shape[0]});
  c.fill_from(a, kSmallIntegers);
  c.fill_from(x, kSmallIntegers);
  c.run([&](const Context& context) { gemv(a.in(), x.in(), out.out(), {}, context); });
  c.expect(out, exact_products(a, x.values()));
}

TEST(Gemv, TakesEveryPairOfTypesOnShortAndLongRows) {
  for (const DType type : kAnyFloats) {
    for (const DType vector : kAnyFloats) {
      const bool widens = size_of(type) == 1 && size_of(vector) == 2;
      if (vector != type && vector != compute_type(type) && !widens) continue;
      for (const int64_t packs : {5, 200}) {
        const int64_t columns = packs * 16 / size_of(type);
        expect_exact_gemv(type, vector, {5, columns}, columns + 16);
        expect_exact_gemv(type, vector, {5, columns}, columns + 1);
        expect_exact_gemv(type, vector, {5, columns}, columns + 16, 2);
      }
    }
  }
}

TEST(Gemv, TakesShortRowsThatLieEndToEnd) {
  for (const DType type : kAnyFloats) {
    for (const int64_t columns : {3, 23, 47, 87, 157})
      expect_exact_gemv(type, type, {40000 / columns, columns}, columns);
  }
}

TEST(ColumnSum, TakesFewRowsAtAnyAlignment) {
  for_cases(150, [](Case& c) {
    const DType type = c.pick(kAnyFloats);
    const int64_t rows = c.chance(0.7) ? c.integer(2, 9) : c.integer(10, 70);
    const int64_t columns = c.extent_near(c.budget() / rows + 40);
    const Array x = c.input("x", type, {rows, columns});
    const bool accumulate = c.note("accumulate", c.chance(0.4));
    const int64_t shift = c.note("out is shifted by", c.integer(0, 17));
    const DType out_type = c.pick({type, compute_type(type), c.pick(kAnyFloats)});
    const Array out = c.in_out("out", out_type, {shift + columns}).slice(0, shift, columns);
    c.fill_from(x, kSmallIntegers);
    c.fill_from(out, accumulate ? kSmallIntegers : Values{kNan});
    Values sums = exact_products(x.permuted({1, 0}), Values(rows, 1));
    if (accumulate) std::ranges::transform(sums, out.values(), sums.begin(), std::plus());
    c.run([&](const Context& context) { column_sum(x.in(), out.out(), {.accumulate = accumulate}, context); });
    c.expect(out, sums);
  });
}

TEST(Gemv, TakesFewColumnsOfATransposedMatrix) {
  for_cases(100, [](Case& c) {
    const DType type = c.pick(kAnyFloats);
    const DType compute = compute_type(type);
    const int64_t columns = c.integer(1, 12);
    const int64_t rows = c.extent_near(c.budget() / columns + 40);
    const Array a = c.input("a transposed", type, {columns, rows}).permuted({1, 0});
    const Array x = c.input("x", c.pick({type, compute}), {columns});
    const Array row_scale = c.input("row_scale", compute, {rows});
    const Array out = c.in_out("out", c.pick({type, compute}), {rows});
    for (const Array& array : {a, x, row_scale, out}) c.fill_from(array, kSmallIntegers);
    Values results = exact_products(a, x.values());
    const Values scales = row_scale.values();
    const Values before = out.values();
    for (int64_t i = 0; i < rows; ++i) results[i] = 0.5 * scales[i] * results[i] - 3 * before[i];
    const GemvOptions options{.alpha = c.scalar("alpha", compute, 0.5),
                              .beta = c.scalar("beta", compute, -3),
                              .row_scale = row_scale.in()};
    c.run([&](const Context& context) { gemv(a.in(), x.in(), out.out(), options, context); });
    c.expect(out, results);
  });
}

}  // namespace
}  // namespace eaves::test
