#pragma once

#include <optional>

#include "eaves/view.h"

namespace eaves {

struct GemvOptions {
  /// With 0, a and x are not read.
  Scalar alpha = 1.0;
  /// With 0, out is not read.
  Scalar beta = 0.0;
  /// One factor per row of a, in the compute type.
  std::optional<View> row_scale = std::nullopt;
};

/// out = alpha * row_scale * (a @ x) + beta * out. For the transposed product pass a.transposed().
void gemv(const View& a, const View& x, const MutableView& out, const GemvOptions& options = {},
          const Context& context = {});

/// out, a 0-d array of the compute type, becomes the sum of x * y.
void dot(const View& x, const View& y, const MutableView& out, const Context& context = {});

/// out, a 0-d array of the compute type, becomes the Euclidean norm of x, with no overflow on the way.
void nrm2(const View& x, const MutableView& out, const Context& context = {});

/// y += alpha * x. With alpha 0, x is not read.
void axpy(const Scalar& alpha, const View& x, const MutableView& y, const Context& context = {});

/// x *= alpha. NaN stays NaN, with alpha 0 too.
void scal(const Scalar& alpha, const MutableView& x, const Context& context = {});

}  // namespace eaves
