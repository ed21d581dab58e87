#include "cuda/matvec/plan.h"

#include <numeric>

namespace eaves::cuda {
namespace {

/// Shorter rows share a block: blocks of their own could not be started fast enough.
constexpr int kPacksForBlock = 128;  // H100
/// A misaligned row's edges cost a round of their own, so it goes to fewer threads.
constexpr int kMisalignedRounds = 3;  // H100
constexpr int kEarlyBytes = 8 << 20;  // H100

/// The narrowest strip of packs that a block takes from a wide matrix.
constexpr int kStripPacks = 16;  // H100
/// Blocks for each multiprocessor, where the partial sums stay small enough.
constexpr int kColumnBlocks = 6;  // H100
/// The partial sums take at most one part in so many of the matrix's bytes.
constexpr int kScratchRatio = 64;

int team_for(const MatrixShape& matrix, bool aligned, const DeviceInfo& device) {
  const int64_t packs = matrix.packs();
  if (packs < kPacksForBlock) {
    // Narrow elements take more instructions, so fewer threads should repeat the rest. But a round of loads
    // is best a whole line.
    const int team = power_of_two(ceil_div<int64_t>(packs, matrix.width < 4 ? 3 : 2), kRowsPerTeam, kWarp);
    constexpr int kLinePacks = kLineBytes / kPackBytes;
    return packs >= kLinePacks ? std::max(team, kLinePacks)
                               : power_of_two(ceil_div<int64_t>(packs, 2), kRowsPerTeam, kWarp);
  }
  // As many threads as leave none idle in the last round.
  const int64_t rounds = std::max<int64_t>(aligned ? 1 : kMisalignedRounds,
                                           ceil_div<int64_t>(packs, std::min(kMaxRowTeam, device.max_threads)));
  return static_cast<int>(round_up<int64_t>(ceil_div(packs, rounds), kWarp));
}

}  // namespace

int MatrixShape::period() const { return lanes() / static_cast<int>(std::gcd<int64_t>(lanes(), row_stride)); }

RowSumPlan plan_row_sums(const MatrixShape& matrix, bool aligned, const DeviceInfo& device) {
  RowSumPlan plan{};
  plan.team = team_for(matrix, aligned, device);
  plan.team_log2 = log2_of(plan.team);
  plan.period = matrix.period();
  const int threads = plan.team > kWarp ? plan.team : kShortRowThreads;
  const int group = kRowsPerTeam * plan.period;
  const int64_t teams = matrix.rows / group * plan.period + std::min<int64_t>(matrix.rows % group, plan.period);
  const int64_t tiles = ceil_div<int64_t>(teams, threads / plan.team);

  // A second launch pays only where the rows alone leave most of the GPU idle, or run for long.
  const int64_t chain = ceil_div<int64_t>(matrix.packs(), plan.team);
  const int64_t resident = int64_t{device.multiprocessors} * std::max(1, 2 * device.max_threads / threads);
  const int64_t to_fill =
      plan.team > kWarp ? std::min(chain / 4, (chain > 16 ? 4 * resident : resident / 2) / tiles) : 1;
  const int64_t wanted = std::max({int64_t{1}, to_fill, ceil_div<int64_t>(chain * matrix.lanes(), kMaxChain)});
  plan.columns_per_split = static_cast<int>(ceil_div(chain, wanted)) * plan.team * matrix.lanes();
  const int64_t splits = ceil_div<int64_t>(matrix.columns, plan.columns_per_split);
  plan.splits = SmallDivisor(splits);
  plan.last_columns = static_cast<int>(matrix.columns - (splits - 1) * plan.columns_per_split);
  plan.grid = {tiles * splits, threads};
  constexpr int kFetchBytes = 2 * kSectorBytes;
  plan.whole_fetches = aligned && plan.team * kPackBytes % kFetchBytes == 0 &&
                       matrix.row_stride * matrix.width % kFetchBytes == 0;

  plan.early_columns = static_cast<int>(std::min<int64_t>(matrix.columns, 4 * plan.team * matrix.lanes()));
  plan.early_blocks = kEarlyBytes / (plan.early_columns * matrix.width * kRowsPerTeam * (threads / plan.team));
  return plan;
}

ColumnSumPlan plan_column_sums(const MatrixShape& matrix, bool weighted, const DeviceInfo& device) {
  ColumnSumPlan plan{};
  const int64_t rows_per_partial = int64_t{kScratchRatio} * std::max(4, matrix.width) / matrix.width;
  const bool folds =
      !weighted && matrix.row_stride == matrix.columns && matrix.rows >= matrix.period() * rows_per_partial;
  plan.fold = folds ? matrix.period() : 1;
  const int64_t rows = ceil_div<int64_t>(matrix.rows, plan.fold);
  const int64_t packs = ceil_div<int64_t>(matrix.columns * plan.fold, matrix.lanes());

  plan.reads_aligned = plan.fold == matrix.period() || rows >= kColumnBatch * matrix.period();
  const int period = plan.reads_aligned ? matrix.period() / plan.fold : 1;
  const int extra_lane = plan.reads_aligned && (period > 1 || matrix.misalignment != 0) ? 1 : 0;
  const int64_t most_splits = std::max<int64_t>(1, rows / rows_per_partial);
  // Few rows need wide strips to occupy a block, and narrow rows are best read whole.
  int wanted_lanes = packs > 4 * kColumnThreads ? 4 * kStripPacks : (1 + extra_lane) * kStripPacks;
  wanted_lanes = std::max(wanted_lanes, kColumnThreads / power_of_two(rows / kColumnBatch, 1, kColumnThreads));
  if (packs <= kColumnThreads / 3 && most_splits >= device.multiprocessors) wanted_lanes = kColumnThreads;
  const int widest = std::min(wanted_lanes, kColumnThreads / period) - extra_lane;
  plan.strips = ceil_div<int64_t>(packs, widest);
  plan.strip_packs =
      plan.strips == 1 || extra_lane > 0 ? static_cast<int>(ceil_div(packs, plan.strips)) : widest;
  plan.lanes = plan.strip_packs + extra_lane;
  const int depth = plan.depth = kColumnThreads / plan.lanes / period * period;
  // Whole waves of blocks where the strips allow, and otherwise enough that the last wave hardly counts.
  const int64_t blocks = int64_t{kColumnBlocks} * device.multiprocessors;
  const int64_t to_fill = std::min(
      most_splits, blocks / plan.strips >= 8 ? blocks / plan.strips : ceil_div(2 * blocks, plan.strips));
  plan.rows_per_split =
      std::min<int64_t>(round_up(ceil_div(rows, to_fill), kColumnBatch * depth), depth * kMaxChain);
  plan.splits = ceil_div(rows, plan.rows_per_split);
  return plan;
}

}  // namespace eaves::cuda
