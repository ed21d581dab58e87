#pragma once

// Stands in for src/cuda/device/warpgroup.cuh, which says what each function means. A product ends at once.

#include "cuda/device/mma.cuh"

namespace eaves::cuda {

using WideAccumulator = std::array<std::array<float, 4>, 8>;

inline void publish_to_products() {}
inline void begin_products() {}
inline void commit_products() {}

template <int Pending>
void wait_for_products(WideAccumulator& /*c*/) {}

template <class T>
void start_product(WideAccumulator& c, const std::array<std::uint32_t, 4>& a, std::uint64_t b, bool adds) {
  if (!adds) c = {};
  emulator::multiply_add_from_shared(dtype_of<T>, c, a, b);
}

}  // namespace eaves::cuda
