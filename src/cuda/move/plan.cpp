#include "cuda/move/plan.h"

#include <numeric>
#include <ostream>

#include "cuda/plan/integers.h"

namespace eaves::cuda {

std::optional<StagedConcatPlan> plan_staged_concat(const ConcatProblem& problem, const DeviceInfo& device) {
  constexpr int kMaxRowBytes = 2560;  // H100
  // A pass has at most a pack for each column, and two passes must fit.
  constexpr int kMaxColumns = 1280;
  const auto is_dense = [](const ConcatProblem::Piece& piece) { return piece.row_stride == piece.columns; };
  if (problem.width > 4 || problem.columns > kMaxColumns || problem.columns * problem.width > kMaxRowBytes ||
      problem.pieces.size() > kMaxStagedPieces || problem.out_row_stride != problem.columns ||
      reinterpret_cast<std::uintptr_t>(problem.out) % kPackBytes != 0 ||
      !std::ranges::all_of(problem.pieces, is_dense)) {
    return std::nullopt;
  }
  // Narrower elements need more passes to repay finding their sources.
  const int tile_bytes = problem.width < 4 ? 32768 : 16384;  // H100
  const auto row_bytes = static_cast<int>(problem.columns * problem.width);
  const int fold = kPackBytes / std::gcd(row_bytes, kPackBytes);
  StagedConcatPlan plan{};
  plan.pass_rows = fold * std::max(1, kConcatThreads * kPackBytes / (fold * row_bytes));
  const int pass_bytes = plan.pass_rows * row_bytes;
  const int64_t spread = ceil_div(problem.rows, int64_t{2} * plan.pass_rows * device.multiprocessors);
  plan.block_rows =
      plan.pass_rows * static_cast<int>(std::min<int64_t>(spread, std::max(2, tile_bytes / pass_bytes)));
  for (int i = 0; const ConcatProblem::Piece& piece : problem.pieces) {
    plan.shared_offset[i++] = plan.grid.shared_bytes;
    // A pack more, since a piece is staged at its own misalignment.
    plan.grid.shared_bytes +=
        round_up(plan.block_rows * static_cast<int>(piece.columns) * problem.width, kPackBytes) + kPackBytes;
  }
  // As many threads as leave none idle at the end of a pass.
  const int packs = pass_bytes / kPackBytes;
  plan.grid.threads = round_up(ceil_div(packs, ceil_div(packs, kConcatThreads)), kWarp);
  plan.grid.blocks = ceil_div<int64_t>(problem.rows, plan.block_rows);
  return plan;
}

bool moves_each_piece(const ConcatProblem& problem, const DeviceInfo& device) {
  const int64_t bits =
      reinterpret_cast<std::intptr_t>(problem.out) | (problem.columns | problem.out_row_stride) * problem.width;
  if (problem.rows == 1 || problem.out_row_stride == problem.columns || bits % kPackBytes == 0) return false;
  // A piece must repay its launch, and have runs for a tile.
  const int64_t least_bytes = int64_t{kPackBytes} * device.max_threads * device.multiprocessors;
  return problem.rows * problem.columns * problem.width >= least_bytes * std::ssize(problem.pieces) &&
         std::ranges::all_of(problem.pieces, [&](const ConcatProblem::Piece& piece) {
           return piece.columns * problem.width >= kLineBytes;
         });
}

std::ostream& operator<<(std::ostream& stream, const StagedConcatPlan& plan) {
  return stream << "staged: " << plan.grid.blocks << " blocks of " << plan.grid.threads << " threads and "
                << plan.block_rows << " rows, in passes of " << plan.pass_rows;
}

}  // namespace eaves::cuda
