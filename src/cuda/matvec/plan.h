#pragma once

#include <optional>

#include "cuda/plan/device_info.h"
#include "cuda/plan/divisor.h"

namespace eaves::cuda {

/// The most additions that one accumulator takes, which bounds the rounding error of long sums.
inline constexpr int kMaxChain = 1024;

/// A row-major matrix. Strides count elements.
struct MatrixShape {
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int width;
  /// Of the first element, in bytes from a pack.
  int misalignment;

  [[nodiscard]] int lanes() const { return kPackBytes / width; }
  [[nodiscard]] int64_t packs() const { return ceil_div<int64_t>(columns, lanes()); }
  /// Rows so many apart are equally misaligned.
  [[nodiscard]] int period() const;
  [[nodiscard]] bool aligned() const { return misalignment == 0 && period() == 1; }
  /// With so many rows, which lie end to end, seen as one.
  [[nodiscard]] MatrixShape folded(int fold) const {
    return {ceil_div(rows, fold), columns * fold, row_stride * fold, width, misalignment};
  }
};

/// A team's rows share each pack of the vector.
inline constexpr int kRowsPerTeam = 2;
inline constexpr int kMaxRowTeam = 512;

/// The block of rows that each take a warp or less.
inline constexpr int kShortRowThreads = 128;

/// Sums along the rows: a team of threads takes rows a period apart, or one split of them.
struct RowSumPlan {
  Grid grid;
  /// A power of two up to a warp, or a block of any number of warps.
  int team;
  int team_log2;
  int period;
  SmallDivisor splits;
  int columns_per_split;
  int last_columns;
  /// No two loads share what memory fetches together, so that even short rows can pass L1 by.
  bool whole_fetches;
  /// So many blocks ask for so many columns before the kernel ahead of them has ended.
  int early_blocks;
  int early_columns;
};

/// `aligned` says that the rows and the vector are all whole, aligned packs.
RowSumPlan plan_row_sums(const MatrixShape& matrix, bool aligned, const DeviceInfo& device);

/// The rows for which a team reads each element of the vector once.
inline constexpr int kStagedRows = 4;

/// Sums along short rows: a block copies a span of whole rows to shared memory.
struct StagedRowPlan {
  Grid grid;
  /// A power of two up to a warp.
  int team;
  int rows_per_block;
  /// Of the vector in shared memory, in bytes.
  int vector_offset;
};

/// Nothing where the rows have gaps between them, or are quicker read as packs.
std::optional<StagedRowPlan> plan_staged_rows(const MatrixShape& matrix);

inline constexpr int kColumnThreads = 256;
/// The rows that a thread has in flight.
inline constexpr int kColumnBatch = 8;

/// Sums down the columns: a block takes one strip of packs, over one split of the rows. It reads whole
/// periods of rows side by side, so that a thread's rows are equally misaligned.
struct ColumnSumPlan {
  /// So many rows are seen as one of whole packs; the partial sums unfold them.
  int fold;
  int strip_packs;
  /// The threads along a strip, which are one more than its packs where rows start within packs.
  int lanes;
  /// The rows that a block reads side by side.
  int depth;
  int64_t strips;
  int64_t splits;
  int64_t rows_per_split;
};

/// Whether each thread should sum whole columns, which needs no join and lets it write packs.
bool has_few_rows(const MatrixShape& matrix, const DeviceInfo& device);

/// Rows can be folded only where they have no weights.
ColumnSumPlan plan_column_sums(const MatrixShape& matrix, bool weighted, const DeviceInfo& device);

}  // namespace eaves::cuda
