#pragma once

#include "cuda/plan/device_info.h"
#include "cuda/plan/integers.h"

namespace eaves::cuda {

inline constexpr int kRopeThreads = 256;

/// One of q, k and v, as (batches, tokens, heads) rows.
struct RopeShape {
  int64_t batches;
  int64_t tokens;
  int64_t heads;
  int64_t row_bytes;
  int64_t pairs;
  /// Whether a token has the same angles in every batch.
  bool shared_angles;
};

/// The box of rows that one block stages in shared memory. Its batches and heads share their angles.
struct RopeTile {
  int batches;
  int tokens;
  int heads;
};

/// Whether a tile can hold one row.
bool fits_rope_tile(const RopeShape& shape);

RopeTile plan_rope_tile(const RopeShape& shape, const DeviceInfo& device);

}  // namespace eaves::cuda
