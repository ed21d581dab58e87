#pragma once

// Which rows and keys a block of decode_attention takes. Each warp works that out for itself.

#include "cuda/attention/decode_plan.h"
#include "cuda/device/collectives.cuh"
#include "cuda/engine/reduce/reduce.cuh"

namespace eaves::cuda {

/// The most that the kernels count with an int.
inline constexpr int64_t kMostCounted = 1 << 30;

/// The slots that a row's blocks filled.
struct alignas(8) SlotRange {
  int first;
  int count;
};

struct DecodeAttention {
  DecodeAttentionProblem problem;
  KeySplit split;
  int teams;
  SmallDivisor stages;
  /// The later half of the teams runs a barrier behind, so that it copies while the others multiply. Usually
  /// that is one team, which has no rows. With a single stage none is late, and all can copy.
  int first_late;
  int first_copier;
  /// Whether both caches consist of whole aligned packs.
  bool packed;
  bool capped;
  /// A cached head's rows are numbered by query, then by head among the `heads_per_key`.
  SmallDivisor heads_per_key;
  SmallDivisor group_rows;
  Divisor page_size;
  /// For the tensor cores' kernel.
  SmallDivisor small_page_size;
  int64_t entry_bytes;
  SmallDivisor feature_groups;
  SmallDivisor columns;
  SmallDivisor sharers;
  /// At least 1.
  Divisor helpers;
  Divisor even_helpers;
  int groups;
  /// Without query_offsets.
  SmallDivisor groups_per_sequence;
  /// Scratch memory: each slot's sums and weights, and each row's slots.
  void* slot_sums;
  void* slot_weights;
  SlotRange* filled;
  int slot_pitch;
};

struct QueryHead {
  int query;
  int head;
};

/// What one block takes: a group of rows of one sequence and one cached head, and a share of their keys.
struct alignas(kPackBytes) BlockWork {
  /// Those of its tiles that some row sees.
  KeyRange keys;
  KeyShare share;
  /// Where the last row's keys end.
  int64_t last_end;
  /// Row r, counted over all queries and heads, has the slots from first_slot + r * row_slots.
  int64_t first_slot;
  int row_slots;
  int sequence;
  int cache_head;
  int feature_group;
  int rank;
  int first_row;
  int rows;

  [[nodiscard]] EAVES_DEVICE QueryHead place_of(const DecodeAttention& args, int row) const {
    const auto [query, member] = args.heads_per_key.divide(first_row + row);
    return {query, cache_head * args.heads_per_key.value() + member};
  }
  /// How much sooner a row's keys end than the last row's.
  [[nodiscard]] EAVES_DEVICE int lag_of(const DecodeAttention& args, int row) const {
    return std::max(0, place_of(args, rows - 1).query - place_of(args, row).query);
  }
};

class WorkFinder {
 public:
  /// Reads no global memory. Neighbouring blocks take neighbouring heads, and the helpers start last.
  EAVES_DEVICE explicit WorkFinder(const DecodeAttention& args)
      : args_(args), problem_(args.problem), blocks_(args.sharers.value()) {
    const auto [index, rank] = args.sharers.divide(static_cast<int>(block_index()));
    const auto [group, column] = args.columns.divide(index);
    const auto [cache_head, feature_group] = args.feature_groups.divide(column);
    const auto [sequence, own_group] = args.groups_per_sequence.divide(group);
    helper_ = group - args.groups;
    group_ = has_offsets() ? 0 : own_group;
    work_.row_slots = args.split.row_slots;
    work_.sequence = has_offsets() ? group : sequence;
    work_.cache_head = cache_head;
    work_.feature_group = feature_group;
    work_.rank = rank;
  }

  /// Asks L2 for the length and the first pages' numbers, which the keys wait for.
  EAVES_DEVICE void prefetch_indices() const {
    constexpr int kSectorEntries = kSectorBytes / sizeof(int64_t);
    const auto prefetch = [](const Input& array, int64_t index) {
      if (array.data == nullptr) return;
      prefetch_to_l2(static_cast<const std::int32_t*>(array.data) + (array.type == DType::i64 ? 2 : 1) * index);
    };
    const int entry = thread_index() * kSectorEntries;
    if (work_.cache_head != 0 || work_.sequence >= problem_.sequences ||
        entry * problem_.page_size >= problem_.capacity)
      return;
    prefetch(problem_.page_table,
             work_.sequence * problem_.page_table_stride[0] + entry * problem_.page_table_stride[1]);
    if (entry != 0) return;
    prefetch(problem_.lengths, work_.sequence * problem_.lengths_stride);
    prefetch(problem_.query_offsets, work_.sequence * problem_.query_offsets_stride);
  }

