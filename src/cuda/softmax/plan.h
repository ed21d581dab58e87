#pragma once

#include "cuda/engine/rows/plan.h"

namespace eaves::cuda {

/// The columns that a block takes of a row whose statistics are given, so that no reduction ties it together.
int64_t apply_slice(const RowShape& shape, const DeviceInfo& device);

/// Whether rows take so many threads that too few of them are resident to keep the memory busy.
bool is_crowded(const RowShape& shape, const RowPlan& plan, const DeviceInfo& device);

/// Whether rows of whole packs fill their threads' registers so well that staging them could not be faster.
bool is_snug(const RowShape& shape, const RowPlan& plan, bool plain, const DeviceInfo& device);

/// Whether rows that are only reduced are so long, and so many, that slices repay two more launches.
bool is_better_sliced(int64_t rows, int64_t columns, int width, const DeviceInfo& device);

inline constexpr int kStagedThreads = 128;

/// Rows that wait in shared memory, each for a team of lanes that take a run of its columns each.
struct StagedPlan {
  int team;
  int run;
  int rows_per_block;
};

/// A warp must be able to hold a row.
StagedPlan plan_staged_rows(const RowShape& shape, int width, const DeviceInfo& device);

}  // namespace eaves::cuda
