#pragma once

// Which rows and columns a block takes, and where they lie in memory and in shared memory.

#include "cuda/device/bulk.cuh"
#include "cuda/device/index.cuh"
#include "cuda/device/lookahead.cuh"
#include "cuda/engine/rows/plan.h"

namespace eaves::cuda {

/// A plan with its arrays, as a kernel takes it.
struct RowLaunch : RowPlan {
  int64_t columns;
  int slice_columns;
  int ragged;
  /// A bit for each operand that is moved as spans, and that is moved otherwise.
  unsigned spans = 0;
  unsigned strided = 0;
  /// And for each that is copied in bulk, and that differs from row to row.
  unsigned bulk = 0;
  unsigned varying = 0;
  int lanes_log2;
  /// The tree: the columns of a segment, between two lanes' first, and between a lane's quads.
  int segment_columns;
  int lane_step;
  int quad_step;
  int quad_step_log2;
  /// The tree's segments, as many as can be joined on the chip.
  int segments;
  /// The fewest lanes that have one each of a block's segments, and of a cluster's blocks.
  int joining_lanes;
  int joining_blocks;
  /// A bit for the DType that every float operand has, if there is one; and whether all quads are aligned.
  unsigned common_type;
  int all_aligned = 1;
  SmallDivisor slice_count;
  /// The bands, or the tiles of a band: whichever neighbouring blocks step through.
  SmallDivisor adjacent_count;
  SmallDivisor teams_of_a_row;
  std::byte* data[kMaxRowOperands];
  Extent extents[kMaxRowOperands];
  Indexer<kRowArrays, kMaxRank> rows;

  RowLaunch(const RowJob& job, const RowPlan& plan)
      : RowPlan(plan),
        columns(job.columns),
        slice_columns(slice_segments * tree.segment()),
        ragged(job.ragged),
        lanes_log2(log2_of(tree.lanes)),
        segment_columns(tree.segment()),
        lane_step(tree.lane_step()),
        quad_step(tree.quad_step()),
        quad_step_log2(log2_of(quad_step)),
        segments(static_cast<int>(std::min<int64_t>(tree.segments, std::numeric_limits<int>::max()))),
        joining_lanes(power_of_two(row_teams, 1, kWarp)),
        joining_blocks(power_of_two(grid.cluster, 1, kWarp)),
        common_type(job.has_one_type() ? 1U << static_cast<int>(operands[0].type) : 0),
        slice_count(slices),
        adjacent_count(bands_adjacent ? job.rows.count() / band_rows : ceil_div<int64_t>(band_rows, tile_rows)),
        teams_of_a_row(row_teams),
        rows(job.rows) {
    for (int array = 0; array < kMaxRowOperands; ++array) {
      data[array] = static_cast<std::byte*>(const_cast<void*>(job.operands[array].data));
      extents[array] = extent_of(data[array], operands[array].width, job.rows, array, columns);
      const Staging& staging = operands[array];
      if (staging.mover == Mover::absent || staging.mover == Mover::sums) continue;
      if (ragged || axes_of(job.rows, array).rank > 1 || staging.row_stride != 0) varying |= 1U << array;
      if (staging.bulk) bulk |= 1U << array;
      if (!staging.aligned_quads) all_aligned = 0;
      (staging.mover == Mover::spans ? spans : strided) |= 1U << array;
    }
  }

  [[nodiscard]] EAVES_DEVICE bool all_of(DType type) const {
    return (common_type >> static_cast<int>(type) & 1) != 0;
  }

  /// How many columns of a lane's run lie within so many of its first.
  [[nodiscard]] EAVES_DEVICE int run_below(int limit, int step_log2) const {
    const int reach = std::max(0, limit);
    return std::min(tree.run,
                    (reach >> step_log2) * kQuad + std::min(int{kQuad}, reach & ((1 << step_log2) - 1)));
  }

  /// Whether a lane's run has the column so many after its first.
  [[nodiscard]] EAVES_DEVICE bool run_has(int offset) const {
    const int in_quad = offset & (quad_step - 1);
    return offset >= 0 && in_quad < kQuad && (offset >> quad_step_log2) * kQuad + in_quad < tree.run;
  }

  /// Leaves one block for each tile of rows, which has no columns to move.
  void finish_without_columns() {
    tasks = grid.blocks /= slices;
    slice_count = SmallDivisor(1);
    columns = 0;
  }
};

/// Where a block's tile lies. One warp works that out, and leaves it at the start of shared memory.
struct Tile {
  struct Place {
    int64_t first_row;
    int64_t first_column;
    int rows;
    int columns;
    int slice;
  };
  struct alignas(kPackBytes) Operand {
    /// From the array's start, since the compiler could not tell where a stored pointer leads.
    int64_t offset;
    /// Where the first row starts in shared memory.
    int origin;
    /// The rows to move, or one for a flat tile; and the elements in each.
    int spans;
    int span;
  };
  Place place;
  BulkLoads loads;
  Operand operands[kMaxRowOperands];

