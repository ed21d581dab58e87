#pragma once

#include "core/operand.h"

namespace eaves {

/// out has x's type and may be exactly x. weight and residual have x's type or the compute type.
struct RmsNormProblem {
  enum Array : std::uint8_t { kOut, kX, kResidual };
  Input x;
  Input weight;
  Output residual;
  void* out;
  double eps;
  int64_t columns;
  int64_t column_stride[3];
  int64_t weight_stride;
  Axes<3> rows;
};

}  // namespace eaves
