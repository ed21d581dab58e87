#pragma once

#include "cuda/engine/reduce/reduce.cuh"

namespace eaves::cuda {

/// Sums each value, in a fixed order, over the block's threads whose numbers are equal modulo `Classes`. Only
/// the first warp gets the results. A kernel calls it once, with at most kWarp / Classes whole warps.
template <int Classes = 1, class C, std::size_t N>
EAVES_DEVICE std::array<C, N> sum_block(std::array<C, N> sums) {
  __shared__ C shared[N][kWarp];
  const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
  for (std::size_t i = 0; i < N; ++i) {
    const C sum = reduce_lanes(sums[i], Plus{}, kWarp, Classes);
    if (lane < Classes) shared[i][threadIdx.x / kWarp * Classes + lane] = sum;
  }
  __syncthreads();
  if (thread_index() >= kWarp) return sums;
#pragma unroll
  for (std::size_t i = 0; i < N; ++i)
    sums[i] = reduce_lanes(lane / Classes * kWarp < blockDim.x ? shared[i][lane] : 0, Plus{}, kWarp, Classes);
  return sums;
}

}  // namespace eaves::cuda
