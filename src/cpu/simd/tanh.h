#pragma once

#include "cpu/simd/exp.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// Within a few ulp, small arguments included.
template <class V>
HWY_API V tanh(V x) {
  using C = hn::TFromV<V>;
  // Taylor's for 2 sinh(x) / x in x^2, whose remainder is below 5e-17 up to 1/2.
  static constexpr std::array<C, 7> kSeries = {
      C{2} / 6227020800, C{2} / 39916800, C{2} / 362880, C{2} / 5040, C{2} / 120, C{2} / 6, 2};
  const V one = splat<C>(1);
  const V size = hn::Abs(x);
  const V small = exp_of_nonpositive(hn::Neg(size));
  // 1 - small^2 cancels near zero, where it equals 2 sinh(size) * small.
  const V near = hn::Mul(hn::Mul(size, small), detail::polynomial(hn::Mul(x, x), kSeries));
  const V numerator = hn::IfThenElse(hn::Lt(size, splat<C>(0.5)), near, hn::NegMulAdd(small, small, one));
  return hn::CopySign(hn::Div(numerator, hn::MulAdd(small, small, one)), x);
}

/// cap * tanh(x / cap).
template <class V>
HWY_API V softcap(V x, V cap) {
  // Where tanh changes nothing, the ratio may have lost its digits to underflow.
  const V ratio = hn::Div(x, cap);
  const auto changes = hn::Gt(hn::Mul(ratio, ratio), splat(std::numeric_limits<hn::TFromV<V>>::epsilon()));
  return hn::IfThenElse(changes, hn::Mul(cap, tanh(ratio)), x);
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
