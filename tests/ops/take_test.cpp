#include <algorithm>

#include "eaves/move.h"
#include "support/case.h"

namespace eaves::test {
namespace {

using enum DType;

void check_take(Case& c, const Array& x, const Array& indices) {
  const Shape rest = without(x.shape(), 0);
  const Array out = c.output("out", x.type(), joined(indices.shape(), rest));
  const int64_t row_bytes = count_of(rest) * size_of(x.type());
  const Bytes source = x.bits();
  Bytes expected(indices.size() * row_bytes);
  for (auto to = expected.begin(); const double index : indices.values()) {
    if (index >= 0 && index < static_cast<double>(x.size(0))) {
      std::copy_n(source.begin() + static_cast<int64_t>(index) * row_bytes, row_bytes, to);
    }
    to += row_bytes;
  }
  c.run([&](const Context& context) { take(x.in(), indices.in(), out.out(), context); });
  c.expect_bits(out, expected);
}

TEST(Take, MovesRowsBitForBit) {
  for_cases(200, [](Case& c) {
    const Shape picks = c.shape(static_cast<int>(c.integer(0, 3)), c.extent(c.budget() / 4 + 1));
    const int64_t length = c.extent(40);
    const int64_t room = c.budget() / std::max({count_of(picks), length}) + 1;
    const Shape rest =
        c.chance(0.4) ? Shape{c.extent_near(room)} : c.shape(static_cast<int>(c.integer(0, 3)), room);
    const Array x = c.input("x", c.pick(kWidths), joined({length}, rest));
    c.fill_bits(x);
    const Array indices = c.input("indices", c.pick(kIndices), picks);
    Values choices = counting(length);
    if (!on_cpu()) choices.insert(choices.end(), {-1, static_cast<double>(length)});
    c.fill_from(indices, choices);
    check_take(c, x, indices);
  });
}

TEST(Take, MovesTheRowsOfATransposedMatrix) {
  for_cases(12, [](Case& c) {
    const int64_t length = c.extent(90);
    const Array x = c.input("x transposed", c.pick(kWidths), {c.integer(60, 150), length}).axis_last(0);
    c.fill_bits(x);
    const Array indices = c.input("indices", c.pick(kIndices), {c.pick({1, 2}), c.integer(200, 300)});
    c.fill_from(indices, counting(length));
    check_take(c, x, indices);
  });
}

TEST(Take, ReachesTheEndsOfAnArrayOfOddRows) {
  Case c;
  check_take(c, c.given("x", f16, {3, 333}, counting(999)), c.given("indices", i32, {4}, {2, 0, 1, 2}));
}

TEST(Take, RefusesOrZeroesAnIndexOutOfRange) {
  for (const auto& [length, index] : {std::pair{3, -1.0}, {3, 3.0}, {3, 0x1p32}, {0, 0.0}}) {
    Case c;
    const Array x = c.given("x", f32, {length, 4}, counting(length * 4, 1));
    const Array indices = c.given("indices", i64, {2}, {0, index});
    const Array out = c.output("out", f32, {2, 4});
    if (!on_cpu()) {
      check_take(c, x, indices);
      continue;
    }
    c.expect_refusal("take: indices ",
                     [&](const Context& context) { take(x.in(), indices.in(), out.out(), context); });
  }
}

TEST(Take, RefusesBadArguments) {
  Case c;
  const Array x = c.in_out("x", f32, {2, 4});
  const Array indices = c.given("indices", i32, {2}, {1, 0});
  const Array out = c.output("out", f32, {2, 4});
  const auto taking = [](const Array& from, const Array& picks, const Array& to) -> Work {
    return [=](const Context& context) { take(from.in(), picks.in(), to.out(), context); };
  };
  c.expect_refusal("take: out ", taking(x, indices, x));
  c.expect_refusal("take: out ", taking(x, indices, out.slice(1, 0, 3)));
  c.expect_refusal("take: x ", taking(x.select(0, 0).select(0, 0), indices, out));
  c.expect_refusal("take: indices ", taking(x, c.given("deep", i32, Shape(16, 1), {0}), out));
  c.expect_refusal<TypeError>("take: indices ", taking(x, c.input("floats", f32, {2}), out));
  c.expect_refusal<TypeError>("take: out ", taking(x, indices, c.output("half", f16, {2, 4})));
}

}  // namespace
}  // namespace eaves::test
