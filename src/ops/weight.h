#pragma once

// The weight of a call: one array of floats, or the several of a Quantized.

#include "eaves/linear.h"
#include "ops/call.h"
#include "problem/linear.h"

namespace eaves {

Plane plane_of(const Argument& array);

/// It refers to the views that it was made from.
class WeightArgument {
 public:
  WeightArgument(const Call& call, const View& floats);
  /// Checks that the arrays fit together.
  WeightArgument(const Call& call, const Quantized& small);

  [[nodiscard]] bool quantized() const { return scales_.present(); }
  /// The floats or the codes.
  [[nodiscard]] const Argument& values() const { return values_; }
  [[nodiscard]] const Argument& scales() const { return scales_; }
  /// (..., M, K), however many codes a byte holds.
  [[nodiscard]] const Dims& shape() const { return shape_; }
  [[nodiscard]] const Weight& first_matrix() const { return first_; }
  /// Along a leading axis, counted from the front.
  [[nodiscard]] std::array<int64_t, Weight::kArrays> strides(int axis) const;

  void require_apart_from(const Target& out) const { out.require_apart(values_, scales_, zeros_, factor_); }
  void require_factor_apart_from(const Target& out) const { out.require_apart(factor_); }

 private:
  Argument values_;
  Argument scales_ = Argument::absent();
  Argument zeros_ = Argument::absent();
  Argument factor_ = Argument::absent();
  Dims shape_;
  Weight first_;
};

}  // namespace eaves
