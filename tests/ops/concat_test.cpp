#include <numeric>

#include "support/case.h"

namespace eaves::test {
namespace {

using enum DType;

Work joining(const std::vector<Array>& pieces, const Array& out, int axis) {
  return [=](const Context& context) {
    std::vector<View> views;
    views.reserve(pieces.size());
    for (const Array& piece : pieces) views.push_back(piece.in());
    concat(views, out.out(), {.axis = axis}, context);
  };
}

TEST(Concat, MovesBits) {
  for_cases(300, [](Case& c) {
    const DType type = c.pick(kWidths);
    const int64_t count = c.chance(0.05) ? c.integer(30, 300) : c.pick({1, 2, 2, 2, 3, 4, 9});
    Shape shape = c.shape(c.rank(1), 2 * c.budget() / count + 1);
    const int axis = c.note("axis", static_cast<int>(c.integer(0, std::ssize(shape) - 1)));
    const int64_t longest = shape[axis];
    int64_t total = 0;
    std::vector<Array> pieces;
    for (int64_t i = 0; i < count; ++i) {
      shape[axis] = c.chance(0.08) ? 0 : c.chance(0.6) ? c.extent_near(longest) : c.extent(longest);
      pieces.push_back(c.input("piece " + std::to_string(i), type, shape));
      total += shape[axis];
    }
    shape[axis] = total;
    const Array out = c.output("out", type, shape);
    c.run(joining(pieces, out, c.chance(0.5) ? axis : axis - out.rank()));
    int64_t start = 0;
    for (const Array& piece : pieces) {
      c.expect_bits(out.slice(axis, start, piece.size(axis)), piece.bits());
      start += piece.size(axis);
    }
  });
}

TEST(Concat, JoinsShortRowsOfNarrowElements) {
  for (const DType type : {bytes1, bytes2, f32}) {
    for (const Shape& widths : {Shape{3, 1}, {32, 5, 3, 6}, {1, 1, 1}, {301, 2, 198}, {2, 457, 104, 32, 18}}) {
      Case c;
      const int64_t columns = std::reduce(widths.begin(), widths.end());
      const int64_t rows = target().traits.max_elements / 4 / columns | 1;
      std::vector<Array> pieces;
      for (const int64_t width : widths) pieces.push_back(c.input("piece", type, {rows, width}));
      const Array out = c.output("out", type, {rows, columns});
      c.run(joining(pieces, out, 1));
      int64_t start = 0;
      for (const Array& piece : pieces) {
        c.expect_bits(out.slice(1, start, piece.size(1)), piece.bits());
        start += piece.size(1);
      }
    }
  }
}

TEST(Concat, JoinsLongRowsIntoASliceAtAnyAlignment) {
  for_cases(12, [](Case& c) {
    const DType type = c.pick({bytes1, bytes2, f32});
    const int64_t left = c.integer(128, 400);
    const int64_t right = c.integer(128, 1500);
    // A real GPU moves each piece alone only past the usual limit.
    const int64_t elements = target().traits.max_elements * (on_cpu() || target().traits.emulated ? 1 : 5);
    const int64_t rows = elements / size_of(type) / (left + right);
    const Array a = c.input("a", type, {rows, left});
    const Array b = c.input("b", type, {rows, right});
    const Array out = c.output("padded out", type, {rows, left + right + 3}).slice(1, 1, left + right);
    c.run(joining({a, b}, out, 1));
    c.expect_bits(out.slice(1, 0, left), a.bits());
    c.expect_bits(out.slice(1, left, right), b.bits());
  });
}

TEST(Concat, FollowsTheLogicalOrder) {
  Case c;
  const Array x = c.given("x", f32, {2, 3}, counting(6));
  const Array out = c.output("out", f32, {3, 2});
  c.run(joining({x.permuted({1, 0})}, out, 0));
  c.expect(out, {0, 3, 1, 4, 2, 5});
}

TEST(Concat, RefusesBadArguments) {
  Case c;
  const Array a = c.input("a", f32, {2, 3});
  const Array out = c.in_out("out", f32, {4, 3});
  c.expect_refusal("concat: arrays ", joining({}, out, 0));
  c.expect_refusal("concat: axis ", joining({a, a}, out, 2));
  c.expect_refusal("concat: arrays[1] ", joining({a, a.slice(1, 0, 2)}, out, 0));
  c.expect_refusal("concat: arrays[1] ", joining({a, a.select(0, 0)}, out, 0));
  c.expect_refusal<TypeError>("concat: arrays[1] ", joining({a, c.input("b", f16, {2, 3})}, out, 0));
  c.expect_refusal("concat: out ", joining({a, a, a}, out, 0));
  c.expect_refusal("concat: out ", joining({a, out.slice(0, 1, 2)}, out, 0));
}

}  // namespace
}  // namespace eaves::test