  static EAVES_DEVICE Tile& of_block() { return *reinterpret_cast<Tile*>(dynamic_shared()); }

  /// In a ragged job, how many of each row's columns in this tile count.
  static EAVES_DEVICE int* visible() { return reinterpret_cast<int*>(dynamic_shared() + kTileHeaderBytes); }
};
static_assert(sizeof(Tile) <= kTileHeaderBytes);

EAVES_DEVICE Tile::Place place_of(const RowLaunch& launch, int task) {
  const auto [tile, slice] = launch.slice_count.divide(task);
  const auto [far, near] = launch.adjacent_count.divide(tile);
  const int64_t in_band = int64_t{launch.bands_adjacent ? far : near} * launch.tile_rows;
  const int64_t first_column = int64_t{slice} * launch.slice_columns;
  return {(launch.bands_adjacent ? near : far) * launch.band_rows + in_band, first_column,
          at_most(launch.band_rows - in_band, launch.tile_rows),
          at_most(launch.columns - first_column, launch.slice_columns), slice};
}

EAVES_DEVICE std::byte* locate_row(const RowLaunch& launch, int array, const Tile::Place& place, int row) {
  const Staging& staging = launch.operands[array];
  return launch.data[array] + launch.rows.offset(place.first_row + row, array) * staging.width +
         place.first_column * staging.column_stride;
}

/// A thread for each operand fills in Tile::of_block().
EAVES_DEVICE void locate_tile(const RowLaunch& launch, int task, int array) {
  const Tile::Place place = place_of(launch, task);
  const Staging& staging = launch.operands[array];
  std::byte* memory = locate_row(launch, array, place, 0);
  const bool is_spans = staging.mover == Mover::spans;
  if (array == 0) Tile::of_block().place = place;
  if (array == 0 && launch.bulk != 0) Tile::of_block().loads.open();
  Tile::of_block().operands[array] = {
      memory - launch.data[array], staging.offset + (is_spans ? misalignment(memory) : 0),
      staging.flat || staging.pitch == 0 ? 1 : place.rows, (staging.flat ? place.rows : 1) * place.columns};
}

EAVES_DEVICE std::byte* row_in_shared(const RowLaunch& launch, int array, int row) {
  const Staging& staging = launch.operands[array];
  return dynamic_shared() +
         (Tile::of_block().operands[array].origin + row * staging.pitch + (row >> 2) * staging.skew);
}

EAVES_DEVICE std::byte* row_in_memory(const RowLaunch& launch, int array, int row) {
  const Staging& staging = launch.operands[array];
  if (!staging.linear) return locate_row(launch, array, Tile::of_block().place, row);
  return launch.data[array] +
         (Tile::of_block().operands[array].offset + static_cast<unsigned>(row) * staging.row_stride);
}

/// One warp asks L2 for the tile of a block that will run a little later.
EAVES_DEVICE void prefetch_later_tile(const RowLaunch& launch, int task, int lane) {
  constexpr int kSlots = std::bit_ceil(unsigned{kMaxRowOperands});
  const int64_t later = task + launch.blocks_ahead;
  const int array = lane % kSlots;
  if (later >= launch.tasks) return;
  const Tile::Place place = place_of(launch, static_cast<int>(later));
#pragma unroll 1
  for (int transposed = 0; (launch.prefetched & launch.strided) >> transposed != 0; ++transposed) {
    if (((launch.prefetched & launch.strided) >> transposed & 1) == 0) continue;
    // The tile is a line for each column.
    const int64_t stride = launch.operands[transposed].column_stride;
    const std::byte* line = locate_row(launch, transposed, place, 0) + lane * stride;
#pragma unroll 1
    for (int column = lane; column < place.columns; column += kWarp, line += kWarp * stride)
      prefetch_to_l2(line);
  }
  if (((launch.prefetched & launch.spans) >> array & 1) == 0) return;
  const Staging& staging = launch.operands[array];
#pragma unroll 1
  for (int row = lane / kSlots; row < (staging.contiguous ? 1 : place.rows); row += kWarp / kSlots) {
    prefetch_span(locate_row(launch, array, place, row),
                  (staging.contiguous ? place.rows : 1) * place.columns * staging.width);
  }
}

}  // namespace eaves::cuda
