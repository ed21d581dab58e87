#pragma once

#include "cuda/backend.h"

namespace eaves::cuda {

/// Runs a MapProblem whose op is `scale`.
void convert(const MapProblem& problem, const Queue& queue);

}  // namespace eaves::cuda
