#pragma once

#include <iosfwd>

#include "cuda/plan/device_info.h"
#include "cuda/plan/divisor.h"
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
  /// So many teams on each multiprocessor keep the memory busy.
  int teams_to_fill;
};

/// How blocks share the keys of a group of rows. Block 0 takes the first chunks, and joins them as it goes.
/// The others leave each of theirs in a slot of scratch memory, for a join that follows.
struct KeySplit {
  struct Share {
    TileRange tiles;
    /// Chunk c has slot c - slot_origin, and block 0 has slot 0.
    int slot_origin;
    /// The slots that all the blocks fill: none if block 0 takes everything.
    int parts;
  };

  KeyChunks chunks;
  SmallDivisor blocks;
  /// All but block 0, and at least 1.
  SmallDivisor helpers;
  /// The fewest tiles for block 0, and for a helper.
  int lead;
  int piece;
  int slots;

  [[nodiscard]] constexpr Share share(const TileRange& tiles, int rank) const {
    const auto [begin, end] = tiles;
    if (blocks.value() == 1 || end - begin <= lead) return {{begin, rank == 0 ? end : begin}, 0, 0};
    const auto boundary = [&](int tile) { return std::min(chunks.chunk_end(tile - 1), tiles.end); };
    const int last = chunks.chunk_of(end - 1);
    int cut = begin + std::max(lead, blocks.divide(end - begin - 1).quotient + 1);
    if (last >= slots) cut = std::max(cut, chunks.first_tile(last + 2 - slots));
    cut = boundary(cut);
    if (cut == end) return {{begin, rank == 0 ? end : begin}, 0, 0};
    const int origin = chunks.chunk_of(cut) - 1;
    const int step = std::max(piece, helpers.divide(end - cut - 1).quotient + 1);
    return {{rank == 0 ? begin : boundary(cut + (rank - 1) * step), boundary(cut + rank * step)},
            origin,
            last + 1 - origin};
  }
};

struct AttentionPlan {
  int teams;
  int stages;
  /// The groups of rows for each cached head. With query_offsets, some may turn out to have none.
  int64_t groups;
  /// Cached heads times the blocks that share a value's features.
  int64_t columns;
  KeySplit split;
  /// In a cluster, the blocks join their own slots. Otherwise a second kernel does.
  Grid grid;
};

/// Only the device knows the lengths. So this goes by the capacity, and the blocks that a short sequence does
/// not need end at once. Nothing here changes a bit of the result.
AttentionPlan plan_attention(const DecodeAttentionProblem& problem, const AttentionNeeds& needs,
                             const DeviceInfo& device);

std::ostream& operator<<(std::ostream& stream, const AttentionPlan& plan);

}  // namespace eaves::cuda
