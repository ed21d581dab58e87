#pragma once

#include <array>
#include <numbers>

#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

namespace detail {

template <class C>
struct ExpTraits;

template <>
struct ExpTraits<float> {
  /// Beyond these the result is 0 and infinity.
  static constexpr float kLeast = -104;
  static constexpr float kMost = 89;
  /// ln 2 in two parts, the first so short that its multiples are exact.
  static constexpr float kLn2High = 0x1.62e4p-1F;
  static constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  /// Minimax for |r| <= ln 2 / 2, highest power first, with a relative error of 9.2e-8.
  static constexpr std::array kSeries = {0x1.0fa7d8p-7F, 0x1.573adp-5F,  0x1.555a6ep-3F,
                                         0x1.fffdc4p-2F, 0x1.fffff6p-1F, 1.0F};
};

template <>
struct ExpTraits<double> {
  static constexpr double kLeast = -746;
  static constexpr double kMost = 710;
  static constexpr double kLn2High = 0x1.62e42feep-1;
  static constexpr double kLn2Low = 0x1.a39ef35793c76p-33;
  /// Taylor's, whose remainder is below 5e-18 there.
  static constexpr std::array kSeries = {
      1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320, 1.0 / 5040,
      1.0 / 720,        1.0 / 120,       1.0 / 24,       1.0 / 6,       1.0 / 2,      1.0,         1.0};
};

/// Adding this rounds to an integer, and leaves that integer in the low bits.
template <class C>
inline constexpr C kRounder = 3ULL << (std::numeric_limits<C>::digits - 2);

/// 2^n from n + kRounder.
template <class C>
HWY_API Vec<C> power_of_two(Vec<C> rounded) {
  const hn::RebindToUnsigned<Tag<C>> du;
  const auto exponent = hn::ShiftLeft<std::numeric_limits<C>::digits - 1>(hn::BitCast(du, rounded));
  return hn::BitCast(Tag<C>(), hn::Add(exponent, hn::BitCast(du, splat<C>(1))));
}

/// Each power's coefficient, highest first.
template <class V, class C, std::size_t Terms>
HWY_API V polynomial(V x, const std::array<C, Terms>& coefficients) {
  V sum = splat(coefficients[0]);
  std::size_t next = 1;
  if constexpr (Terms > 8) {
    // Two chains wait half as long. The last terms, whose rounding matters, stay in one.
    const V square = hn::Mul(x, x);
    V other = splat(coefficients[1]);
    HWY_UNROLL(8)
    for (next = 2; next + 4 <= Terms; next += 2) {
      sum = hn::MulAdd(sum, square, splat(coefficients[next]));
      other = hn::MulAdd(other, square, splat(coefficients[next + 1]));
    }
    sum = hn::MulAdd(sum, x, other);
  }
  HWY_UNROLL(8)
  for (; next < Terms; ++next) sum = hn::MulAdd(sum, x, splat(coefficients[next]));
  return sum;
}

/// exp(x) / 2^n, where n is the integer nearest to x / ln 2.
template <class V>
HWY_API V exp_mantissa(V x, V n) {
  using Traits = ExpTraits<hn::TFromV<V>>;
  const V r = hn::NegMulAdd(n, splat(Traits::kLn2Low), hn::NegMulAdd(n, splat(Traits::kLn2High), x));
  return polynomial(r, Traits::kSeries);
}

}  // namespace detail

