#pragma once

#include "cuda/engine/rows/plan.h"

namespace eaves::cuda {

/// A thread holds two rows' runs of two operands, for which it needs 128 registers, or in f64 twice as many.
/// Not measured.
constexpr int summing_threads(int compute_width) { return compute_width == sizeof(double) ? 256 : 512; }
inline constexpr int kSummingRunBytes = 64;
/// Runs are whole chunks of so many columns.
inline constexpr int kSummingChunk = 8;

/// The most rows that a thread adds up, which bounds the error of its sums.
inline constexpr int kMostSummingTurns = 1024;

/// The plan for sum_rows, of rows of unit stride. It has a tree of its own.
RowPlan plan_summing(const RowJob& job, const RowTraits& traits, const DeviceInfo& device);

}  // namespace eaves::cuda
