#pragma once

// The block, or the cluster of blocks, that works on one row, and what its threads work out together.

#include "cuda/device/collectives.cuh"
#include "cuda/engine/reduce/reduce.cuh"
#include "cuda/select/plan.h"

namespace eaves::cuda {

/// The largest of a whole warp's integers, a word at a time.
template <class Wide>
EAVES_DEVICE Wide max_of_lanes(Wide own) {
  Wide largest = 0;
  bool leads = true;
#pragma unroll
  for (int shift = 8 * sizeof(Wide) - 32; shift >= 0; shift -= 32) {
    const auto word = static_cast<uint32_t>(own >> shift);
    const uint32_t best = max_in_warp(leads ? word : 0);
    leads = leads && word == best;
    largest |= Wide{best} << shift;
  }
  return largest;
}

/// Where the running sum over a block's threads first exceeds a target.
struct Crossing {
  int thread;
  /// That thread's own mass, and what is left of the target when it is reached.
  Mass mass;
  Mass rest;
};

/// A kernel makes one before begin_kernel(). Only the first block, the leader, holds results.
class Crew {
  struct Header {
    __uint128_t warp_maxima[kWarp];
    __uint128_t block_maxima[kMostCrewBlocks];
    Mass warp_sums[kWarp];
    /// For sample, which has no registers to spare.
    __uint128_t cut;
    SampleRow options;
    Crossing crossing;
    uint32_t listed;
    uint32_t crowded;
  };
  static_assert(sizeof(Header) <= kCrewHeaderBytes);

 public:
  EAVES_DEVICE explicit Crew(const SelectPlan& plan) : plan(plan) {
    if (thread_index() == 0) header().listed = header().crowded = 0;
    sync();  // which also tells that the other blocks have started
  }

  const SelectPlan& plan;

  [[nodiscard]] EAVES_DEVICE int blocks() const { return plan.grid.cluster; }
  [[nodiscard]] EAVES_DEVICE int block() const { return opaque(static_cast<int>(blockIdx.x)) & (blocks() - 1); }
  [[nodiscard]] EAVES_DEVICE bool leads() const { return block() == 0; }
  [[nodiscard]] EAVES_DEVICE int64_t row() const { return block_index() >> plan.cluster_log2; }
  /// Where a block's share of so many packs starts.
  template <class Count>
  [[nodiscard]] EAVES_DEVICE Count share_start(Count packs, int of_block) const {
    return std::min(packs, ((packs + blocks() - 1) >> plan.cluster_log2) * of_block);
  }

  EAVES_DEVICE void sync() const {
    if (blocks() > 1) return cluster_sync();
    __syncthreads();
  }

  static EAVES_DEVICE Header& header() { return *shared<Header>(0); }
  template <class T>
  static EAVES_DEVICE T* shared(int offset = kCrewHeaderBytes) {
    return reinterpret_cast<T*>(dynamic_shared() + offset);
  }
  template <class T>
  EAVES_DEVICE T* in_leader(T* own) const {
    return leads() ? own : in_cluster_block(own, 0);
  }

  /// The largest of the whole crew's ranks. A kernel calls it once.
  template <class Rank>
  [[nodiscard]] EAVES_DEVICE Rank largest(Rank own) const {
    auto* warps = reinterpret_cast<Rank*>(header().warp_maxima);
    own = max_of_lanes(own);
    if (lane_index() == 0) warps[warp_index()] = own;
    __syncthreads();
    own = max_of_lanes(lane_index() * kWarp < block_threads() ? warps[lane_index()] : 0);
    if (blocks() == 1) return own;
    auto* maxima = reinterpret_cast<Rank*>(header().block_maxima);
    if (thread_index() < blocks()) in_cluster_block(maxima, thread_index())[block()] = own;
    cluster_sync();
    return max_of_lanes(lane_index() < blocks() ? maxima[lane_index()] : 0);
  }

  /// The least and the largest of a block's keys. It takes the place of largest().
  template <class Key>
  static EAVES_DEVICE std::array<Key, 2> range(Key own) {
    auto* warps = reinterpret_cast<std::array<Key, 2>*>(header().warp_maxima);
    std::array<Key, 2> maxima{max_of_lanes<Key>(~own), max_of_lanes(own)};
    if (lane_index() == 0) warps[warp_index()] = maxima;
    __syncthreads();
    if (lane_index() * kWarp < block_threads()) maxima = warps[lane_index()];
    return {~max_of_lanes(maxima[0]), max_of_lanes(maxima[1])};
  }

  struct Sums {
    Mass before;
    Mass total;
  };

  /// A scan of the block's first `count` threads, which alone get sums. A barrier must come between two calls.
  static EAVES_DEVICE Sums scan(Mass own, int count) {
    const bool takes_part = warp_index() * kWarp < count;
    const Mass in_warp = takes_part ? sum_up_to_lane(own) : 0;
    if (lane_index() == kWarp - 1) header().warp_sums[warp_index()] = in_warp;
    __syncthreads();
    if (!takes_part) return {};
    const Mass warps = sum_up_to_lane(lane_index() * kWarp < count ? header().warp_sums[lane_index()] : 0);
    const Mass before = __shfl_sync(kWholeWarp, warps, warp_index() - 1);
    return {(warp_index() > 0 ? before : 0) + in_warp - own, __shfl_sync(kWholeWarp, warps, kWarp - 1)};
  }

  /// target_of(total) must be under the total. Threads from `count` on bring a mass of 0.
  template <class TargetOf>
  static EAVES_DEVICE Crossing crossing(Mass own, int count, TargetOf target_of) {
    const Sums sums = scan(own, count);
    if (own != 0) {
      const Mass rest = target_of(sums.total) - sums.before;
      if (rest < own) header().crossing = {thread_index(), own, rest};
    }
    __syncthreads();
    return header().crossing;
  }
};

}  // namespace eaves::cuda
