#pragma once

#include <string_view>

#include "problem/list.h"

namespace eaves::cpu {

std::string_view instruction_set();

#define EAVES_DECLARE(Problem) void run(const Problem& problem);
EAVES_PROBLEMS(EAVES_DECLARE)
#undef EAVES_DECLARE

}  // namespace eaves::cpu
