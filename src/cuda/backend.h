#pragma once

#include <string>
#include <vector>

#include "cuda/runtime/queue.h"
#include "problem/list.h"

namespace eaves::cuda {

/// The architectures compiled in; empty in a build without CUDA.
std::string architectures();
/// Empty where there is no driver.
std::vector<std::string> device_names();

#define EAVES_DECLARE(Problem) void run(const Problem& problem, const Queue& queue);
EAVES_PROBLEMS(EAVES_DECLARE)
#undef EAVES_DECLARE

}  // namespace eaves::cuda
