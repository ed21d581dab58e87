#pragma once

#include "core/operand.h"

namespace eaves {

/// gemv and column_sum: out[i] = alpha * row_scale[i] * sum_j a[i, j] * x[j] + beta * out[i].
/// An absent x or row_scale means ones. With beta 0, out is not read; with alpha 0, nor are a and x.
/// `terms` runs over j, and may count zero. With an x it has one axis. out has any float type.
struct MatvecProblem {
  enum Array : std::uint8_t { kA, kX };
  Input a;
  Input x;
  Output out;
  int64_t outputs;
  int64_t a_output_stride;
  int64_t out_stride;
  Axes<2> terms;
  Factor alpha;
  Factor beta;
  const void* row_scale;
  int64_t row_scale_stride;
};

/// `count` may be zero; `out` has the compute type.
struct DotProblem {
  DType type;
  const void* x;
  const void* y;
  void* out;
  int64_t count;
  int64_t x_stride;
  int64_t y_stride;
};

struct Nrm2Problem {
  DType type;
  const void* x;
  void* out;
  int64_t count;
  int64_t stride;
};

}  // namespace eaves
