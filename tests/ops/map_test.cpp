// The map engine: copy's arithmetic, and the same bits from every elementwise operation in every layout.

#include <cstring>

#include "support/case.h"

namespace eaves::test {
namespace {

using enum DType;

constexpr std::array kNumbers{e4m3, e5m2, f16, bf16, f32, f64, u8, i8};

Values numbers_of(const Array& array) {
  if (is_float(array.type())) return array.values();
  Values values;
  for (const std::byte bits : array.bits()) {
    values.push_back(array.type() == u8 ? std::to_integer<int>(bits) : std::to_integer<std::int8_t>(bits));
  }
  return values;
}

/// Absent, a number or an array, with its value for each element.
Values draw_coefficient(Case& c, const std::string& name, DType type, const Shape& shape, double otherwise,
                        std::optional<Coefficient>& option) {
  if (c.chance(0.25)) return Values(count_of(shape), otherwise);
  if (c.chance(0.3)) {
    const double value = rounded(type, c.pick({0.3, -2.0, 0.0}));
    option = c.scalar(name, type, value);
    return Values(count_of(shape), value);
  }
  const Array array = c.input(name, type, c.chance(0.8) ? c.shrunk(shape) : shape);
  option = array.in();
  return array.broadcast_to(shape).values();
}

TEST(Copy, ScalesShiftsAndCaps) {
  for_cases(200, [](Case& c) {
    const DType from = c.pick(kNumbers);
    const DType to = c.pick(kAnyFloats);
    const DType compute = compute_type(from, to);
    const Shape shape = c.shape(c.rank());
    const bool in_place = from == to && c.chance(0.4);
    const Array x = in_place ? c.in_out("x and out", from, shape) : c.input("x", from, shape);
    const Array out = in_place ? x : c.output("out", to, shape);
    CopyOptions options;
    const Values alphas = draw_coefficient(c, "alpha", compute, shape, 1, options.alpha);
    const Values biases = draw_coefficient(c, "bias", compute, shape, 0, options.bias);
    if (c.chance(0.3)) options.softcap = c.note("softcap", c.pick({0.5, 30.0, 4096.0}));
    const Values values = numbers_of(x);
    Expected expected(x.size());
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double y = alphas[i] * values[i] + biases[i];
      expected.values[i] = options.softcap ? *options.softcap * std::tanh(y / *options.softcap) : y;
      expected.slack[i] = epsilon(compute) * (std::abs(alphas[i] * values[i]) + std::abs(y) +
                                              (options.softcap ? 6 * std::abs(expected.values[i]) : 0));
    }
    c.run([&](const Context& context) { copy(x.in(), out.out(), options, context); });
    c.expect_within(out, expected);
  });
}

TEST(Copy, ConvertsEveryByte) {
  for (const DType from : {u8, i8}) {
    for (const DType to : kAnyFloats) {
      Case c;
      const Array x = c.input("x", from, {256});
      Bytes bits(256);
      for (std::size_t i = 0; i < bits.size(); ++i) bits[i] = static_cast<std::byte>(i);
      x.assign_bits(bits);
      const Array out = c.output("out", to, {256});
      c.run([&](const Context& context) { copy(x.in(), out.out(), {}, context); });
      c.expect(out, numbers_of(x));
    }
  }
}

TEST(Copy, CapsOverTheWholeRange) {
  for (const double cap : {30.0, 1e-30, 1e30, 1e-300, 1e300}) {
    Case c;
    const Array x = c.given("x", f32, {10}, {0, 1e-44, -1e-40, 1e-10, 0.01, -14, 3000, 3e38, -3e38, kNan});
    const Array out = c.output("out", f32, {10});
    Expected expected(0);
    for (const double y : x.values()) {
      expected.values.push_back(std::abs(y) < 1e-20 * cap ? y : cap * std::tanh(y / cap));
      expected.slack.push_back(6 * epsilon(f32) * std::abs(expected.values.back()));
    }
    c.run([&](const Context& context) { copy(x.in(), out.out(), {.softcap = cap}, context); });
    c.expect_within(out, expected);
  }
  Case c;
  const Array x = c.given("x", bf16, {2}, {kInf, -kInf});
  const Array out = c.output("out", bf16, {2});
  c.run([&](const Context& context) { copy(x.in(), out.out(), {.softcap = 30}, context); });
  c.expect(out, {30, -30});
}

TEST(Copy, KeepsANegativeZeroWithoutBias) {
  Case c;
  const Array x = c.given("x", f32, {2}, {-0.0, -0.0});
  const Array ones = c.given("alpha", f32, {2}, {1, 1});
  const Array out = c.output("out", f32, {2});
  for (const CopyOptions& options : {CopyOptions{.alpha = 2}, {.alpha = ones.in()}, {.softcap = 5}}) {
    c.run([&](const Context& context) { copy(x.in(), out.out(), options, context); });
    c.expect_bits(out, x.bits());
  }
}

TEST(Copy, TakesAScalarOfAnyRank) {
  Case c;
  const Array x = c.given("x", f32, {2}, {1, 2});
  const Array out = c.output("out", f32, {2});
  const std::optional<Scalar> alpha = c.given("alpha", f32, {1, 1, 1}, {3}).in();
  c.run([&](const Context& context) { copy(x.in(), out.out(), {.alpha = alpha}, context); });
  c.expect(out, {3, 6});
}

TEST(Moves, TakeBytesForEitherByteInteger) {
  for (const auto& [from, to] : {std::pair{u8, bytes1}, {bytes1, i8}, {i8, i8}}) {
    Case c;
    const Array x = c.input("x", from, {4, 1});
    const Array out = c.output("out", to, {4, 1});
    const std::array pieces{x.in()};
    for (const Work& work : std::initializer_list<Work>{
             [&](const Context& context) { copy(x.in(), out.out(), {}, context); },
             [&](const Context& context) { permute(x.in(), {0, 1}, out.out(), context); },
             [&](const Context& context) {
               permute_matrix(x.in(), "0213_row", {1, 1}, out.out(), {}, context);
             },
             [&](const Context& context) { concat(pieces, out.out(), {}, context); }}) {
      out.assign_bits(Bytes(4));
      c.run(work);
      c.expect_bits(out, x.bits());
    }
  }
}

TEST(Copy, RefusesBadCoefficientsAndTypes) {
  Case c;
  const Array x = c.input("x", f16, {2, 4});
  const Array out = c.output("out", f32, {2, 4});
  const auto copying = [](const Array& from, const Array& to, const CopyOptions& options = {}) -> Work {
    return [=](const Context& context) { copy(from.in(), to.out(), options, context); };
  };
  const Array bytes = c.input("x", u8, {2, 4});
  c.expect_refusal("copy: alpha ", copying(x, out, {.alpha = c.input("alpha", f32, {2}).in()}));
  c.expect_refusal("copy: bias ", copying(x, out, {.bias = c.input("bias", f32, {3, 2, 4}).in()}));
  c.expect_refusal<TypeError>("copy: bias ", copying(x, out, {.bias = x.in()}));
  c.expect_refusal("copy: out ", copying(x, out, {.bias = out.select(0, 1).in()}));
  for (const double cap : {0.0, -1.0, kNan, kInf})
    c.expect_refusal("copy: softcap ", copying(x, out, {.softcap = cap}));
  c.expect_refusal<TypeError>("copy: x ", copying(c.input("x", i32, {2, 4}), out));
  c.expect_refusal<TypeError>("copy: x ", copying(c.input("x", bytes1, {2, 4}), out));
  c.expect_refusal<TypeError>("copy: out ", copying(bytes, c.output("out", i8, {2, 4})));
  c.expect_refusal<TypeError>("copy: out ", copying(bytes, c.output("out", u8, {2, 4}), {.bias = 1}));
}

TEST(Swiglu, KeepsItsRange) {
  for (const DType type : {f32, bf16}) {
    Case c;
    const Array gate = c.given("gate", type, {8}, {-88, -90, -96, -200, 1e-39, -1e-39, 3e38, -3e38});
    const Array up = c.given("up", type, {8}, {1, 1, 1e30, 1, 1, 1e30, 1, 1});
    const Array out = c.output("out", type, {8});
    Expected expected(0);
    const Values ups = up.values();
    for (const double g : gate.values()) {
      const double u = ups[expected.values.size()];
      expected.values.push_back(g / (1 + std::exp(-g)) * u);
      // exp(gate) may be subnormal, and then keeps only so many digits.
      const double underflow = g < -200 ? 0 : 0x1p-149 * std::max(1.0, -g) * u;
      expected.slack.push_back(200 * epsilon(f32) * std::abs(expected.values.back()) + underflow);
    }
    c.run([&](const Context& context) { swiglu(gate.in(), up.in(), out.out(), context); });
    c.expect_within(out, expected);
  }
}

/// Any NaN may stand for another.
Bytes tidy_bits(const Array& array) {
  Bytes bits = array.bits();
  const Values values = array.values();
  const int width = size_of(array.type());
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (std::isnan(values[i])) std::memset(&bits[i * width], 0xFF, width);
  }
  return bits;
}

