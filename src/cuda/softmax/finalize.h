#pragma once

#include <cstdint>

#include "cuda/backend.h"

namespace eaves::cuda {

/// What is written beside a row's peak: one over its sum, or the sum, which is again a partial.
enum class FinalForm : std::uint8_t { inverse, total };

void finalize(const SoftmaxFinalizeProblem& problem, FinalForm form, const Queue& queue);

}  // namespace eaves::cuda
