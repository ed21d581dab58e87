#pragma once

// The gated activations and their derivatives.

#include "core/normal_tail.h"
#include "cuda/device/math.cuh"
#include "problem/map.h"

namespace eaves::cuda {

/// Like fast_exp, but a subnormal result is kept.
EAVES_DEVICE float gradual_exp(float x) { return exp2f(x * std::numbers::log2e_v<float>); }
EAVES_DEVICE double gradual_exp(double x) { return exp(x); }

template <class C>
class Gate {
 public:
  struct Logistic {};
  struct Normal {};

  explicit Gate(const GateOptions& options)
      : normal_(options.normal),
        slope_(static_cast<C>(options.slope)),
        cubic_(static_cast<C>(options.cubic)),
        limit_(static_cast<C>(options.limit)),
        up_offset_(static_cast<C>(options.up_offset)) {}

  /// Calls body(form) with what the next two take.
  EAVES_DEVICE void choose(auto body) const { normal_ ? body(Normal{}) : body(Logistic{}); }

  [[nodiscard]] EAVES_DEVICE C forward(C gate, C up, auto form) const {
    return activate(limited(gate), form).value * shifted(up);
  }

  /// dgate and dup.
  [[nodiscard]] EAVES_DEVICE Values<C, 2> backward(C dy, C gate, C up, auto form) const {
    const Activation at = activate(limited(gate), form);
    return {gate > limit_ ? 0 : at.slope * shifted(up) * dy, std::abs(up) > limit_ ? 0 : at.value * dy};
  }

 private:
  struct Activation {
    C value;
    C slope;
  };

  [[nodiscard]] EAVES_DEVICE C limited(C x) const { return -max_or_nan(-x, -limit_); }
  [[nodiscard]] EAVES_DEVICE C shifted(C up) const { return max_or_nan(limited(up), -limit_) + up_offset_; }

  [[nodiscard]] EAVES_DEVICE Activation activate(C g, Logistic /*form*/) const {
    const C bend = cubic_ * std::fmin(g * g, C{GateOptions::kLargestSquare});
    const C z = g * (slope_ + bend);
    // exp(-z) would overflow while the result is still in range.
    const C small = gradual_exp(-std::abs(z));
    const C large = fast_inverse(1 + small);
    const C tail = g * small;
    return {(z < 0 ? tail : g) * large,
            std::fma(tail * large, std::fma(C{3}, bend, slope_), z < 0 ? small : 1) * large};
  }

  static EAVES_DEVICE Activation activate(C g, Normal /*form*/) {
    constexpr auto kSeries = NormalTail<C>::series();
    constexpr C kCentre = NormalTail<C>::kCentre;
    const C t = fast_inverse(std::abs(g) + kCentre);
    const C s = std::fma(-2 * kCentre, t, C{1});
    C series = kSeries[0];
#pragma unroll
    for (std::size_t i = 1; i < kSeries.size(); ++i) series = std::fma(series, s, kSeries[i]);
    const C bell = gradual_exp(g * C{-0.5} * g);
    const C tail = bell * (t * series);
    const C opening = g < 0 ? tail : 1 - tail;
    return {g * opening, std::fma(g * static_cast<C>(kNormalPeak), bell, opening)};
  }

  bool normal_;
  C slope_;
  C cubic_;
  C limit_;
  C up_offset_;
};

}  // namespace eaves::cuda
