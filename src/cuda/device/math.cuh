#pragma once

#include <cmath>
#include <numbers>

#include "cuda/device/convert.cuh"

namespace eaves::cuda {

EAVES_DEVICE double max_or_nan(double a, double b) { return a > b || a != a ? a : b; }

EAVES_DEVICE float fast_exp(float x) { return fast_exp2(x * std::numbers::log2e_v<float>); }
EAVES_DEVICE double fast_exp(double x) { return exp(x); }

/// Within 2 ulp for x in [2^-126, 2^126], and zero above.
EAVES_DEVICE float fast_inverse(float x) { return __fdividef(1.0F, x); }
EAVES_DEVICE double fast_inverse(double x) { return 1 / x; }

/// A product that is never fused into a later sum, so that a score minus itself is zero.
EAVES_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
EAVES_DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

/// What to subtract from scores before exp: their peak, or where nothing is visible, what makes all vanish.
template <class C>
EAVES_DEVICE C shift_for(C peak) {
  return peak == -kInfinity<C> ? kInfinity<C> : peak;
}

/// A set of scores as softmax needs it: the largest, and the sum of exp(score - peak).
template <class C>
struct Partial {
  C peak;
  C total;

  /// The total against a peak that is at least this one. A hidden set adds nothing, whatever it holds.
  [[nodiscard]] EAVES_DEVICE C total_under(C higher) const {
    return peak == -kInfinity<C> ? 0 : total * fast_exp(peak - higher);
  }
  [[nodiscard]] EAVES_DEVICE C log_total() const { return peak == -kInfinity<C> ? 0 : std::log(total); }
  [[nodiscard]] EAVES_DEVICE C inverse() const { return peak == -kInfinity<C> ? 0 : 1 / total; }
};

struct Plus {
  template <class C>
  EAVES_DEVICE C operator()(C a, C b) const {
    return a + b;
  }
};

struct Max {
  template <class C>
  EAVES_DEVICE C operator()(C a, C b) const {
    return max_or_nan(a, b);
  }
};

}  // namespace eaves::cuda