/// Right for NaN, both infinities and subnormal results, which Highway's Exp is not.
template <class V>
HWY_API V exp(V x) {
  using C = hn::TFromV<V>;
  using Traits = detail::ExpTraits<C>;
  const V rounder = splat(detail::kRounder<C>);
  const auto vanishes = hn::Lt(x, splat(Traits::kLeast));
#if HWY_ARCH_X86
  x = hn::Min(splat(Traits::kMost), x);  // x86 gives the second operand if it is NaN
#else
  x = hn::IfThenElse(hn::Gt(x, splat(Traits::kMost)), splat(Traits::kMost), x);
#endif
  const V n = hn::Sub(hn::MulAdd(x, splat(std::numbers::log2e_v<C>), rounder), rounder);
  const V series = detail::exp_mantissa(x, n);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (std::is_same_v<C, double>)
    return V{_mm512_maskz_scalef_pd(hn::Not(vanishes).raw, series.raw, n.raw)};
#endif
  // 2^n itself may not be a normal number, but each half of it is.
  const V half = hn::MulAdd(n, splat<C>(0.5), rounder);
  const V rest = hn::Add(hn::Sub(n, hn::Sub(half, rounder)), rounder);
  const V scaled = hn::Mul(series, detail::power_of_two<C>(half));
  return hn::Mul(hn::IfThenZeroElse(vanishes, scaled),
                 hn::IfThenZeroElse(vanishes, detail::power_of_two<C>(rest)));
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
/// AVX-512 splits a power of two into its fraction and its whole part, special values included. Rounding
/// that power costs as much accuracy as rounding x itself would.
HWY_API Vec<float> exp(Vec<float> x) {
  // Minimax for 2^f on [0, 1], with a relative error of 8.3e-8.
  static constexpr std::array kSeries = {0x1.e97502p-10F, 0x1.277852p-7F, 0x1.c91ce6p-5F,
                                         0x1.ebdb56p-3F,  0x1.62e4bap-1F, 1.0F};
  const Vec<float> power = hn::Mul(x, splat(std::numbers::log2e_v<float>));
  const Vec<float> fraction{_mm512_reduce_ps(power.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
  // Lanes that underflow are masked, as each would take a slow microcode path.
  const __mmask16 counts = _mm512_cmp_ps_mask(x.raw, splat(detail::ExpTraits<float>::kLeast).raw, _CMP_NLT_UQ);
  return Vec<float>{_mm512_maskz_scalef_ps(counts, detail::polynomial(fraction, kSeries).raw, power.raw)};
}
#endif

/// The same bits for x <= 0 or NaN. With no overflow to allow for, one fixed lift keeps 2^n normal.
template <class V>
HWY_API V exp_of_nonpositive(V x) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return exp(x);
#else
  using C = hn::TFromV<V>;
  // With the exponent's bias in it too, one shift makes the power of two.
  const V rounder = splat(detail::kRounder<C> + 64 + (std::numeric_limits<C>::max_exponent - 1));
  const V lifted = hn::MulAdd(x, splat(std::numbers::log2e_v<C>), rounder);
  const auto power =
      hn::ShiftLeft<std::numeric_limits<C>::digits - 1>(hn::BitCast(hn::RebindToUnsigned<Tag<C>>(), lifted));
  const V scaled = hn::Mul(detail::exp_mantissa(x, hn::Sub(lifted, rounder)), hn::BitCast(Tag<C>(), power));
  return hn::Mul(hn::IfThenZeroElse(hn::Lt(x, splat(detail::ExpTraits<C>::kLeast)), scaled), splat<C>(0x1p-64));
#endif
}

/// exp(score - shift_for(peak)). That is positive only beside infinity or NaN, where a large one may as well be
/// infinite.
template <class V>
HWY_API V exp_of_shifted(V score, V shift) {
#if HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3
  using C = hn::TFromV<V>;
  constexpr C kOverflows = (std::numeric_limits<C>::max_exponent - 64) * std::numbers::ln2_v<C>;
  return exp_of_nonpositive(hn::Min(splat(kOverflows), hn::Sub(score, shift)));
#else
  return exp(hn::Sub(score, shift));
#endif
}

template <class V>
HWY_API V max_or_nan(V a, V b) {
  return hn::IfThenElse(hn::IsEitherNaN(a, b), splat(kNan<hn::TFromV<V>>), hn::Max(a, b));
}

/// What to subtract from scores before exp: their peak, unless that would turn an infinity into NaN.
template <class V>
HWY_API V shift_for(V peak) {
  return hn::IfThenElseZero(hn::Lt(hn::Abs(peak), splat(kInfinity<hn::TFromV<V>>)), peak);
}

/// The same for `count` peaks, in whole vectors.
template <class C>
void find_shifts(const C* peaks, C* shifts, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<C>) store(shift_for(load<C>(peaks + i)), shifts + i);
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
