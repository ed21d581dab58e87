#include "cuda/plan/rope.h"

namespace eaves::cuda {
namespace {

// Tuned on an H100.
constexpr int64_t kTileBytes = 16 * 1024;
constexpr int64_t kLeastTileBytes = kRopeThreads * int64_t{kPackBytes};
/// Where heads are outermost in memory, a tile's tokens make runs of this length.
constexpr int64_t kRunBytes = 1024;
constexpr int64_t kAnglesPerTile = 4 * int64_t{kRopeThreads};

/// The step, of at most `limit`, that cuts `size` most evenly.
int64_t even_step(int64_t size, int64_t limit) {
  return ceil_div(size, ceil_div(size, std::max<int64_t>(1, limit)));
}

}  // namespace

bool fits_rope_tile(const RopeShape& shape) { return shape.row_bytes <= kTileBytes / 2; }

RopeTile plan_rope_tile(const RopeShape& shape, const DeviceInfo& device) {
  const int64_t bytes = shape.batches * shape.tokens * shape.heads * shape.row_bytes;
  const int64_t tile_bytes = std::clamp(bytes / device.multiprocessors / 4, kLeastTileBytes, kTileBytes);
  const int64_t rows = std::max<int64_t>(1, tile_bytes / shape.row_bytes);
  const int64_t run = std::min(shape.tokens, ceil_div(kRunBytes, shape.row_bytes));
  const int64_t heads = even_step(shape.heads, rows / run);
  const int64_t batches = shape.shared_angles ? even_step(shape.batches, rows / run / heads) : 1;
  const int64_t most_tokens = kAnglesPerTile / std::max<int64_t>(4, shape.pairs);
  const int64_t tokens = even_step(shape.tokens, std::min(rows / heads / batches, most_tokens));
  return {static_cast<int>(batches), static_cast<int>(tokens), static_cast<int>(heads)};
}

}  // namespace eaves::cuda
