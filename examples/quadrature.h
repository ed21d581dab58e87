#pragma once

#include "eaves/view.h"
#include "lanczos.h"

namespace example {

/// z' log(A) z, by Gauss quadrature from a Lanczos run that started at z in arithmetic of this precision.
/// Throws if the run shows that A is not positive definite.
double log_quadrature(const Tridiagonal& run, double epsilon);

struct Estimate {
  double value;
  double standard_error;
};

/// log det A = trace log A, as the mean of z' log(A) z over at least two vectors z of random signs.
Estimate log_determinant(const eaves::View& matrix, int probes, int steps, unsigned seed);

}  // namespace example
