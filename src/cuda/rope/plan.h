#pragma once

#include <iosfwd>
#include <optional>

#include "cuda/plan/device_info.h"
#include "cuda/plan/integers.h"
#include "problem/rope.h"

namespace eaves::cuda {

inline constexpr int kRopeThreads = 128;
/// With more blocks on a multiprocessor, the accesses in flight spread over more DRAM pages (H100).
inline constexpr int kRopeResidentBlocks = 8;

/// The axes of an array, innermost first.
enum class HeadOrder : std::uint8_t { feature_head_token, feature_token_head, token_feature_head };

HeadOrder order_of(const HeadStrides& strides);

/// One of q, k and v, as (batches, tokens, heads) rows.
struct RopeShape {
  int64_t batches;
  int64_t tokens;
  int64_t heads;
  int64_t features;
  int width;
  int64_t pairs;
  /// Whether a token has the same angles in every batch.
  bool shared_angles;
  HeadOrder in;
  HeadOrder out;
  /// Whether every row of the input starts on a pack.
  bool aligned = true;
};

/// The box of rows that one block stages in shared memory. Its batches and heads share their angles.
struct RopeTile {
  int batches;
  int tokens;
  int heads;
  /// The packs from one staged row to the next.
  int pitch = 0;
  /// Where the rows start in shared memory. Before them lie their addresses, and their tokens' positions.
  int offset = 0;
  int shared_bytes = 0;

  [[nodiscard]] constexpr int rows() const { return batches * tokens * heads; }
};

/// Nothing for rows that a tile cannot take.
std::optional<RopeTile> plan_rope_tile(const RopeShape& shape, const DeviceInfo& device);

/// Whether a call on so many elements is long enough to repay the tiles' longer path.
bool worth_rope_tiles(int64_t elements, const DeviceInfo& device);

std::ostream& operator<<(std::ostream& stream, const RopeTile& tile);

}  // namespace eaves::cuda
