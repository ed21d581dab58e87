#pragma once

// Stands in for src/cuda/device/mma.cuh, which says what each function means.

#include "cuda/device/intrinsics.cuh"
#include "matrices.h"

namespace eaves::cuda {

template <class T>
void multiply_add(std::array<float, 4>& c, const std::array<std::uint32_t, 4>& a,
                  const std::array<std::uint32_t, 2>& b) {
  emulator::multiply_add(dtype_of<T>, c, a, b);
}

template <bool Transpose>
std::array<std::uint32_t, 4> load_matrices(const void* row) {
  // Read here, where the sanitizers see it.
  return emulator::spread_matrices(*static_cast<const emulator::MatrixRow*>(row), Transpose);
}

inline void copy_async_padded(void* shared, const void* global, int bytes) {
  if (bytes == 16) return copy_async(shared, global);
  std::memset(shared, 0, 16);
  if (bytes > 0) std::memcpy(shared, global, bytes);
}

inline void stream_async(void* shared, const void* global, int bytes) {
  copy_async_padded(shared, global, bytes);
}

}  // namespace eaves::cuda
