#include "cuda/matvec/plan.h"

#include <numeric>

namespace eaves::cuda {
namespace {

/// Shorter rows share a block: blocks of their own could not be started fast enough.
constexpr int kPacksForBlock = 128;  // H100
/// A misaligned row's edges cost a round of their own, so it goes to fewer threads.
constexpr int kMisalignedRounds = 3;  // H100
constexpr int kEarlyBytes = 8 << 20;  // H100
/// A block's span of short rows. With half as much, fp8 loses up to 17% of an H100's copy.
constexpr int kStagedBytes = 16384;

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

std::optional<StagedRowPlan> plan_staged_rows(const MatrixShape& matrix) {
  const int64_t packs = matrix.packs();
  // Short f64 rows are faster staged, unless they can pass L1 by (H100).
  const bool fits_packs =
      matrix.aligned() && packs >= kRowsPerTeam && (matrix.width < 8 || packs >= 16 || packs % 4 == 0);
  // H100: staged f32 rows of 417 reach 98% of a copy and packs 93%; bf16 rows of 1001 reach 95% and 99%.
  const bool is_short = packs <= (matrix.width < 4 ? 80 : kPacksForBlock);
  if (matrix.row_stride != matrix.columns || !is_short || fits_packs) return std::nullopt;
  const auto columns = static_cast<int>(matrix.columns);
  const int row_bytes = columns * matrix.width;
  const int team =
      power_of_two(ceil_div(row_bytes * kStagedRows * kShortRowThreads, 3 * kStagedBytes / 2), 1, kWarp);
  const int batch = kStagedRows * kShortRowThreads / team;
  const int rows = batch * std::max(1, kStagedBytes / (batch * row_bytes));
  const int vector_offset = round_up(rows * row_bytes, kPackBytes) + kLineBytes;
  const Grid grid{ceil_div<int64_t>(matrix.rows, rows), kShortRowThreads,
                  vector_offset + columns * std::max(4, matrix.width)};
  return StagedRowPlan{grid, team, rows, vector_offset};
}

bool has_few_rows(const MatrixShape& matrix, const DeviceInfo& device) {
  // To reach 90% of an H100's copy, a block that joins its threads' sums needs a batch for each row of a
  // period, or eight batches in fp8. A thread on its own waits for each pair of rows, which only many waves
  // hide.
  const int batches = std::max(matrix.period(), matrix.width == 1 ? 8 : 1);
  const int64_t wave = int64_t{device.multiprocessors} * device.max_threads;
  return matrix.rows < batches * kColumnBatch &&
         (matrix.rows <= kColumnBatch || 2 * batches * matrix.packs() >= matrix.rows * wave);
}

ColumnSumPlan plan_column_sums(const MatrixShape& matrix, bool weighted, const DeviceInfo& device) {
  ColumnSumPlan plan{};
  const int64_t rows_per_partial = int64_t{kScratchRatio} * std::max(4, matrix.width) / matrix.width;
  const bool folds =
      !weighted && matrix.row_stride == matrix.columns && matrix.rows >= matrix.period() * rows_per_partial;
  plan.fold = folds ? matrix.period() : 1;
  const int64_t rows = matrix.folded(plan.fold).rows;
  const int64_t packs = matrix.folded(plan.fold).packs();

  const int period = matrix.period() / plan.fold;
  const int extra_lane = period > 1 || matrix.misalignment != 0 ? 1 : 0;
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
