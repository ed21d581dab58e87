#pragma once

#include <iosfwd>

#include "cuda/plan/device_info.h"
#include "cuda/plan/integers.h"
#include "problem/attention.h"

namespace eaves::cuda {

/// A row is one head of one query. A team of warps attends a few rows that share their keys.
inline constexpr int kTeamWarps = 4;
inline constexpr int kTeamThreads = kTeamWarps * kWarp;
inline constexpr int kMostStages = 4;

/// What the plan must know of a kernel.
struct AttentionNeeds {
  int team_rows;
  int most_teams;
  /// Of the values, for one block.
  int features;
  /// Shared memory for each team, and for each tile in flight.
  int team_bytes;
  int stage_bytes;
};

/// A block's part of the keys of a group of rows.
struct KeyShare {
  TileRange tiles;
  /// Chunk c has a row's slot c - slot_origin, and block 0 has slot 0.
  int slot_origin;
  /// The slots that all the blocks fill: none if block 0 takes everything.
  int parts;
};

/// Block 0 takes the first chunks, and joins them as it goes. The others leave each of theirs in one of a row's
/// `slots` in scratch memory, for a join that follows. With no keys, block 0 takes one tile and hides all of
/// it.
constexpr KeyShare share_keys(const KeyChunks& chunks, TileRange tiles, int rank, int blocks, int slots) {
  const int begin = tiles.begin;
  const int end = std::max(tiles.end, begin + 1);
  const KeyShare undivided{{begin, rank == 0 ? end : begin}, 0, 0};
  if (blocks == 1) return undivided;
  const auto boundary = [&](int tile) { return std::min(chunks.chunk_end(tile - 1), int{end}); };
  const int last = chunks.chunk_of(end - 1);
  int cut = begin + ceil_div(end - begin, blocks);
  if (last >= slots) cut = std::max(cut, chunks.first_tile(last + 2 - slots));
  cut = boundary(cut);
  if (cut == end) return undivided;
  const int origin = chunks.chunk_of(cut) - 1;
  const int step = ceil_div(end - cut, blocks - 1);
  return {{rank == 0 ? begin : boundary(cut + (rank - 1) * step), boundary(cut + rank * step)},
          origin,
          last + 1 - origin};
}

struct KeySplit {
  KeyChunks chunks;
  /// Further blocks for each column, which the device deals to the groups in proportion to their tiles.
  int helpers;
  /// As many of them as are dealt where the lengths are about even.
  int even_helpers;
  /// A group of no more tiles gets no helper.
  int least_piece;
  /// The most for one row, and all that scratch memory holds.
  int row_slots;
  int slots;
};

struct AttentionPlan {
  int teams;
  int stages;
  /// The groups of rows for each cached head. With query_offsets, some may turn out to have none.
  int64_t groups;
  /// Cached heads times the blocks that share a value's features.
  int64_t columns;
  KeySplit split;
  /// So many blocks share every group's keys, where dealing helpers would cost more than it saves. Either way
  /// a second kernel joins the slots.
  int sharers;
  Grid grid;
};

/// Only the device knows the lengths. So this goes by the capacity, and the blocks that are not
/// needed end at once. Nothing here changes a bit of the result.
AttentionPlan plan_attention(const DecodeAttentionProblem& problem, const AttentionNeeds& needs,
                             const DeviceInfo& device);

std::ostream& operator<<(std::ostream& stream, const AttentionPlan& plan);

}  // namespace eaves::cuda
