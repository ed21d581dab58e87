#include "cuda/rope/plan.h"

#include <numeric>

namespace eaves::cuda {
namespace {

// Tuned on an H100 and an H200.
constexpr int64_t kTileBytes = 8192;
/// Tiles are twice that where each multiprocessor has more GB/s than this to keep up with, as on an H200.
constexpr int kFastMemory = 30;
/// A tile's tokens make runs of this length, in case the output has its heads outermost. Twice if the input
/// has.
constexpr int64_t kRunBytes = 1024;
/// With more, the accesses in flight spread over more of the memory's pages.
constexpr int kResidentBlocks = 8;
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

std::optional<RopeTile> plan_rope_tile(const RopeShape& shape, const DeviceInfo& device) {
  // Rows that are no whole lines also need more of them to make runs that are.
  const bool doubled =
      device.bandwidth > kFastMemory * device.multiprocessors || shape.row_bytes % kLineBytes != 0;
  const int64_t rows = (doubled ? 2 : 1) * kTileBytes / shape.row_bytes;
  const int64_t couples = std::max<int64_t>(kCouplesPerThread, shape.pairs / 2);
  const int64_t most_tokens = int64_t{kCouplesPerThread} * kRopeThreads / couples;
  if (rows == 0 || most_tokens == 0 || shape.pairs % 2 != 0) return std::nullopt;
  // So many rows make whole lines.
  const int64_t grain = kLineBytes / std::gcd(kLineBytes, shape.row_bytes);
  const int64_t run_bytes = shape.heads_inner ? kRunBytes : 2 * kRunBytes;
  const int64_t run =
      std::min({shape.tokens, most_tokens, grain * std::max<int64_t>(1, run_bytes / shape.row_bytes / grain)});
  const int64_t heads = even_step(shape.heads, rows / run, grain);
  const int64_t batches = shape.shared_angles ? even_step(shape.batches, rows / run / heads) : 1;
  const int64_t tokens = even_step(shape.tokens, std::min(rows / heads / batches, most_tokens), grain);
  return RopeTile{static_cast<int>(batches), static_cast<int>(tokens), static_cast<int>(heads)};
}

int rope_shared_bytes(int64_t needed, const DeviceInfo& device) {
  return std::max(static_cast<int>(needed), device.max_shared_bytes / kResidentBlocks);
}

bool worth_rope_tiles(int64_t elements, const DeviceInfo& device) {
  return elements > kElementsPerThread * device.multiprocessors * device.max_threads;
}

}  // namespace eaves::cuda
