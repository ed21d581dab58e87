#pragma once

#include <cstdint>

namespace eaves::cuda {

/// What a plan may assume of the GPU and of the code that was built for it.
struct DeviceInfo {
  int multiprocessors;
  int max_shared_bytes;
  /// The most threads that a plan gives one row; tests lower it so that short rows reach every plan.
  int max_threads;
  /// Blocks in a cluster; 1 before sm_90.
  int max_cluster;
  bool dependent_launch;
  /// The memory's nominal rate, in GB/s.
  int bandwidth;
};

struct Grid {
  std::int64_t blocks;
  int threads;
  int shared_bytes = 0;
  /// So many consecutive blocks form a cluster.
  int cluster = 1;
};

}  // namespace eaves::cuda