/// A (batch, rows, columns) array as a user might have it: transposed, padded, shifted, reversed or broadcast.
Array draw_view(Case& c, const std::string& name, DType type, const Shape& shape, bool written) {
  const Shape order =
      written || c.chance(0.4) ? Shape{0, 1, 2} : c.pick<Shape>({{0, 2, 1}, {0, 2, 1}, {2, 1, 0}});
  Shape stored(3);
  for (int axis = 0; axis < 3; ++axis) stored[axis] = !written && c.chance(0.12) ? 1 : shape[order[axis]];
  const int64_t length = stored[2];
  const int64_t padding = c.pick({0, 0, 0, 1, 8});
  stored[2] += padding;
  Array array = written ? c.in_out(name, type, stored) : c.input(name, type, stored);
  array = array.slice(2, c.integer(0, padding), length);
  if (const int axis = static_cast<int>(c.integer(0, 15)); axis < 3) {
    array = array.slice(axis, array.size(axis) - 1, array.size(axis), -1);
  }
  return array.permuted(order).broadcast_to(shape);
}

TEST(Map, GivesTheSameBitsInEveryLayout) {
  for_cases(60, [](Case& c) {
    // More elements than a GPU has threads, or every case would take the path for small ones.
    const int64_t elements = std::min<int64_t>(target().traits.max_elements, c.pick({10'000, 20'000, 300'000}));
    const int64_t batch = c.pick({1, 1, 2, 3});
    const int64_t side =
        c.pick({c.extent(elements / batch), 8 * c.extent(64), c.integer(2, 5), c.integer(6, 99)});
    const int64_t other = std::max<int64_t>(1, elements / batch / side);
    const Shape shape = c.note("shape", c.chance(0.5) ? Shape{batch, side, other} : Shape{batch, other, side});
    const int op = c.note("0 add, 1 swiglu, 2 convert, 3 cap", static_cast<int>(c.integer(0, 3)));
    const DType to = op == 1 ? c.pick(kFloats) : c.pick(kAnyFloats);
    const DType from = op < 2 ? to : c.pick(kNumbers);
    const Array out = draw_view(c, "out", to, shape, true);
    const Array a =
        from == to && c.note("in place", c.chance(0.2)) ? out : draw_view(c, "a", from, shape, false);
    const Array b = draw_view(c, "b", op < 2 ? to : compute_type(from, to), shape, false);
    const auto apply = [&](const Array& x, const Array& y, const Array& result) -> Work {
      return [=](const Context& context) {
        if (op == 0) add(x.in(), y.in(), result.out(), context);
        if (op == 1) swiglu(x.in(), y.in(), result.out(), context);
        if (op == 2) copy(x.in(), result.out(), {.alpha = 0.3, .bias = 0.7}, context);
        if (op == 3) copy(x.in(), result.out(), {.alpha = y.in(), .bias = 0.7, .softcap = 2}, context);
      };
    };
    Case dense;
    const auto packed = [&](const Array& array) {
      const Array twin = dense.output(array.name(), array.type(), shape);
      twin.assign_bits(array.bits());
      return twin;
    };
    const Array expected = dense.output("out", to, shape);
    dense.run(apply(packed(a), packed(b), expected));
    c.run(apply(a, b, out));
    if (tidy_bits(out) != tidy_bits(expected)) c.fail("The bits differ from those of contiguous arrays.");
  });
}

}  // namespace
}  // namespace eaves::test
