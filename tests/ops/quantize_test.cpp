#include <algorithm>

#include "support/weights.h"

namespace eaves::test {
namespace {

using enum DType;

Shape draw_shape(Case& c) {
  const int64_t columns = c.chance(0.6) ? 16 * c.extent(c.budget() / 16 + 8) : 2 * c.extent(c.budget() / 2);
  const Shape leading = c.shape(c.pick({0, 0, 0, 1, 2}), 5);
  return joined(leading, {c.extent_near(c.budget() / columns / (count_of(leading) + 1) + 2), columns});
}

TEST(Dequantize, MatchesTheReference) {
  for_cases(200, [](Case& c) {
    const AnyWeight weight(c, SmallFormat::drawn(c), draw_shape(c));
    if (c.chance(0.3)) c.fill_bits(weight.stored());
    const Array out = c.output("out", c.pick(kAnyFloats), weight.shape());
    c.run([&](const Context& context) { dequantize(weight.quantized(), out.out(), context); });
    Expected expected(0);
    expected.values = weight.values();
    for (const double value : expected.values)
      expected.slack.push_back(2 * epsilon(compute_type(out.type())) * std::abs(value));
    c.expect_within(out, expected);
  });
}

double top_of(Code code) { return std::array{448, 127, 7, 6}[static_cast<int>(code)]; }

/// Every positive finite value of a narrow type of scale, in order.
Values all_scales(DType type) {
  Values values;
  for (int bits = type == u8 ? 0 : 1; bits < (type == u8 ? 255 : 1 << (8 * size_of(type) - 1)); ++bits) {
    const double value =
        type == u8 ? std::ldexp(1, bits - 127) : decode(type, reinterpret_cast<std::byte*>(&bits));
    if (std::isfinite(value)) values.push_back(value);
  }
  return values;
}

double scale_for(double peak, double reach, DType type, const Values& narrow_scales) {
  if (peak == 0) return 1;
  if (type == f32) {
    const double nearest = std::max(rounded(f32, peak / reach), 0x1p-149);
    return std::isfinite(nearest) ? nearest : kNan;
  }
  const auto above = std::ranges::lower_bound(narrow_scales, peak / reach);
  return above == narrow_scales.end() ? kNan : *above;
}

double nearest_code(Code code, double quotient) {
  if (code == Code::e4m3) return rounded(e4m3, quotient);
  const double within = std::clamp(quotient, -top_of(code), top_of(code));
  if (code != Code::e2m1) return std::nearbyint(within) + (code == Code::uint4 ? 8 : 0);
  // The even codes come first, and so win ties.
  const auto distance = [&](double size) { return std::abs(size - std::abs(within)); };
  return std::copysign(std::ranges::min({0.0, 1.0, 2.0, 4.0, 0.5, 1.5, 3.0, 6.0}, {}, distance), within);
}

/// The codes of a block whose scale is NaN may be any.
void expect_quantized(Case& c, const Array& x, const SmallFormat& format, const Values& factors,
                      const Coefficient& factor) {
  const Array codes = c.output("codes", format.storage(), format.codes_shape(x.shape()));
  const Array scales = c.output("scales", format.scale_type, format.scales_shape(x.shape()));
  c.run([&](const Context& context) {
    quantize(x.in(), format.code, format.block, codes.out(), scales.out(), {.factor = factor}, context);
  });
  const Values values = x.values();
  Values peaks(scales.size());
  for (int64_t i = 0; i < x.size(); ++i) {
    double& peak = peaks[format.block_of(x.shape(), i)];
    peak = std::isnan(values[i]) ? kInf : std::max(peak, std::abs(values[i]));
  }
  const auto factor_of = [&](int64_t block) { return factors[block / (scales.size() / std::ssize(factors))]; };
  const Values narrow_scales = scales.type() == f32 ? Values() : all_scales(scales.type());
  const Values stored = scale_values(scales);
  for (int64_t i = 0; i < scales.size(); ++i) {
    const double right = scale_for(peaks[i], top_of(format.code) * factor_of(i), scales.type(), narrow_scales);
    if (stored[i] != right && !(std::isnan(stored[i]) && std::isnan(right)))
      return c.fail("Scale " + testing::PrintToString(std::tuple(i, stored[i])) + " is not " +
                    testing::PrintToString(right));
  }
  const Values got = format.code_values(codes);
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t block = format.block_of(x.shape(), i);
    const double right = nearest_code(format.code, values[i] / (stored[block] * factor_of(block)));
    if (!std::isnan(stored[block]) && got[i] != right)
      return c.fail("Code " + testing::PrintToString(std::tuple(i, got[i])) + " is not " +
                    testing::PrintToString(right));
  }
}

TEST(Quantize, GivesTheNearestCodes) {
  for_cases(300, [](Case& c) {
    const SmallFormat format = SmallFormat::drawn(c);
    const Array x = c.input("x", c.pick(kFloats), draw_shape(c));
    const double size = c.note("size", c.chance(0.7) ? 1 : std::exp2(c.integer(-145, 120)));
    if (c.chance(0.3)) {  // many ties
      Values choices{top_of(format.code) * size};
      for (int i = -24; i <= 24; ++i) choices.push_back(i * size / 4);
      c.fill_from(x, choices);
    } else {
      c.fill_normal(x, size);
    }
    if (x.size() > 0 && c.chance(0.3)) c.some_stretch(c.some_line(x, -1)).fill(c.pick({0.0, kNan, -kInf}));
    const Shape leading = without(without(x.shape(), -1), -1);
    if (c.chance(0.2)) {
      const Array factors = c.given("factor", f32, leading, counting(count_of(leading), 0.375));
      return expect_quantized(c, x, format, factors.values(), factors.in());
    }
    const double factor = c.note("factor", c.pick({1.0, 1.0, 0x1p-10, 0.3}));
    expect_quantized(c, x, format, {factor}, factor);
  });
}

TEST(Quantize, GivesARowOfZerosTheScaleOne) {
  Case c;
  const Array x = c.given("x", f32, {2, 3}, {0, 0, 0, 1, -2, 3.5});
  const Array codes = c.output("codes", e4m3, {2, 3});
  const Array scales = c.output("scales", f32, {2, 1});
  c.run([&](const Context& context) {
    quantize(x.in(), Code::e4m3, {1, 3}, codes.out(), scales.out(), {}, context);
  });
  c.expect(codes, {0, 0, 0, 128, -256, 448});
  c.expect(scales, {1, 0x1p-7});
}

TEST(Quantize, RefusesWhatDoesNotFit) {
  Case c;
  const Array x = c.input("x", f32, {2, 8});
  const Array codes = c.output("codes", u8, {2, 4});
  const Array scales = c.output("scales", u8, {2, 1});
  const auto refuses = [&](const char* start, const Array& source, Block block, const Array& target,
                           double factor) {
    c.expect_refusal(std::string("quantize: ") + start, [&](const Context& context) {
      quantize(source.in(), Code::uint4, block, codes.out(), target.out(), {.factor = factor}, context);
    });
  };
  refuses("x must have an even number of columns", x.slice(1, 0, 7), {1, 8}, scales, 1);
  refuses("codes must have shape (2, 3)", x.slice(1, 0, 6), {1, 8}, scales, 1);
  refuses("scales must have shape (2, 2)", x, {1, 4}, scales, 1);
  refuses("block must", x, {1, 0}, scales, 1);
  refuses("factor must be positive", x, {1, 8}, scales, 0);
  refuses("codes must", x, {1, 8}, codes.slice(1, 0, 1), 1);
}

}  // namespace
}  // namespace eaves::test
