#pragma once

#include <algorithm>

#include "core/bits.h"
#include "core/operand.h"
#include "problem/rope.h"

namespace eaves {

inline constexpr int kTileKeys = 64;

struct TileRange {
  int begin;
  int end;
};

struct KeyRange {
  int64_t begin;
  int64_t end;

  [[nodiscard]] constexpr TileRange tiles() const {
    const auto tile_of = [](std::uint64_t key) { return static_cast<int>(key / kTileKeys); };
    return {tile_of(begin), tile_of(begin < end ? end + kTileKeys - 1 : begin)};
  }
  /// The keys that lie in these tiles.
  [[nodiscard]] constexpr KeyRange within(const TileRange& range) const {
    return {std::max(begin, int64_t{range.begin} * kTileKeys), std::min(end, int64_t{range.end} * kTileKeys)};
  }
};

/// q and out have `type`, and their batch strides lead from query to query. out_lse has the compute type.
/// ops/ checks the offsets and the pages in use on the CPU. On the GPU a bad page gives NaN for its sequence.
struct DecodeAttentionProblem {
  /// Of `type`, or fp8 that `scale` multiplies.
  struct Cache {
    Input array;
    int64_t features;
    HeadStrides strides;
    Factor scale;
  };
  /// The most tokens of a sequence, so that an int counts its tiles. Without a window, this is the window.
  static constexpr int64_t kLongest = int64_t{1} << 36;

  DType type;
  const void* q;
  HeadStrides q_strides;
  Cache k;
  Cache v;
  void* out;
  HeadStrides out_strides;
  void* out_lse;
  int64_t out_lse_stride[2];
  int64_t sequences;
  int64_t queries;
  int64_t query_heads;
  int64_t cache_heads;
  int64_t pages;
  int64_t page_size;
  Input lengths;
  int64_t lengths_stride;
  /// Where absent, sequence b owns page b.
  Input page_table;
  int64_t page_table_stride[2];
  /// The tokens that a sequence's pages hold, to which its length is clamped.
  int64_t capacity;
  /// Where absent, sequence b has query b.
  Input query_offsets;
  int64_t query_offsets_stride;
  Input sinks;
  int64_t sinks_stride;
  int64_t window;
  double scale;
  /// 0 for none.
  double softcap;

  /// What `count` neighbouring queries see between them, if the last of them sees up to key `end`.
  [[nodiscard]] constexpr KeyRange seen(int64_t end, int64_t count = 1) const {
    return {std::max<int64_t>(0, end - (count - 1) - window), std::max<int64_t>(0, end)};
  }
};

/// The order of attention's sums, which makes it batch invariant. A sequence's tiles of keys form chunks. Each
/// chunk is summed from nothing, by whichever thread or block, and the chunks are joined from first to last.
///
/// Chunks follow from position and window alone. They have 2 tiles at first, and double whenever the position
/// has grown fourfold: so a short sequence can be shared out, and a long one leaves few chunks to join.
class KeyChunks {
 public:
  constexpr explicit KeyChunks(int64_t window)
      : top_level_(level_of(static_cast<int>((window - 1) / kTileKeys))) {}

  [[nodiscard]] constexpr int chunk_of(int tile) const {
    const int level = std::min(level_of(tile), top_level_);
    return (tile >> (level + 1)) + origin(level);
  }

  [[nodiscard]] constexpr int first_tile(int chunk) const {
    const int level = std::min(bits_of((chunk + 4) / 12), top_level_);
    return (chunk - origin(level)) << (level + 1);
  }

  /// The first tile after the chunk that holds this one.
  [[nodiscard]] constexpr int chunk_end(int tile) const {
    return (tile | ((2 << std::min(level_of(tile), top_level_)) - 1)) + 1;
  }

 private:
  /// The chunks of level l have 2^(l + 1) tiles, and end at tile 4^(l + 2).
  static constexpr int level_of(int tile) { return (bits_of(tile >> 4) + 1) >> 1; }
  /// How many more chunks lie before a level than if all had its size.
  static constexpr int origin(int level) { return (4 << level) - 4; }

  int top_level_;
};

}  // namespace eaves