  /// Reads the offsets and the lengths. False if the block has nothing to do.
  [[nodiscard]] EAVES_DEVICE bool find() {
    const int heads = args_.heads_per_key.value();
    const int most = args_.group_rows.value();
    Sequence own{};
    if (helper_ < 0) {
      // After the sequences' first groups, the jth is the one that starts among the jth `most` rows, if any
      // does.
      const int later_row = std::max(0, work_.sequence - sequences()) * most;
      if (later_row > 0) work_.sequence = sequence_of(args_.heads_per_key.divide(later_row).quotient);
      own = read(work_.sequence);
      if (later_row > 0) {
        if (later_row <= own.first_query * heads) return false;
        group_ = args_.group_rows.divide(later_row - own.first_query * heads - 1).quotient + 1;
      }
    }
    if (args_.split.helpers > 0 && (helper_ >= 0 || tiles_of(own) > args_.split.least_piece)) deal(own);
    work_.first_row = own.first_query * heads + group_ * most;
    work_.rows = std::min(own.end_query * heads - work_.first_row, most);
    if (work_.rows <= 0) return false;
    work_.last_end = own.length - (own.end_query - 1 - work_.place_of(args_, work_.rows - 1).query);
    const KeyRange seen = problem_.seen(work_.last_end, work_.lag_of(args_, 0) + 1);
    work_.share = share_keys(args_.split.chunks, seen.tiles(), work_.rank, blocks_, work_.row_slots);
    work_.keys = seen.within(work_.share.tiles);
    return work_.share.tiles.begin < work_.share.tiles.end;
  }

  [[nodiscard]] EAVES_DEVICE const BlockWork& work() const { return work_; }

 private:
  struct Sequence {
    int first_query;
    int end_query;
    int64_t length;

    [[nodiscard]] EAVES_DEVICE int queries() const { return std::max(0, end_query - first_query); }
  };

  [[nodiscard]] EAVES_DEVICE bool has_offsets() const { return problem_.query_offsets.data != nullptr; }
  [[nodiscard]] EAVES_DEVICE int sequences() const { return static_cast<int>(problem_.sequences); }

  /// The queries past the last offset count as one more sequence, with no keys.
  [[nodiscard]] EAVES_DEVICE Sequence read(int sequence) const {
    // No load has its result used before the others have started.
    const auto start_load = [](const Input& array, int64_t index, bool wanted) {
      const bool wide = array.type == DType::i64;
      const auto* words = static_cast<const std::int32_t*>(array.data) + (wide ? 2 * index : index);
      return std::array{wanted ? words[0] : 0, wanted && wide ? words[1] : 0};
    };
    const auto index_of = [](const Input& array, std::array<std::int32_t, 2> words) {
      return array.type == DType::i64 ? std::bit_cast<int64_t>(words) : words[0];
    };
    const Input& offsets = problem_.query_offsets;
    const int64_t stride = problem_.query_offsets_stride;
    const bool real = sequence < sequences();
    const bool starts = has_offsets() && sequence <= sequences();
    const auto length = start_load(problem_.lengths, sequence * problem_.lengths_stride, real);
    const auto first = start_load(offsets, sequence * stride, starts);
    const auto end = start_load(offsets, (sequence + 1) * stride, has_offsets() && real);
    const auto queries = static_cast<int>(problem_.queries);
    const int64_t given = index_of(problem_.lengths, length);
    const int64_t clamped = given < 0 ? 0 : given > problem_.capacity ? problem_.capacity : given;
    if (!has_offsets()) return {sequence, sequence + 1, clamped};
    return {starts ? at_most(index_of(offsets, first), queries) : queries,
            real ? at_most(index_of(offsets, end), queries) : queries, clamped};
  }

  /// The last sequence that starts at this query or before. Each round of the search has a probe for each lane.
  [[nodiscard]] EAVES_DEVICE int sequence_of(int query) const {
    int low = 0;
    for (int count = sequences() + 1; count > 1;) {
      const int step = ceil_div(count, kWarp);
      const bool passed = lane_index() > 0 && lane_index() * step < count &&
                          load_index(problem_.query_offsets,
                                     (low + lane_index() * step) * problem_.query_offsets_stride) <= query;
      const int skipped = __popc(votes_in_warp(passed)) * step;
      low += skipped;
      count = std::min(step, count - skipped);
    }
    return low;
  }

