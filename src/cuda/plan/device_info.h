#pragma once

#include <algorithm>
#include <cstdint>

namespace eaves::cuda {

/// The architecture that the kernels are tuned on.
inline constexpr int kHopper = 90;

/// The bytes that other blocks read before a prefetch to L2 is used. Tuned on an H100.
inline constexpr int kLookaheadBytes = 3 << 20;

/// The most blocks of a cluster, on any GPU.
inline constexpr int kLargestCluster = 16;

/// What a plan may assume of the GPU and of the code that was built for it.
struct DeviceInfo {
  int multiprocessors;
  int max_shared_bytes;
  /// The most threads that a plan gives one row; tests lower it so that short rows reach every plan.
  int max_threads;
  /// Blocks in a cluster; 1 before sm_90.
  int max_cluster;
  /// What the kernels were compiled from: 80 for compute_80, and so on.
  int architecture;
  /// The memory's nominal rate, in GB/s.
  int bandwidth;
  /// A Hopper GPU that runs Hopper's code. Later ones, which can compile its PTX, have no warpgroup products.
  bool runs_sm_90a = false;
  /// For each size of cluster, the multiprocessors that it leaves idle, since it cannot span two groups of
  /// them.
  std::uint8_t stranded[kLargestCluster + 1] = {};

  /// The clusters that run at once, if each block fills a multiprocessor.
  [[nodiscard]] constexpr int resident_clusters(int blocks) const {
    return std::max(1, (multiprocessors - stranded[blocks]) / blocks);
  }

  /// Without these, kernels also have no dependent launch, and cooperative grids stand in for clusters.
  [[nodiscard]] constexpr bool has_hopper_features() const { return architecture >= kHopper; }

  /// Each multiprocessor has over 30 GB/s to keep up with, as on an H200, so instructions bound more kernels.
  [[nodiscard]] constexpr bool has_fast_memory() const { return bandwidth > 30 * multiprocessors; }

  /// Several blocks together get more of a multiprocessor's shared memory than one may ask for, if they have no
  /// static part.
  [[nodiscard]] constexpr int pooled_shared_bytes() const { return max_shared_bytes + 12 * 1024; }
};

struct Grid {
  std::int64_t blocks;
  int threads;
  int shared_bytes = 0;
  /// So many consecutive blocks form a cluster.
  int cluster = 1;
  /// All blocks run at once. A cluster is then only a group of them that meets in cooperative_sync().
  bool cooperative = false;
};

}  // namespace eaves::cuda
