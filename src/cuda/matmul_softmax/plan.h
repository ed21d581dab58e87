#pragma once

#include <optional>

#include "cuda/plan/device_info.h"
#include "cuda/plan/integers.h"

namespace eaves::cuda {

inline constexpr int kScoreTileColumns = 64;

/// The columns of one block of the two-pass kernels: all of them, unless that would leave multiprocessors idle.
int64_t split_columns_for(int64_t columns, int64_t bands, const DeviceInfo& device);

/// The warps of the one-pass kernel that a multiprocessor has registers for, and the most blocks in its
/// cluster.
inline constexpr int kOnePassWarps = 8;

struct OnePassShape {
  int64_t batches;
  int64_t rows;
  /// The warps that together hold all of b.
  int64_t warps;
  /// The rows that they take at a time.
  int step;
  int depth;
  bool causal;
};

struct OnePassPlan {
  int warps;
  int cluster;
  int band_rows;
};

/// Nothing where b is too large, or two passes are quicker.
std::optional<OnePassPlan> plan_one_pass(const OnePassShape& shape, const DeviceInfo& device);

}  // namespace eaves::cuda
