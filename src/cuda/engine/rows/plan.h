#pragma once

// A block takes a tile of rows, in registers or in shared memory. The layout of an array decides only how its
// tile is moved, and the number of rows only who computes what.

#include <iosfwd>

#include "cuda/engine/rows/job.h"
#include "cuda/engine/rows/tree.h"
#include "cuda/plan/device_info.h"

namespace eaves::cuda {

/// Shared memory begins with where the tile lies.
inline constexpr int kTileHeaderBytes = 256;

/// In a cluster, its Mailbox lies just before the states.
inline constexpr int kMailboxBytes = 16;

/// Columns are then counted in an int.
inline constexpr int kLongestHeldRow = 1 << 30;

enum class RowDriver : int {
  thread,       // a thread holds a short row in a few registers
  warp,         // a team of a warp's lanes holds a row
  block,        // several teams share a row
  cluster,      // several blocks share a row, and exchange their segments' states
  cooperative,  // the same where there are no clusters, through global memory
  split,        // the blocks of a row do not meet, so it is read again for each pass
};

enum class Mover : int {
  absent,
  spans,      // rows of unit stride are copied in aligned packs, at their own misalignment
  transpose,  // neighbouring rows are neighbours in memory: 4 by 4 elements turn in registers
  strided,    // an element at a time
  sums,       // stays in shared memory, in the compute type, and collects the sums of columns
};

/// One operand's place in shared memory, and how it gets there. Strides and sizes are in bytes.
struct Staging {
  Mover mover;
  DType type;
  /// The tile is one span in memory; with `flat`, in shared memory too.
  bool contiguous;
  bool flat;
  /// Every span is whole packs at an aligned address.
  bool whole_packs;
  /// Every quad of the tree is aligned in shared memory.
  bool aligned_quads;
  /// Within a tile, rows are `row_stride` apart.
  bool linear;
  /// Neighbouring threads move neighbouring rows, where otherwise they move neighbouring columns.
  bool along_rows;
  /// Spans are short and alike, so a thread keeps to its columns and goes down the rows.
  bool downwards;
  /// One thread of a crew copies the whole packs of a span.
  bool bulk;
  int width;
  /// Row r starts at offset + r * pitch + r / 4 * skew, plus the misalignment of a first span.
  /// The pitch is 0 for a row that is broadcast.
  int offset;
  int pitch;
  int skew;
  /// Between the rows that one thread takes in turn.
  int turn_bytes;
  /// So many crews of threads move a row each. The shift parts a thread's crew from its place in it.
  int crews;
  int crew_size;
  int crew_shift;
  int64_t row_stride;
  int64_t column_stride;
};

struct RowPlan {
  RowDriver driver;
  /// Each thread holds one run in registers. Otherwise the tile is staged in shared memory.
  bool held;
  /// Nothing is read but the first operand, and those that all rows share.
  bool light;
  /// A held run's other operands are loaded to L1 along with the first.
  bool warms;
  RowTree tree;
  /// Tiles do not cross from one band of rows into the next.
  int64_t band_rows;
  /// Neighbouring blocks take neighbouring bands, where those are nearer in memory than the next tile.
  bool bands_adjacent;
  int tile_rows;
  /// The blocks that share a row, and the segments that each takes.
  int64_t slices;
  int slice_segments;
  /// The teams that share a row of a tile, and the rows that a block computes side by side.
  int row_teams;
  int rows_at_once;
  /// Where the segments' states are exchanged in shared memory.
  int states_offset;
  Staging operands[kMaxRowOperands];
  /// The slices of all tiles. A block takes one, unless it keeps sums or is cooperative: then it takes every
  /// grid.blocks-th.
  int64_t tasks;
  /// A bit for each operand that a block prefetches to L2, for the block that comes so many later.
  unsigned prefetched;
  int64_t blocks_ahead;
  int64_t rows_ahead;
  Grid grid;
};

/// The threads that a multiprocessor's registers hold. An H100 needs 1024 to keep its memory busy, and the
/// kernels are trimmed to fit; the code of other architectures would spill.
constexpr int resident_row_threads(int compute_width, int architecture) {
  return compute_width == sizeof(double) ? 512 : architecture == kHopper ? 1024 : 768;
}

/// The most states that one team joins. A longer row's are joined in several levels.
constexpr int joined_at_once(const DeviceInfo& device) { return 2 * device.max_threads; }

RowPlan plan_rows(const RowJob& job, const RowTraits& traits, const DeviceInfo& device);

std::ostream& operator<<(std::ostream& stream, const RowPlan& plan);

}  // namespace eaves::cuda
