#pragma once

// A warp multiplies tiles of 16 rows of the weight by tiles of 8 rows of x, one chunk of columns at a time. The
// chunks are dealt in turn to `slices` warps, in one block or a cluster, whose sums are added in order at the
// end (split-K).
//
// The number of slices follows from the weight and the device alone, and nothing else in a plan touches the
// order of a sum. So a row of x has the same bits in any batch.

#include <iosfwd>

#include "cuda/plan/device_info.h"
#include "cuda/plan/divisor.h"

namespace eaves::cuda {

inline constexpr int kWeightTileRows = 16;
inline constexpr int kXTileRows = 8;
/// Of one row of the weight.
inline constexpr int kWeightChunkBytes = kLineBytes;
inline constexpr int kMaxLinearStages = 4;
/// Of a multiprocessor. Its warps are dealt to them in turn.
inline constexpr int kSchedulers = 4;

/// What a kernel's arithmetic asks of shared memory.
struct ChunkFormat {
  /// Of one row of x.
  int x_pitch;
  /// The scales of one row of a chunk, and whether there is a zero beside each.
  int groups;
  bool zeros;
  int sum_bytes;
  /// The tiles of x that a warp can take, each a bit.
  int x_tile_counts;
};

/// Two tiles of the weight share each load of x, where there is enough of x for that to matter.
constexpr int weight_tiles_for(int x_tiles) { return x_tiles <= 2 ? 1 : 2; }

/// The sums of two tiles of the weight need more than 128 registers.
constexpr int max_warps_for(int x_tiles) { return 16 / weight_tiles_for(x_tiles); }

/// The scales of one row in a warp's table. Those of several chunks are fetched together, where each has few.
constexpr int table_width(const ChunkFormat& chunk, int x_tiles) {
  return chunk.groups == 0 ? 0 : std::max(chunk.groups, 8 / weight_tiles_for(x_tiles));
}

constexpr int table_row_bytes(const ChunkFormat& chunk, int x_tiles) {
  return table_width(chunk, x_tiles) * (chunk.zeros ? 8 : 4);
}

struct LinearShape {
  ChunkFormat chunk;
  int64_t outputs;
  int64_t row_bytes;
  int64_t rows;
  /// Whether each row chooses one of `experts` matrices.
  bool routed = false;
  int64_t experts = 1;
};

/// Where a row of x lies, and the offset of its results.
struct BatchRow {
  const std::byte* x;
  int64_t out;
};

struct LinearPlan {
  Grid grid;
  int x_tiles;
  int slices;
  /// The warps of a block: along the weight's rows, and for its share of the slices.
  SmallDivisor weight_warps;
  int slice_warps_log2;
  int cluster_log2;
  /// A block's rows of the weight, and the most rows of x that it takes at a time.
  SmallDivisor tile_rows;
  int batch_rows;
  /// Neighbouring clusters take the same rows of the weight for other batches, or other experts.
  SmallDivisor slots;
  /// If routed: whether a slot is a row, whose expert it takes unless an earlier row has the same one.
  /// Otherwise it is an expert, or one of two more for padding and for choices out of range.
  bool slot_is_row;
  /// The chunks of a slice. All stages of the pipeline but one are in flight while that one is multiplied.
  int steps;
  int stages;
  /// The next kernel may start once this step has.
  int admit_step;
  /// Shared memory holds the places of the rows, a table of scales for each warp, and then the stages. A stage
  /// is each warp's chunk of the weight, then each slice's of x. The slices' sums later take the stages' room.
  int tables_offset;
  int stages_offset;
  int stage_bytes;
  int x_offset;
  int x_slice_bytes;
  int sums_pitch;
  /// So many blocks prefetch so many bytes of each row to L2, while the kernel before them is still running.
  int early_blocks;
  int early_bytes;
};

LinearPlan plan_linear(const LinearShape& shape, const DeviceInfo& device);

std::ostream& operator<<(std::ostream& stream, const LinearPlan& plan);

}  // namespace eaves::cuda
