#pragma once

#include "cuda/engine/rows/job.h"
#include "cuda/plan/integers.h"

namespace eaves::cuda {

/// A thread takes its columns in quads of neighbours.
inline constexpr int kQuad = 4;
/// It computes on a chunk of quads at a time, which fills so many bytes of registers.
inline constexpr int kChunkBytes = 64;

/// A run that any operation can hold in registers, in any type.
inline constexpr int kHeldColumns = 32;

/// The narrowest team that is worth holding on a full device. Under four lanes it uses a part of each sector:
/// softmax of 64 columns reached 53% of a copy held, and 96% staged. With nothing to write, staging is quicker
/// up to a whole warp (H100).
constexpr int least_held_lanes(const RowTraits& traits) { return traits.written != 0 ? 4 : kWarp; }

/// The longest run that is held, of elements of `width` bytes.
constexpr int held_columns(int held_bytes, int width) { return std::max(kHeldColumns, held_bytes / width); }

/// Rows along an outer axis come many to a tile, so each needs few lanes.
inline constexpr int kOuterLanes = 8;

/// The order in which a row is summed. A row is cut into segments; each lane of a team sums its run of a
/// segment, chunk by chunk; the lanes join in a butterfly; and one team joins the segments. No count of rows
/// and no address enters into it, which is what keeps a row's bits the same in any batch.
struct RowTree {
  int lanes;
  /// The most columns that a lane takes of a segment.
  int run;
  /// Lanes take quads in turn. Otherwise each takes `run` columns in a row, which suits rows of odd length:
  /// they are read by element, and the run is chosen to keep lanes out of each other's banks.
  bool interleaved;
  int64_t segments;

  [[nodiscard]] constexpr int segment() const { return lanes * run; }
  /// The columns between two lanes' first, and between one lane's quads.
  [[nodiscard]] constexpr int lane_step() const { return interleaved ? kQuad : run; }
  [[nodiscard]] constexpr int quad_step() const { return interleaved ? kQuad * lanes : kQuad; }
};

/// For elements of `width` bytes. `outer` rows run along an outer axis, and come many to a tile.
RowTree plan_tree(int64_t columns, int width, const RowTraits& traits, bool outer);

}  // namespace eaves::cuda
