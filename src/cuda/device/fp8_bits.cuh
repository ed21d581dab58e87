#pragma once

// fp8 conversions for GPUs before sm_89, where CUDA's own branch for each element.

#include <bit>

#include "core/floats.h"
#include "cuda/device/halves.cuh"

namespace eaves::cuda {

constexpr std::uint32_t both_halves(std::uint32_t bits) { return bits * 0x10001; }

/// 2^exponent, as an X.
template <class X>
constexpr std::uint32_t power_bits(int exponent) {
  return static_cast<std::uint32_t>(FloatFormat<X>::kBias + exponent) << FloatFormat<X>::kMantissa;
}

/// Two e4m3 elements, from the low bits of a word, as two of f16 or bf16. Their exponents go to the bottom of
/// X's, which keeps subnormals right.
template <class X>
EAVES_DEVICE std::uint32_t widen_e4m3_by_bits(std::uint32_t bytes) {
  using Format = FloatFormat<X>;
  constexpr int kShift = Format::kMantissa - FloatFormat<e4m3>::kMantissa;
  const auto times = [](std::uint32_t pair, std::uint32_t factor) {
    return fma_pairs<X>(pair, both_halves(factor),
                        both_halves(Format::kSign));  // adding -0 keeps a zero's sign
  };
  const std::uint32_t bits =
      permute_bytes(bytes, 0, 0x9180) << kShift & both_halves(Format::kSign | 0x7F << kShift);
  const std::uint32_t values = times(bits, power_bits<X>(Format::kBias - FloatFormat<e4m3>::kBias));
  // NaN has become 480. That overflows when multiplied by 1.125 * 2^(bias - 8), and 448 does not.
  return fma_pairs<X>(times(values, power_bits<X>(Format::kBias - 8) | 1 << kShift), 0, values);
}

/// To nearest even, saturating. The result is the low byte.
template <class Fp8>
EAVES_DEVICE std::uint32_t narrow_to_fp8_by_bits(float value) {
  using Format = FloatFormat<Fp8>;
  constexpr int kDropped = 23 - Format::kMantissa;
  constexpr std::uint32_t kLeastNormal = (128 - Format::kBias) << 23;
  constexpr auto kLargest = std::bit_cast<float>((Format::kOverflow << kDropped) + kLeastNormal - (1 << 23));
  const float magnitude = fminf(fabsf(value), kLargest);
  const std::uint32_t power = std::max(std::bit_cast<std::uint32_t>(magnitude) & 0x7F800000, +kLeastNormal);
  // The sum's last place is fp8's, so the addition rounds, and leaves the significand in the low bits.
  const auto rounded =
      std::bit_cast<std::uint32_t>(fmaf(std::bit_cast<float>(power), 1 << kDropped, magnitude));
  const std::uint32_t code = ((power - kLeastNormal) >> kDropped) + rounded;
  const std::uint32_t sign = std::bit_cast<std::uint32_t>(value) >> 24;
  return isnan(value) ? Format::kNan : (code & ~Format::kSign) | (sign & Format::kSign);
}

}  // namespace eaves::cuda
