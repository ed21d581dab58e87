#pragma once

#include "cuda/backend.h"

namespace eaves::cuda {

/// Queues the kernel for short rows of narrow elements and returns true, if the problem is of that kind.
bool try_staged(const ConcatProblem& problem, const Queue& queue);

}  // namespace eaves::cuda
