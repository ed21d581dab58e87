#pragma once

// The codes and scales of small weights, one at a time, for both back ends.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "eaves/linear.h"

namespace eaves {

/// The zero of uint4 where a weight has no zeros of its own.
inline constexpr int kMiddleNibble = 8;

constexpr int codes_per_byte(Code code) { return code == Code::uint4 || code == Code::e2m1 ? 2 : 1; }

/// What `quantize` makes of a block's largest magnitude.
constexpr float top_of(Code code) {
  if (code == Code::e4m3) return 448;
  if (code == Code::int8) return 127;
  return code == Code::uint4 ? 7 : 6;
}

constexpr float e2m1_value(unsigned nibble) {
  constexpr std::uint32_t kHalves = 0xC8643210;
  const float magnitude = 0.5F * static_cast<float>(kHalves >> (nibble & 7) * 4 & 15);
  return (nibble & 8) != 0 ? -magnitude : magnitude;
}

/// A u8 scale, which is the exponent field of an f32.
constexpr float e8m0_value(std::uint32_t bits) {
  constexpr std::uint32_t kHalfLeastNormal = 1U << 22;
  return std::bit_cast<float>(bits << 23 | (((bits + 1) & 0xFE) == 0 ? kHalfLeastNormal : 0));
}

struct StoredScale {
  std::uint32_t bits;
  float value;
};

/// The scale of a block whose largest magnitude is `peak`, where `reach` is the code's top times the factor.
/// It is rounded to nearest for f32, and upwards for the narrower types so that no code saturates.
constexpr StoredScale scale_for(double peak, double reach, DType type) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const double ideal = peak == 0 ? 1 : peak / reach;
  const bool usable = reach > 0 && reach <= std::numeric_limits<double>::max();
  if (type == DType::f32) {
    constexpr double kRoundsToInfinity = 0x1.FFFFFFp127;
    const float value = usable && ideal < kRoundsToInfinity
                            ? std::max(static_cast<float>(ideal), std::numeric_limits<float>::denorm_min())
                            : kNan;
    return {std::bit_cast<std::uint32_t>(value), value};
  }
  struct Format {
    int mantissa;
    double least_normal;
    double largest;
    std::uint32_t nan;
  };
  const Format format = type == DType::f16    ? Format{10, 0x1p-14, 65504, 0x7FFF}
                        : type == DType::bf16 ? Format{7, 0x1p-126, 0x1.FEp127, 0x7FFF}
                        : type == DType::e4m3 ? Format{3, 0x1p-6, 448, 0x7F}
                                              : Format{0, 0x1p-127, 0x1p127, 0xFF};
  if (!usable || !(ideal <= format.largest)) return {format.nan, kNan};
  // The count of the type's last places that reaches the ideal is the significand, with its leading one.
  const auto exponent_of = [](double value) { return std::bit_cast<std::int64_t>(value) >> 52; };
  const std::int64_t binade = std::max(exponent_of(ideal), exponent_of(format.least_normal));
  const auto last_place = std::bit_cast<double>((binade - format.mantissa) << 52);
  const double places = ideal * std::bit_cast<double>((2046 - binade + format.mantissa) << 52);
  const auto below = static_cast<std::uint32_t>(places);
  const std::uint32_t count = std::max(1U, below + (below < places ? 1 : 0));
  const auto above_least = static_cast<std::uint32_t>(binade - exponent_of(format.least_normal));
  // e8m0 has no zero, so its bits are one less.
  return {(above_least << format.mantissa) + count - (type == DType::u8 ? 1 : 0),
          static_cast<float>(count * last_place)};
}

}  // namespace eaves
