#pragma once

// The emulated GPU's global memory. Until begin_kernel() it belongs to the kernel ahead, so it can be locked.

#include <cstddef>

namespace eaves::emulator {

/// Exactly so many bytes, aligned as by cudaMalloc.
void* allocate_global(std::size_t bytes);
void free_global(void* memory);

/// While it is locked, ASan ends the program at a kernel's first access. Without ASan, nothing is checked.
void set_global_locked(bool locked);

/// For the accesses that the emulator makes on a kernel's behalf, which ASan does not see.
bool is_locked(const void* address);

}  // namespace eaves::emulator
