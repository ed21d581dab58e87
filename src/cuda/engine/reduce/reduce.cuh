#pragma once

// Reductions across threads, in a fixed order. Every thread of the block takes part and gets its result.

#include "cuda/device/index.cuh"
#include "cuda/device/math.cuh"

namespace eaves::cuda {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

/// Over the lanes whose numbers differ only in the bits of [low, high), both powers of two.
template <class C, class Op>
EAVES_DEVICE C reduce_lanes(C value, Op op, int high = kWarp, int low = 1) {
  if (high >= kWarp) {
#pragma unroll
    for (int bit = 1; bit < kWarp; bit *= 2) {
      if (bit >= low) value = op(value, __shfl_xor_sync(kWholeWarp, value, bit));
    }
    return value;
  }
#pragma unroll 1
  for (int bit = low; bit < high; bit *= 2) value = op(value, __shfl_xor_sync(kWholeWarp, value, bit));
  return value;
}

/// A warp's inclusive prefix sum.
template <class Integer>
EAVES_DEVICE Integer sum_up_to_lane(Integer own) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const Integer before = __shfl_sync(kWholeWarp, own, lane_index() - step);
    if (lane_index() >= step) own += before;
  }
  return own;
}

template <class C>
EAVES_DEVICE Partial<C> merge_lanes(const Partial<C>& own, int lanes = kWarp) {
  const C peak = reduce_lanes(own.peak, Max{}, lanes);
  return {peak, reduce_lanes(own.total_under(peak), Plus{}, lanes)};
}

/// Splits a block into teams of `size` threads, `spacing` apart. Neighbouring threads belong to one team
/// (spacing 1) or to neighbouring teams (spacing = teams), whichever makes their accesses adjacent.
struct Teams {
  int size_log2;
  int spacing_log2;

  static constexpr Teams of(int threads, int size, bool members_adjacent) {
    return {log2_of(size), members_adjacent ? 0 : log2_of(threads / size)};
  }
  [[nodiscard]] constexpr int size() const { return 1 << size_log2; }
  [[nodiscard]] EAVES_DEVICE int count() const { return block_threads() >> size_log2; }
  [[nodiscard]] EAVES_DEVICE int member() const { return thread_index() >> spacing_log2 & (size() - 1); }
  [[nodiscard]] EAVES_DEVICE int team() const {
    return spacing_log2 == 0 ? thread_index() >> size_log2 : thread_index() & ((1 << spacing_log2) - 1);
  }

  /// `shared` holds one value for each thread of the block.
  template <class C, class Op>
  EAVES_DEVICE C reduce(C value, Op op, C* shared) const {
    const int low = 1 << spacing_log2;
    const int high = low << size_log2;
    value = reduce_lanes(value, op, high, low);
    const int step = std::max(low, int{kWarp});
    if (high <= step) return value;
    __syncthreads();
    shared[thread_index()] = value;
    __syncthreads();
    const int first = thread_index() & ~(high - step);
    value = shared[first];
    for (int other = step; other < high; other += step) value = op(value, shared[first + other]);
    return value;
  }
};

}  // namespace eaves::cuda
