#pragma once

#include <optional>

#include "cuda/engine/rows/plan.h"

namespace eaves::cuda {

/// A thread holds two rows' runs of two operands, for which it needs 128 registers. Not measured.
inline constexpr int kSummingThreads = 512;
inline constexpr int kSummingRunBytes = 64;
/// Runs are whole chunks of so many columns.
inline constexpr int kSummingChunk = 8;

/// The most rows that a thread adds up, which bounds the error of its sums.
inline constexpr int kMostSummingTurns = 1024;

/// The plan for sum_rows, if the job sums columns and that kernel takes it. It has a tree of its own, so it
/// takes either all rows of unit stride that have some length and type, or none.
std::optional<RowPlan> plan_summing(const RowJob& job, const RowTraits& traits, const DeviceInfo& device);

}  // namespace eaves::cuda
