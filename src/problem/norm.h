#pragma once

#include "core/operand.h"

namespace eaves {

/// rms_norm, or if `centred` layer_norm. out has x's type and may be exactly x.
struct NormProblem {
  enum Array : std::uint8_t { kOut, kX, kResidual };
  bool centred;
  Input x;
  /// These three may be absent, and have any float type that the compute type holds.
  Input weight;
  Input bias;
  Output residual;
  void* out;
  double eps;
  /// -0 for none, which changes nothing. Only rms_norm has one, and only layer_norm a bias.
  double weight_offset;
  int64_t columns;
  int64_t column_stride[3];
  int64_t weight_stride;
  int64_t bias_stride;
  Axes<3> rows;
};

/// dy and dx have x's type, and dx may be exactly dy. The weight and its two gradients may each be absent.
struct NormBackwardProblem {
  enum Array : std::uint8_t { kDx, kX, kDy };
  bool centred;
  Input x;
  const void* dy;
  Input weight;
  void* dx;
  Output dweight;
  Output dbias;
  double eps;
  double weight_offset;
  int64_t columns;
  int64_t column_stride[3];
  int64_t weight_stride;
  int64_t dweight_stride;
  int64_t dbias_stride;
  Axes<3> rows;
};

}  // namespace eaves
