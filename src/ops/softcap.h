#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/call.h"

namespace eaves {

/// The cap for a kernel, or 0 for none. Kernels divide by it, so it must be a normal number of the compute
/// type: a smaller one is raised, and a larger one is beyond every score.
inline double checked_softcap(const Call& call, std::optional<double> cap, DType compute) {
  if (!cap) return 0;
  if (!(*cap > 0) || !std::isfinite(*cap)) call.refuse("softcap", "be positive and finite", text(*cap));
  if (compute == DType::f64) return std::max(*cap, std::numeric_limits<double>::min());
  return *cap > std::numeric_limits<float>::max() ? 0
                                                  : std::max<double>(*cap, std::numeric_limits<float>::min());
}

}  // namespace eaves
