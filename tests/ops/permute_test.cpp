#include <algorithm>
#include <numeric>

#include "support/case.h"

namespace eaves::test {
namespace {

using enum DType;

void expect_permutation(Case& c, const Shape& shape, const Shape& axes) {
  const Array x = c.input("x", c.pick(kWidths), shape);
  const Array permuted = x.permuted(c.note("axes", axes));
  const Array out = c.output("out", x.type(), permuted.shape());
  Shape named = axes;
  for (int64_t& axis : named) axis -= c.chance(0.2) ? x.rank() : 0;
  c.run([&](const Context& context) { permute(x.in(), Dims(named), out.out(), context); });
  c.expect_bits(out, permuted.bits());
}

TEST(Permute, MovesBits) {
  for_cases(300, [](Case& c) {
    const int rank = c.chance(0.5) ? c.rank() : static_cast<int>(c.integer(3, 6));
    const Shape shape = c.shape(rank);
    expect_permutation(c, shape, c.permutation(rank));
  });
}

TEST(Permute, Transposes) {
  for_cases(250, [](Case& c) {
    const int64_t batches = c.pick({1, 1, 2, 3});
    const int64_t run = c.pick({1, 1, 1, 1, 1, 2, 3, 5});
    const int64_t elements = c.budget() / (batches * run);
    const auto side = static_cast<int64_t>(std::sqrt(elements));
    int64_t rows = c.chance(0.5) ? c.extent_near(side) : c.extent(20);
    int64_t columns = c.extent_near(elements / rows);
    if (c.chance(0.5)) std::swap(rows, columns);
    expect_permutation(c, {batches, rows, columns, run}, {0, 2, 1, 3});
  });
}

TEST(Permute, TransposesBytesUnderEveryAlignment) {
  for (const int64_t rows : {8, 15, 64, 256, 258, 403}) {
    for (const int64_t lack : {0, 1, 8}) {
      Case c;
      const int64_t columns = (target().traits.max_elements / rows & -16) - c.note("lack", lack);
      const Array x = c.input("x", bytes1, {c.note("rows", rows), columns});
      const Array out = c.output("out", bytes1, {columns, rows});
      c.run([&](const Context& context) { permute(x.in(), {1, 0}, out.out(), context); });
      c.expect_bits(out, x.permuted({1, 0}).bits());
    }
  }
}

TEST(Permute, RefusesBadArguments) {
  Case c;
  const Array x = c.in_out("x", f32, {3, 3});
  const Array out = c.output("out", f32, {3, 3});
  const auto permuting = [&](const Shape& axes, const Array& result) -> Work {
    return [=](const Context& context) { permute(x.in(), Dims(axes), result.out(), context); };
  };
  for (const Shape& axes : {Shape{0}, Shape{0, 0}, Shape{1, -1}, Shape{0, 2}, Shape{0, -3}, Shape{0, 1, 2}}) {
    c.expect_refusal("permute: axes ", permuting(axes, out));
  }
  c.expect_refusal("permute: out ", permuting({1, 0}, out.slice(0, 0, 2)));
  c.expect_refusal("permute: out ", permuting({1, 0}, x));
  c.expect_refusal<TypeError>("permute: out ", permuting({1, 0}, c.output("out", f16, {3, 3})));
  EXPECT_THROW(Dims(Shape(kMaxRank + 1, 1)), ValueError);
}

/// A layout as a reshape, a transposition and a reshape, after a batch axis.
struct Recipe {
  std::string name;
  Shape sizes;
  Shape logical;
  Shape view;
  Shape axes;
  Shape result;
  bool fortran_order;
};

Recipe draw_recipe(Case& c) {
  const int kind = static_cast<int>(c.integer(0, 5));
  const bool column = kind % 2 == 1;
  if (kind < 2) {
    const Shape v = c.shape(4, c.budget() / 2);
    return {column ? "0213_column" : "0213_row", {v[1], v[2]}, {v[0] * v[1], v[2] * v[3]}, v, {0, 2, 1, 3},
            {v[0] * v[2], v[3] * v[1]},          column};
  }
  if (kind < 4) {
    const Shape v = c.shape(5, c.budget() / 2);
    return {column ? "02413_column" : "20314_row",
            {v[1], v[2], v[3]},
            {v[0] * v[1], v[2] * v[3] * v[4]},
            v,
            column ? Shape{0, 2, 4, 1, 3} : Shape{2, 0, 3, 1, 4},
            {v[0] * v[2], v[3] * v[4] * v[1]},
            column};
  }
  const Shape v = c.shape(4);
  return {column ? "bmm0321_column" : "bmm0213_row",
          {v[1]},
          {v[0] * v[1], v[2], v[3]},
          v,
          column ? Shape{0, 1, 2, 3} : Shape{0, 2, 1, 3},
          column ? Shape{v[0], v[2] * v[1], v[3]} : Shape{v[0], v[2], v[3] * v[1]},
          false};
}

/// The elements of one matrix or stack in the recipe's order.
Array in_order(const Recipe& recipe, const Array& array) {
  Shape axes(array.rank());
  std::iota(axes.rbegin(), axes.rend(), 0);
  return recipe.fortran_order ? array.permuted(axes) : array;
}

Bytes permuted_bits(const Recipe& recipe, const Array& logical) {
  Shape view = recipe.view;
  if (recipe.fortran_order) std::ranges::reverse(view);
  const Array parts = in_order(recipe, in_order(recipe, logical).split_into(view));
  return in_order(recipe, parts.permuted(recipe.axes)).bits();
}

TEST(PermuteMatrix, MatchesItsDefinition) {
  for_cases(150, [](Case& c) {
    const Recipe recipe = draw_recipe(c);
    if (count_of(recipe.sizes) == 0) return;
    const bool inverse = c.note("inverse", c.chance(0.5));
    const Shape batch = recipe.logical.size() == 2 && c.chance(0.4) ? Shape{2} : Shape{};
    const Shape from = joined(batch, inverse ? recipe.result : recipe.logical);
    const Shape to = joined(batch, inverse ? recipe.logical : recipe.result);
    const Dims sizes(c.note(recipe.name, recipe.sizes));
    const Array x = c.input("x", c.pick(kWidths), from);
    const Array out = c.output("out", x.type(), to);
    if (permute_matrix_shape(Dims(from), recipe.name, sizes, {.inverse = inverse}) != Dims(to)) {
      return c.fail("permute_matrix_shape is wrong.");
    }
    c.run([&](const Context& context) {
      permute_matrix(x.in(), recipe.name, sizes, out.out(), {.inverse = inverse}, context);
    });
    for (int64_t i = 0; i < count_of(batch); ++i) {
      const auto item = [&](const Array& array) { return batch.empty() ? array : array.select(0, i); };
      c.expect_bits(in_order(recipe, item(inverse ? x : out)), permuted_bits(recipe, item(inverse ? out : x)));
    }
  });
}

TEST(PermuteMatrix, MovesRunsThatAreNotWholeVectors) {
  Case c;
  const Array x = c.given("x", f32, {2, 12}, counting(24));
  const Array out = c.output("out", f32, {2, 12});
  c.run([&](const Context& context) { permute_matrix(x.in(), "0213_row", {2, 2}, out.out(), {}, context); });
  c.expect(out, {0, 1, 2, 3, 4, 5, 12, 13, 14, 15, 16, 17, 6, 7, 8, 9, 10, 11, 18, 19, 20, 21, 22, 23});
}

TEST(PermuteMatrix, RefusesBadArguments) {
  Case c;
  const Array x = c.input("x", f32, {4, 6});
  const Array out = c.output("out", f32, {4, 6});
  const auto permuting = [&](const std::string& layout, const Dims& sizes) -> Work {
    return [=](const Context& context) { permute_matrix(x.in(), layout, sizes, out.out(), {}, context); };
  };
  c.expect_refusal("permute_matrix: layout ", permuting("0213", {2, 2}));
  for (const Dims& sizes : {Dims{3, 2}, Dims{2, 4}, Dims{2}, Dims{0, 2}, Dims{-2, 2}}) {
    c.expect_refusal("permute_matrix: sizes ", permuting("0213_row", sizes));
  }
  c.expect_refusal("permute_matrix: out ", permuting("0213_row", {2, 3}));
  c.expect_refusal("permute_matrix: x ", permuting("bmm0213_row", {2}));
}

}  // namespace
}  // namespace eaves::test
