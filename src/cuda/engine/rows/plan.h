#pragma once

#include <optional>

#include "cuda/plan/device_info.h"
#include "cuda/plan/integers.h"

namespace eaves::cuda {

/// The threads that hold one row in their registers: a power of two of a warp's lanes, a block of any
/// number of warps, or a cluster of such blocks, each with one slice of the row.
struct RowPlan {
  /// Within one block.
  int threads;
  int cluster;
  /// The elements in a block's slice: a whole number of packs.
  int slice;

  /// Two warps' worth of slots for the widest value that a row's threads exchange.
  static constexpr int kExchangeBytes = 2 * kWarp * 16;

  [[nodiscard]] constexpr int lanes() const { return std::min(threads, int{kWarp}); }
  /// `rows` counts slices where rows are cut up without a cluster.
  [[nodiscard]] Grid grid(int64_t rows, int rows_per_group = 1) const;
};

struct RowShape {
  int64_t rows;
  int64_t columns;
  /// The elements in a pack, and the packs that a thread can hold.
  int lanes;
  int packs_per_thread;
  /// Rows that start within a pack touch one pack more.
  bool aligned;

  [[nodiscard]] int64_t packs(int64_t elements) const {
    return ceil_div<int64_t>(elements + (aligned ? 0 : lanes - 1), lanes);
  }
};

/// Nothing if a row does not fit the registers of `device.max_cluster` blocks.
std::optional<RowPlan> plan_rows(const RowShape& shape, const DeviceInfo& device);

}  // namespace eaves::cuda
