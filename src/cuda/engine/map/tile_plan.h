#pragma once

// The tiles of map_tiled. Columns run along the output's innermost axis, and rows along one other axis.

#include <optional>

#include "cuda/plan/device_info.h"
#include "cuda/plan/divisor.h"
#include "problem/map.h"

namespace eaves::cuda {

inline constexpr int kMaxTileThreads = 256;
/// The blocks on a multiprocessor, some of which load while the others compute.
inline constexpr int kResidentTiles = 5;

/// How an input's part of a tile lies in shared memory. Each element is as misaligned there as it is in the
/// array, so whole packs are copied, whatever the element's type.
struct StagedInput {
  enum class Runs : std::uint8_t { one, rows, columns };
  /// How the elements of a pack of the output follow each other. `wrapping` ones go on into the next row.
  enum class Access { absent, broadcast, contiguous, strided, wrapping };
  Runs runs;
  Access access;
  int width;
  /// The address bits that keep a contiguous pack from being read whole.
  int pack_mask;
  int swizzle_shift;
  /// Where the tile's first element lies, less its misalignment.
  int origin;
  /// In bytes of shared memory.
  int row_step;
  int column_step;
  /// From the end of a row of a flat tile.
  int next_row;
  /// The most packs that one run touches.
  SmallDivisor packs;
  /// In bytes of the array.
  int64_t run_stride;
  int64_t column_stride;
};

struct MapTile {
  int rows;
  int columns;
  /// Writing part of a sector is slow. So each row of a tile starts at the sector that holds its first column,
  /// and up to so many columns before the tile are staged too.
  int halo;
  /// The tile has whole rows that follow each other in the output, and is written as one line.
  bool flat;
  /// Of a line: a row, or all of a flat tile.
  SmallDivisor packs;
  /// In a flat tile: its columns, and a bit for each multiple of them.
  SmallDivisor period;
  uint32_t row_ends;
  /// The first output's elements in a sector, less one, and how many lie before the array in its first.
  uint32_t sector_mask;
  uint32_t out_lead;
  int64_t all_rows;
  int64_t all_columns;
  int64_t out_row_stride[MapArrays::kMaxOutputs];
  StagedInput in[MapArrays::kMaxInputs];
};

struct TilePlan {
  /// Two more arrays of `tiles`, whose offsets are a tile's first row and column.
  static constexpr int kRow = MapArrays::kArrays;
  static constexpr int kColumn = kRow + 1;

  Grid grid;
  /// The elements that a thread stores at once.
  int lanes;
  MapTile tile;
  Axes<kColumn + 1> tiles;
};

/// Nothing if an output has no runs, an input is too sparse, or no two axes make a tile worth a block.
std::optional<TilePlan> plan_tiles(const MapArrays& arrays, const DeviceInfo& device);

}  // namespace eaves::cuda
