#include "cuda/rope/plan.h"

#include <cstdlib>
#include <numeric>
#include <ostream>

namespace eaves::cuda {
namespace {

/// Twice that with fast memory.
constexpr int64_t kTileBytes = 8192;
/// Rows that are not whole aligned lines take longer tiles. In bf16 on an H100, heads of 4099 reach 87% of the
/// copy with these and 75% with kTileBytes, and heads shifted off 16 bytes 94% and 81%.
constexpr int64_t kRaggedTileBytes = 3 * kTileBytes;
/// A tile's tokens make runs of this length, in case an array has its heads outermost. With twice that, such an
/// input took 239 us instead of 229 (H100).
constexpr int64_t kRunBytes = 1024;
/// Beside its packs, a row takes an entry in two tables of addresses, and a token up to three positions.
constexpr int kRowTableBytes = 32;
constexpr int kTokenTableBytes = 24;
/// The tables of more would leave room for fewer blocks: heads of 24 lose a sixth of their speed (H100).
constexpr int64_t kMostRows = 256;
/// Per thread of the GPU, the elements up to which one by one is quicker.
constexpr int64_t kElementsPerThread = 10;

/// A step of at most `limit` that cuts `size` evenly, in multiples of `grain` if there is room for one.
int64_t even_step(int64_t size, int64_t limit, int64_t grain = 1) {
  if (limit >= size) return size;
  if (limit < grain) grain = 1;
  const int64_t grains = ceil_div(size, grain);
  return grain * ceil_div(grains, ceil_div(grains, std::max<int64_t>(1, limit / grain)));
}

}  // namespace

HeadOrder order_of(const HeadStrides& strides) {
  if (strides.token != 0 && std::abs(strides.token) < std::abs(strides.feature))
    return HeadOrder::token_feature_head;
  return strides.head < strides.token ? HeadOrder::feature_head_token : HeadOrder::feature_token_head;
}

std::optional<RopeTile> plan_rope_tile(const RopeShape& shape, const DeviceInfo& device) {
  const int64_t row_bytes = shape.features * shape.width;
  // A thread rotates two neighbouring pairs of each of its tokens.
  if (row_bytes > device.max_shared_bytes / 2 || shape.pairs % 2 != 0 || shape.pairs > 2 * kRopeThreads)
    return std::nullopt;
  const bool transposed =
      shape.in == HeadOrder::token_feature_head || shape.out == HeadOrder::token_feature_head;
  const bool fast = device.has_fast_memory();
  const int64_t tile_bytes = transposed                                      ? 2 * kTileBytes
                             : row_bytes % kLineBytes != 0 || !shape.aligned ? kRaggedTileBytes
                                                                             : (fast ? 2 : 1) * kTileBytes;
  const int64_t rows = std::clamp<int64_t>(tile_bytes / row_bytes, 1, kMostRows);
  // So many rows make whole lines.
  const int64_t grain = kLineBytes / std::gcd<int64_t>(kLineBytes, transposed ? shape.width : row_bytes);
  const int64_t run = std::min(
      {shape.tokens, rows,
       transposed ? kLineBytes / shape.width : grain * std::max<int64_t>(1, kRunBytes / row_bytes / grain)});
  const int64_t heads = even_step(shape.heads, rows / run, transposed ? 1 : grain);
  const int64_t batches = shape.shared_angles ? even_step(shape.batches, rows / run / heads) : 1;
  const int64_t tokens = even_step(shape.tokens, rows / heads / batches, grain);
  RopeTile tile{static_cast<int>(batches), static_cast<int>(tokens), static_cast<int>(heads)};
  // Threads on neighbouring tokens avoid bank conflicts if the pitch is odd.
  tile.pitch = static_cast<int>(ceil_div(row_bytes, kPackBytes)) | (transposed ? 1 : 0);
  tile.offset = round_up(tile.rows() * kRowTableBytes + tile.tokens * kTokenTableBytes, kLineBytes);
  tile.shared_bytes = std::max(tile.offset + (tile.rows() * tile.pitch + 1) * kPackBytes,
                               device.max_shared_bytes / kRopeResidentBlocks);
  return tile;
}

bool worth_rope_tiles(int64_t elements, const DeviceInfo& device) {
  return elements > kElementsPerThread * device.multiprocessors * device.max_threads;
}

std::ostream& operator<<(std::ostream& stream, const RopeTile& tile) {
  return stream << tile.batches << " batches x " << tile.tokens << " tokens x " << tile.heads << " heads x "
                << tile.pitch << " packs";
}

}  // namespace eaves::cuda