  [[nodiscard]] EAVES_DEVICE int groups_of(const Sequence& sequence) const {
    const int rows = sequence.queries() * args_.heads_per_key.value();
    return args_.group_rows.divide(rows + (args_.group_rows.value() - 1)).quotient;
  }

  /// About so many does each of its groups see.
  [[nodiscard]] EAVES_DEVICE int tiles_of(const Sequence& sequence) const {
    const int64_t keys = sequence.queries() > 0 ? std::min(sequence.length, problem_.window) : 0;
    return static_cast<int>(static_cast<uint64_t>(keys + kTileKeys - 1) / kTileKeys);
  }

  /// The tiles for which a group gets a further block, so that the helpers suffice.
  [[nodiscard]] EAVES_DEVICE int piece_size() const {
    int64_t tiles = 0;
    int groups = 0;
    int longest = 0;
#pragma unroll 1
    for (int i = lane_index(); i < sequences(); i += kWarp) {
      const Sequence sequence = read(i);
      tiles += int64_t{groups_of(sequence)} * tiles_of(sequence);
      groups += groups_of(sequence);
      longest = std::max(longest, tiles_of(sequence));
    }
    tiles = reduce_lanes(tiles, Plus{});
    longest = reduce_lanes(longest, [](int a, int b) { return std::max(a, b); });
    const bool even = int64_t{longest} * reduce_lanes(groups, Plus{}) <= tiles + tiles / 4;
    const Divisor& helpers = even ? args_.even_helpers : args_.helpers;
    const int64_t piece = helpers.divide(tiles + helpers.value() - 1).quotient;
    return std::max(args_.split.least_piece, at_most(piece, kMostCounted));
  }

  /// Deals the helpers and the slots to the long sequences, in order, for as long as the slots last. A helper
  /// gets its sequence in `own`, unless it is left over.
  EAVES_DEVICE void deal(Sequence& own) {
    const int piece = piece_size();
    if (helper_ < 0 && tiles_of(own) <= piece) return;
    const KeySplit& split = args_.split;
    int dealt_helpers = 0;
    int dealt_slots = 0;
#pragma unroll 1
    for (int first = 0; first < sequences() && dealt_slots <= split.slots; first += kWarp) {
      const Sequence sequence = read(first + lane_index());
      if (!__any_sync(kWholeWarp, tiles_of(sequence) > piece)) continue;
      const int groups = groups_of(sequence);
      const int further = std::max(0, tiles_of(sequence) - 1) / piece;
      const TileRange tiles = problem_.seen(sequence.length, sequence.queries()).tiles();
      const int row_slots = std::min(
          split.row_slots, split.chunks.chunk_of(tiles.end - 1) + 1 - split.chunks.chunk_of(tiles.begin));
      const int slots =
          further > 0 ? at_most(sequence.queries() * problem_.query_heads * row_slots, split.slots + 1) : 0;
      const int helpers_end = dealt_helpers + sum_up_to_lane(further * groups);
      const int slots_end = dealt_slots + sum_up_to_lane(slots);
      const uint32_t reached =
          votes_in_warp(helper_ < 0 ? first + lane_index() >= work_.sequence : helpers_end > helper_);
      const int owner = std::min(kWarp - __popc(reached), kWarp - 1);
      const auto owners = [&](auto value) { return __shfl_sync(kWholeWarp, value, owner); };
      dealt_helpers = owners(helpers_end);
      dealt_slots = owners(slots_end);
      if (reached == 0 || dealt_slots > split.slots) continue;
      own = {owners(sequence.first_query), owners(sequence.end_query), owners(sequence.length)};
      blocks_ = 1 + owners(further);
      work_.row_slots = owners(row_slots);
      work_.first_slot = dealt_slots - own.end_query * problem_.query_heads * work_.row_slots;
      if (helper_ < 0) return;
      const int from_last = dealt_helpers - 1 - helper_;
      const int own_groups = owners(groups);
      work_.sequence = first + owner;
      work_.rank = blocks_ - 1 - from_last / own_groups;
      group_ = from_last % own_groups;
      return;
    }
  }

  const DecodeAttention& args_;
  const DecodeAttentionProblem& problem_;
  BlockWork work_{};
  /// That share this group's keys.
  int blocks_;
  /// Among its column's, or negative.
  int helper_;
  /// Among its sequence's.
  int group_;
};

}  // namespace eaves::cuda
