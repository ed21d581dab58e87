#pragma once

#include <optional>

#include "cuda/plan/device_info.h"
#include "cuda/plan/integers.h"

namespace eaves::cuda {

inline constexpr int kRopeThreads = 128;
/// A thread of the tiled kernel turns up to so many couples, each two neighbouring pairs of one token.
inline constexpr int kCouplesPerThread = 2;

/// One of q, k and v, as (batches, tokens, heads) rows.
struct RopeShape {
  int64_t batches;
  int64_t tokens;
  int64_t heads;
  int64_t row_bytes;
  int64_t pairs;
  /// Whether a token has the same angles in every batch.
  bool shared_angles;
  /// Whether the input keeps a token's heads together, rather than a head's tokens.
  bool heads_inner;
};

/// The box of rows that one block stages in shared memory. Its batches and heads share their angles.
struct RopeTile {
  int batches;
  int tokens;
  int heads;
};

/// Nothing for rows that a tile cannot take.
std::optional<RopeTile> plan_rope_tile(const RopeShape& shape, const DeviceInfo& device);

/// The shared memory to ask for, which also limits the blocks on a multiprocessor.
int rope_shared_bytes(int64_t needed, const DeviceInfo& device);

/// Whether a call on so many elements is long enough to repay the tiles' longer path.
bool worth_rope_tiles(int64_t elements, const DeviceInfo& device);

}  // namespace eaves::cuda
