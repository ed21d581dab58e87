#pragma once

#include <array>
#include <iosfwd>
#include <optional>

#include "cuda/plan/device_info.h"
#include "problem/move.h"

namespace eaves::cuda {

inline constexpr int kConcatThreads = 256;
inline constexpr int kMaxStagedPieces = 16;

struct StagedConcatPlan {
  Grid grid;
  /// A pass covers so many rows, which make a whole number of packs.
  int pass_rows;
  int block_rows;
  std::array<int, kMaxStagedPieces> shared_offset;
};

/// Nothing unless the rows are short and contiguous, and their elements have at most four bytes.
std::optional<StagedConcatPlan> plan_staged_concat(const ConcatProblem& problem, const DeviceInfo& device);

/// Whether each piece is better moved alone, since the output's rows start within packs, and tiles realign
/// them.
bool moves_each_piece(const ConcatProblem& problem, const DeviceInfo& device);

std::ostream& operator<<(std::ostream& stream, const StagedConcatPlan& plan);

}  // namespace eaves::cuda
