#pragma once

// The gated activations and their derivatives.

#include "core/normal_tail.h"
#include "cpu/simd/exp.h"
#include "problem/map.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

template <class C>
class Gate {
  using V = Vec<C>;

 public:
  explicit Gate(const GateOptions& options)
      : slope_(splat(static_cast<C>(options.slope))),
        cubic_(splat(static_cast<C>(options.cubic))),
        limit_(splat(static_cast<C>(options.limit))),
        up_offset_(splat(static_cast<C>(options.up_offset))),
        normal_(options.normal),
        bends_(options.cubic != 0),
        limits_(options.limit < kInfinity<double>) {}

  [[nodiscard]] HWY_INLINE V forward(V gate, V up) const {
    clamp(gate, up);
    return hn::Mul(activate(gate).value, hn::Add(up, up_offset_));
  }

  HWY_INLINE void backward(V dy, V gate, V up, V& dgate, V& dup) const {
    const auto gate_beyond = hn::Gt(gate, limit_);
    const auto up_beyond = hn::Gt(hn::Abs(up), limit_);
    clamp(gate, up);
    const Activation at = activate(gate);
    dgate = hn::IfThenZeroElse(gate_beyond, hn::Mul(hn::Mul(at.slope, hn::Add(up, up_offset_)), dy));
    dup = hn::IfThenZeroElse(up_beyond, hn::Mul(at.value, dy));
  }

 private:
  struct Activation {
    V value;
    V slope;
  };

  HWY_INLINE void clamp(V& gate, V& up) const {
    if (!limits_) return;
    gate = hn::IfThenElse(hn::Gt(gate, limit_), limit_, gate);
    up = hn::IfThenElse(hn::Gt(hn::Abs(up), limit_), hn::CopySignToAbs(limit_, up), up);
  }

  [[nodiscard]] HWY_INLINE Activation activate(V g) const { return normal_ ? normal(g) : logistic(g); }

  [[nodiscard]] HWY_INLINE Activation logistic(V g) const {
    const V one = splat<C>(1);
    V secant = slope_;
    V tangent = slope_;
    if (bends_) {
      const V bend = hn::Mul(cubic_, hn::Min(hn::Mul(g, g), splat<C>(GateOptions::kLargestSquare)));
      secant = hn::Add(bend, slope_);
      tangent = hn::MulAdd(splat<C>(3), bend, slope_);
    }
    const V z = hn::Mul(g, secant);
    const auto closed = hn::Lt(z, splat<C>(0));
    // exp(-z) would overflow while the result is still in range.
    const V small = exp_of_nonpositive(hn::Neg(hn::Abs(z)));
    const V large = hn::Div(one, hn::Add(small, one));
    const V tail = hn::Mul(g, small);
    return {hn::Mul(hn::IfThenElse(closed, tail, g), large),
            hn::Mul(hn::MulAdd(hn::Mul(tail, large), tangent, hn::IfThenElse(closed, small, one)), large)};
  }

  static HWY_INLINE Activation normal(V g) {
    static constexpr auto kSeries = NormalTail<C>::series();
    constexpr C kCentre = NormalTail<C>::kCentre;
    const V one = splat<C>(1);
    const V t = hn::Div(one, hn::Add(hn::Abs(g), splat(kCentre)));
    const V series = detail::polynomial(hn::NegMulAdd(splat(2 * kCentre), t, one), kSeries);
    const V bell = exp_of_nonpositive(hn::Mul(hn::Mul(g, splat<C>(-0.5)), g));
    const V tail = hn::Mul(bell, hn::Mul(t, series));
    const V opening = hn::IfThenElse(hn::Lt(g, splat<C>(0)), tail, hn::Sub(one, tail));
    return {hn::Mul(g, opening), hn::MulAdd(hn::Mul(g, splat(static_cast<C>(kNormalPeak))), bell, opening)};
  }

  V slope_;
  V cubic_;
  V limit_;
  V up_offset_;
  bool normal_;
  bool bends_;
  bool limits_;
};

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
