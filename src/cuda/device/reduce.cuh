#pragma once

// Reductions across threads, in a fixed order. Every thread of the block takes part and gets its result.

#include "cuda/device/index.cuh"
#include "cuda/device/math.cuh"

namespace eaves::cuda {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

/// Over the lanes whose numbers differ only in the bits of [low, high), both powers of two.
template <class C, class Op>
EAVES_DEVICE C reduce_lanes(C value, Op op, int high = kWarp, int low = 1) {
#pragma unroll
  for (int bit = 1; bit < kWarp; bit *= 2) {
    if (bit >= low && bit < high) value = op(value, __shfl_xor_sync(kWholeWarp, value, bit));
  }
  return value;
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

/// The threads that share one row: a power of two of a warp's lanes, a block of any number of warps, or
/// a cluster of such blocks.
struct RowGroup {
  /// Within one block.
  int threads;
  int cluster;

  /// The dynamic shared memory that combine() needs.
  static constexpr int kSharedBytes = 2 * kWarp * sizeof(Partial<double>);

  [[nodiscard]] constexpr int lanes() const { return std::min(threads, int{kWarp}); }

  /// Call once, early: a block must be running before another may write to it.
  EAVES_DEVICE void announce() const {
    if (cluster > 1) cluster_arrive();
  }

  /// Joins the warps' values with merge(value, lanes), a reduction over lanes. Once per kernel.
  template <class Value, class Merge>
  EAVES_DEVICE Value combine(Value value, const Value& nothing, Merge merge) const {
    auto* slots = reinterpret_cast<Value*>(dynamic_shared());
    const int lane = thread_index() % kWarp;
    if (threads > kWarp) {
      if (lane == 0) slots[thread_index() / kWarp] = value;
      __syncthreads();
      value = merge(lane < threads / kWarp ? slots[lane] : nothing, kWarp);
    }
    if (cluster > 1) {
      slots += kWarp;
      cluster_wait();
      if (thread_index() < cluster) {
        *in_cluster_block(slots + blockIdx.x % cluster, thread_index()) = value;
      }
      cluster_sync();
      value = merge(lane < cluster ? slots[lane] : nothing, kWarp);
    }
    return value;
  }

  template <class C>
  [[nodiscard]] EAVES_DEVICE C sum(C value) const {
    const auto add = [](C term, int count) { return reduce_lanes(term, Plus{}, count); };
    return combine(add(value, lanes()), C{0}, add);
  }
};

}  // namespace eaves::cuda
