#include <cstring>

#include "support/case.h"

namespace eaves::test {
namespace {

using enum DType;

TEST(Copy, MovesBits) {
  for_cases(200, [](Case& c) {
    const DType type = c.chance(0.7) ? c.pick(kWidths) : c.pick(kAnyFloats);
    const Array x = c.input("x", type, c.shape(c.rank()));
    const Array out = c.output("out", type, x.shape());
    c.fill_bits(x);
    c.run([&](const Context& context) { copy(x.in(), out.out(), {}, context); });
    c.expect_bits(out, x.bits());
  });
}

TEST(Copy, MovesRunsOfAnyLengthBetweenSlices) {
  for_cases(160, [](Case& c) {
    const DType type = c.pick(kWidths);
    const int64_t columns = c.note("columns", c.extent_near(c.pick({3, 13, 25, 70, 200, 1100, 7000})));
    const int64_t bands = c.pick({1, 1, 3, 8});
    const int64_t rows = std::max<int64_t>(2, target().traits.max_elements / 4 / (bands * columns));
    const auto sliced = [&](auto make, const std::string& name) {
      const int64_t gap = c.note(name + "'s gap", c.pick({0, 1, 3, 16}));
      return (c.*make)(name, type, {rows, bands, columns + gap}).slice(2, gap / 2, columns);
    };
    const Array x = sliced(&Case::input, "x");
    const Array out = sliced(&Case::output, "out");
    c.run([&](const Context& context) { copy(x.in(), out.out(), {}, context); });
    c.expect_bits(out, x.bits());
  });
}

TEST(Copy, ConvertsAndScales) {
  for_cases(400, [](Case& c) {
    const DType from = c.pick(kAnyFloats);
    const DType to = c.pick(kAnyFloats);
    const DType compute = compute_type(from, to);
    const Shape shape = c.shape(c.rank());
    const bool in_place = from == to && c.chance(0.4);
    const Array x = in_place ? c.in_out("x and out", from, shape) : c.input("x", from, shape);
    const Array out = in_place ? x : c.output("out", to, shape);
    const bool scaled = from == to || c.chance(0.5);
    const double alpha = scaled ? rounded(compute, c.pick({0.3, -2.0, 300.0, 1.0, 0.0})) : 1;
    CopyOptions options;
    if (scaled) options.alpha = c.scalar("alpha", compute, alpha);
    if (c.chance(0.3)) c.fill_bits(x);
    Expected expected(0);
    expected.values = x.values();
    for (double& value : expected.values) {
      value *= alpha;
      expected.slack.push_back(alpha == 1 || to == compute ? 0 : std::abs(rounded(compute, value) - value));
    }
    c.run([&](const Context& context) { copy(x.in(), out.out(), options, context); });
    c.expect_within(out, expected);
  });
}

/// Also holds the sign of each zero.
void expect_conversion(Case& c, const Array& x, DType to) {
  const Array out = c.output("out", to, x.shape());
  const Values values = x.values();
  c.run([&](const Context& context) { copy(x.in(), out.out(), {}, context); });
  c.expect(out, values);
  const Values got = out.values();
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] == 0 && std::signbit(got[i]) != std::signbit(values[i])) c.fail("A zero has the wrong sign.");
  }
}

Array every_pattern(Case& c, DType type) {
  const int width = size_of(type);
  const Array x = c.input("x", type, {1 << 8 * width});
  Bytes bits(x.size() * width);
  for (int64_t pattern = 0; pattern < x.size(); ++pattern) std::memcpy(&bits[pattern * width], &pattern, width);
  x.assign_bits(bits);
  return x;
}

TEST(Copy, ConvertsEveryBitPattern) {
  for (const DType from : {e4m3, e5m2, f16, bf16}) {
    for (const DType to : kAnyFloats) {
      Case c;
      if (from != to) expect_conversion(c, every_pattern(c, from), to);
    }
  }
}

TEST(Copy, RoundsEveryTieOnce) {
  for (const DType to : {e4m3, e5m2, f16, bf16}) {
    for (const DType from : {f32, f64}) {
      Case c;
      const Values grid = every_pattern(c, to).values();
      Values values{kInf, -kInf, kNan, 1e38, -1e38, 1e-45, -1e-45, 1e300, 1e-300, -0.0};
      for (std::size_t i = 0; std::isfinite(grid[i]); ++i) {
        const double step = std::isfinite(grid[i + 1]) ? grid[i + 1] - grid[i] : grid[i] - grid[i - 1];
        const double tie = (i % 3 == 0 ? -1 : 1) * (grid[i] + step / 2);
        const double nudge = from == f32 ? std::max(std::abs(tie) * 0x1p-23, 0x1p-149) : tie * 0x1p-52;
        values.insert(values.end(), {tie - nudge, tie, tie + nudge});
      }
      expect_conversion(c, c.given("x", from, {std::ssize(values)}, values), to);
    }
  }
}

TEST(Copy, SaturatesFp8) {
  Case c;
  const Array x = c.given("x", f32, {4}, {448, 465, -1000, kInf});
  const Array out = c.output("out", e4m3, {4});
  c.run([&](const Context& context) { copy(x.in(), out.out(), {}, context); });
  c.expect_bits(out, {std::byte{0x7E}, std::byte{0x7E}, std::byte{0xFE}, std::byte{0x7E}});
}

TEST(Copy, RefusesBadArguments) {
  Case c;
  const Array x = c.in_out("x", f32, {8});
  const auto copying = [](const Array& from, const Array& to, const CopyOptions& options = {}) -> Work {
    return [=](const Context& context) { copy(from.in(), to.out(), options, context); };
  };
  const Array indices = c.in_out("indices", i32, {8});
  c.expect_refusal<TypeError>("copy: out ", copying(x, indices));
  c.expect_refusal<TypeError>("copy: x ", copying(indices, c.output("out", i32, {8}), {.alpha = 2.0}));
  c.expect_refusal("copy: out ", copying(x, c.output("out", f32, {7})));
  c.expect_refusal("copy: out ", copying(x.slice(0, 0, 7), x.slice(0, 1, 7)));
  c.expect_refusal("copy: out ", copying(x, x.slice(0, 7, 8, -1)));
}

}  // namespace
}  // namespace eaves::test
