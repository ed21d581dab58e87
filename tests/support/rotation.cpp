#include "support/rotation.h"

#include <algorithm>
#include <numbers>

namespace eaves::test {
namespace {

int section_of(const RopeFrequencies& frequencies, int pair) {
  const std::optional<std::array<int, 3>> sections = frequencies.sections();
  if (!sections) return 0;
  if (frequencies.sections_interleaved()) return pair < 3 * sections->at(pair % 3) ? pair % 3 : 0;
  const auto [time, height, width] = *sections;
  return pair < time ? 0 : pair < time + height ? 1 : 2;
}

}  // namespace

Expected rotated(const Array& heads, const Angles& angles, bool interleaved) {
  const int64_t features = heads.size(-1);
  const int64_t token_size = features * heads.size(-2);
  const double rounding = 2 * epsilon(compute_type(heads.type()));
  Expected expected(heads.size());
  expected.values = heads.values();
  for (int64_t head = 0; head < std::ssize(expected.values); head += features) {
    for (int64_t pair = 0; pair < angles.pairs; ++pair) {
      const int64_t first = head + (interleaved ? 2 * pair : pair);
      const int64_t second = first + (interleaved ? 1 : angles.pairs);
      const double a = expected.values[first];
      const double b = expected.values[second];
      const double cos = angles.cos[head / token_size * angles.pairs + pair];
      const double sin = angles.sin[head / token_size * angles.pairs + pair];
      const double from_angles = angles.error * (std::abs(a) + std::abs(b));
      expected.values[first] = a * cos - b * sin;
      expected.values[second] = b * cos + a * sin;
      expected.slack[first] = from_angles + rounding * (std::abs(a * cos) + std::abs(b * sin));
      expected.slack[second] = from_angles + rounding * (std::abs(b * cos) + std::abs(a * sin));
    }
  }
  return expected;
}

Angles exact_angles(const RopeFrequencies& frequencies, const Array& positions, const Shape& tokens,
                    DType type) {
  constexpr long double kTurn = 2 * std::numbers::pi_v<long double>;
  std::array<Values, 3> places;
  for (int section = 0; section < 3; ++section) {
    places.at(section) =
        (frequencies.sections() ? positions.select(0, section) : positions).broadcast_to(tokens).values();
  }
  const double amplitude = frequencies.amplitude();
  Angles angles{.pairs = frequencies.rotary_dim() / 2,
                .cos = {},
                .sin = {},
                .error = amplitude * (type == DType::f64 ? 1e-9 : 1e-6)};
  for (std::size_t token = 0; token < places[0].size(); ++token) {
    for (int pair = 0; pair < angles.pairs; ++pair) {
      const long double turns =
          places.at(section_of(frequencies, pair))[token] / kTurn * frequencies.values()[pair];
      const auto angle = static_cast<double>((turns - std::rint(turns)) * kTurn);
      angles.cos.push_back(amplitude * std::cos(angle));
      angles.sin.push_back(amplitude * std::sin(angle));
    }
  }
  return angles;
}

int64_t draw_head_size(Case& c) {
  if (c.chance(0.04)) return c.pick({512, 576, 1024});
  return c.chance(0.65) ? c.pick({16, 32, 64, 64, 80, 96, 128, 128, 256}) : c.integer(2, 140);
}

int64_t draw_pairs(Case& c, int64_t features) { return c.chance(0.65) ? features / 2 : c.extent(features / 2); }

RopeFrequencies draw_frequencies(Case& c, int64_t features) {
  const auto pairs = static_cast<int>(c.note("pairs", draw_pairs(c, features)));
  const RopeFrequencies plain(2 * pairs, c.pick({100.0, 10000.0, 500000.0}));
  RopeFrequencies frequencies =
      RopeFrequencies::from_values(plain.values(), c.note("amplitude", c.pick({1.0, 1.0, 1.35})));
  if (c.chance(0.75)) return frequencies;
  const auto height = static_cast<int>(c.integer(0, pairs / 3));
  const auto width = static_cast<int>(c.integer(0, pairs / 3));
  return frequencies.with_sections(c.note("sections", std::array{pairs - height - width, height, width}),
                                   c.note("sections interleaved", c.chance(0.5)));
}

Array draw_positions(Case& c, const RopeFrequencies& frequencies, const Shape& tokens, DType type) {
  const double most = type == DType::f64 ? 0x1p20 - 1 : 0x1p31 - 1;
  Values choices{0, most, -most};
  for (int i = 0; i < 100; ++i)
    choices.push_back(std::round(std::pow(most, c.uniform(0, 1)) * c.pick({1, 1, -1})));
  Array positions =
      c.input("positions", c.pick(kIndices), frequencies.sections() ? joined({3}, tokens) : tokens);
  c.fill_from(positions, choices);
  return positions;
}

}  // namespace eaves::test
