#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/call.h"

namespace eaves {

/// The cap, or 0 for none.
inline double checked_softcap(const Call& call, std::optional<double> cap) {
  if (cap && (!(*cap > 0) || !std::isfinite(*cap)))
    call.refuse("softcap", "be positive and finite", text(*cap));
  return cap.value_or(0);
}

/// The same as a normal number of the compute type, for scores on their way to exp. That cannot tell a smaller
/// cap from the least normal one, and a larger cap is beyond every score.
inline double checked_score_cap(const Call& call, std::optional<double> given, DType compute) {
  const double cap = checked_softcap(call, given);
  if (cap == 0) return 0;
  if (compute == DType::f64) return std::max(cap, std::numeric_limits<double>::min());
  return cap > std::numeric_limits<float>::max() ? 0 : std::max<double>(cap, std::numeric_limits<float>::min());
}

}  // namespace eaves
