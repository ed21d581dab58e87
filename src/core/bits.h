#pragma once

namespace eaves {

/// std::bit_width for code that may run on a GPU. There nvcc silently drops a call to most of the compiler's
/// builtins, which <bit> is made of: std::countr_zero with any libstdc++, and std::bit_width with GCC 15's.
constexpr int bits_of(unsigned number) { return number == 0 ? 0 : 32 - __builtin_clz(number); }

}  // namespace eaves
