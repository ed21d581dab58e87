#pragma once

// What the kernels of decode_attention share: which rows and keys a block takes, and what becomes of a chunk's
// sums. Several kernels join chunks and write results, so every rounding in those steps is written out.

#include <optional>

#include "cuda/attention/decode_plan.h"
#include "cuda/engine/reduce/reduce.cuh"

namespace eaves::cuda {

/// The most that the kernels count with an int.
inline constexpr int64_t kMostCounted = 1 << 30;

struct DecodeAttention {
  DecodeAttentionProblem problem;
  KeySplit split;
  int teams;
  int stages;
  int cluster;
  /// Whether both caches consist of whole aligned packs.
  bool packed;
  /// A cached head's rows are numbered by query, then by head among the `heads_per_key`.
  SmallDivisor heads_per_key;
  SmallDivisor group_rows;
  Divisor page_size;
  /// For the tensor cores' kernel.
  SmallDivisor small_page_size;
  SmallDivisor feature_groups;
  SmallDivisor columns;
  SmallDivisor groups;
  /// Without query_offsets.
  SmallDivisor groups_per_sequence;
  /// Scratch memory, by query and head: each slot's sums, its weights, and how many slots are filled.
  void* slot_sums;
  void* slot_weights;
  int* parts;
  int slot_pitch;
};

/// What some keys give a row: N features of the sum of their values, weighted against `weights.peak`.
template <class C, int N>
struct Attended {
  Partial<C> weights{-kInfinity<C>, 0};
  Values<C, N> sums{};

  /// Joining nothing, or to nothing, is exact.
  EAVES_DEVICE void join(const Attended& later) {
    const C peak = max_or_nan(weights.peak, later.weights.peak);
    const C own = fast_exp(weights.peak - shift_for(peak));
    const C other = fast_exp(later.weights.peak - shift_for(peak));
    weights = {peak, std::fma(later.weights.total, other, rounded_product(weights.total, own))};
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = std::fma(later.sums[i], other, rounded_product(sums[i], own));
  }
};

struct RowPlace {
  int query;
  int head;
};

/// A thread's features come in runs of `Run`. The thread that has feature 0 also writes the weights.
template <int Run>
struct OwnFeatures {
  int first;
  int step = 0;
};

template <class C, int N, int Run>
EAVES_DEVICE void write_result(const DecodeAttentionProblem& problem, const RowPlace& row, Attended<C, N> all,
                               const OwnFeatures<Run>& own, bool padding) {
  if (problem.sinks.data != nullptr && !padding)
    all.join({.weights = {load_as<C>(problem.sinks, row.head * problem.sinks_stride), 1}});
  const C factor = rounded_product(all.weights.inverse(), value_of<C>(problem.v.scale));
  const HeadStrides& strides = problem.out_strides;
  const int64_t offset = row.query * strides.batch + row.head * strides.head + own.first * strides.feature;
  const int count = static_cast<int>(problem.v.features) - own.first;
  // The sign of a zero may follow the hidden keys that other rows brought along. Adding 0 removes it.
  for (C& sum : all.sums) sum = std::fma(sum, factor, C{0});
  if constexpr (N == 1) {
    if (count > 0) store_as({problem.out, problem.type}, offset, all.sums[0]);
  } else {
    // From the tensor cores, and so of 16 bits.
    const auto pack = problem.type == DType::f16 ? narrow<f16>(all.sums)
                                                 : std::bit_cast<Pack<f16, N>>(narrow<bf16>(all.sums));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int feature = i / Run * own.step + i % Run;
      if (feature < count)
        store_bits(static_cast<f16*>(problem.out) + offset + feature * strides.feature, pack.bits(i));
    }
  }
  if (own.first != 0) return;
  static_cast<C*>(
      problem.out_lse)[row.query * problem.out_lse_stride[0] + row.head * problem.out_lse_stride[1]] =
      std::fma(std::log(all.weights.total), C{1}, all.weights.peak);
}

/// By a warp, with a feature for each lane: joins a row's slots and writes the result.
template <class C>
EAVES_DEVICE void join_slots(const DecodeAttention& args, const RowPlace& row, int parts, int feature) {
  constexpr int kAtOnce = 8;
  const int64_t origin = (row.query * args.problem.query_heads + row.head) * args.split.slots;
  const C* sums = static_cast<const C*>(args.slot_sums) + origin * args.slot_pitch + feature;
  const int lane = thread_index() % kWarp;
  Attended<C, 1> all;
#pragma unroll 1
  for (int first = 0; first < parts; first += kWarp) {
    Partial<C> weights{-kInfinity<C>, 0};
    if (first + lane < parts)
      weights = static_cast<const Partial<C>*>(args.slot_weights)[origin + first + lane];
    const int count = feature < args.problem.v.features ? parts - first : 0;
    Values<C, kWarp> loaded;
#pragma unroll
    for (int i = 0; i < kWarp; ++i, sums += args.slot_pitch) loaded[i] = i < count ? *sums : 0;
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      if (i % kAtOnce == 0 && first + i >= parts) break;
      all.join(
          {{__shfl_sync(kWholeWarp, weights.peak, i), __shfl_sync(kWholeWarp, weights.total, i)}, {loaded[i]}});
    }
  }
  write_result(args.problem, row, all, OwnFeatures<1>{feature}, false);
}

/// What one block takes: a group of rows of one sequence and one cached head, and a share of their keys.
struct alignas(kPackBytes) BlockWork {
  /// Those of its tiles that some row sees.
  KeyRange keys;
  KeySplit::Share share;
  /// Where the last row's keys end.
  int64_t last_end;
  int sequence;
  int cache_head;
  int feature_group;
  int group;
  int rank;
  int first_row;
  int rows;
};

/// Fills in a BlockWork, and acts on it.
class AttentionBlock {
 public:
  EAVES_DEVICE AttentionBlock(const DecodeAttention& args, BlockWork& work) : args_(args), work_(work) {}

  /// All that needs no global memory. Neighbouring blocks read neighbouring heads, and the blocks 0 start
  /// first.
  EAVES_DEVICE void take_place() {
    const auto index = static_cast<int>(block_index());
    const auto [cluster, member] = args_.split.blocks.divide(index);
    const auto [rest, column] = args_.columns.divide(args_.cluster > 1 ? cluster : index);
    const auto [rank, group] = args_.groups.divide(rest);
    const auto [cache_head, feature_group] = args_.feature_groups.divide(column);
    work_.rank = args_.cluster > 1 ? member : rank;
    work_.cache_head = cache_head;
    work_.feature_group = feature_group;
    const auto [sequence, own_group] = args_.groups_per_sequence.divide(group);
    work_.sequence = has_offsets() ? group : sequence;
    work_.group = has_offsets() ? 0 : own_group;
  }

  /// Asks L2 for the length and the first pages' numbers, which the keys wait for.
  EAVES_DEVICE void prefetch_indices() const {
    constexpr int kSectorEntries = kSectorBytes / sizeof(int64_t);
    const DecodeAttentionProblem& problem = args_.problem;
    const auto prefetch = [](const Input& array, int64_t index) {
      if (array.data != nullptr)
        prefetch_to_l2(static_cast<const std::int32_t*>(array.data) +
                       (array.type == DType::i64 ? 2 : 1) * index);
    };
    const int entry = thread_index() * kSectorEntries;
    if (work_.cache_head != 0 || work_.sequence >= problem.sequences ||
        entry * problem.page_size >= problem.capacity)
      return;
    prefetch(problem.page_table,
             work_.sequence * problem.page_table_stride[0] + entry * problem.page_table_stride[1]);
    if (entry != 0) return;
    prefetch(problem.lengths, work_.sequence * problem.lengths_stride);
    prefetch(problem.query_offsets, work_.sequence * problem.query_offsets_stride);
  }

  /// Reads the offsets and the length. False if the block has nothing to do.
  [[nodiscard]] EAVES_DEVICE bool find_work() {
    const DecodeAttentionProblem& problem = args_.problem;
    const int heads = args_.heads_per_key.value();
    const int most = args_.group_rows.value();
    // After the sequences' first groups, the jth is the one that starts among the jth `most` rows, if any does.
    const int later_row = std::max(0, work_.sequence - static_cast<int>(problem.sequences)) * most;
    if (later_row > 0) work_.sequence = sequence_of(args_.heads_per_key.divide(later_row).quotient);
    const int sequence = work_.sequence;
    // Lanes 0 and 1 read the offsets, while the others read the length.
    const int lane = thread_index() % kWarp;
    const bool reads_offset = lane < 2 && has_offsets();
    const int entry = sequence + (reads_offset ? lane : 0);
    int64_t index = reads_offset ? problem.queries : 0;
    if (entry < problem.sequences + reads_offset) {
      index = load_index(reads_offset ? problem.query_offsets : problem.lengths,
                         entry * (reads_offset ? problem.query_offsets_stride : problem.lengths_stride));
    }
    const int offset = has_offsets() ? at_most(index, static_cast<int>(problem.queries)) : sequence + lane;
    const int start = __shfl_sync(kWholeWarp, offset, 0) * heads;
    const int end_query = __shfl_sync(kWholeWarp, offset, 1);
    const int64_t length = __shfl_sync(kWholeWarp, index, 2);
    if (later_row > 0) {
      if (later_row <= start) return false;
      work_.group = args_.group_rows.divide(later_row - start - 1).quotient + 1;
    }
    work_.first_row = start + work_.group * most;
    work_.rows = std::min(end_query * heads - work_.first_row, most);
    if (work_.rows <= 0) return false;
    work_.last_end = (length > problem.capacity ? problem.capacity
                      : length < 0              ? 0
                                                : length) -
                     (end_query - 1 - place_of(work_.rows - 1).query);
    const KeyRange seen = problem.seen(work_.last_end, lag_of(0) + 1);
    work_.share = args_.split.share(seen.tiles(), work_.rank);
    work_.keys = seen.within(work_.share.tiles);
    return delivers() || (args_.cluster > 1 && work_.share.parts > 0);
  }

  EAVES_DEVICE const BlockWork* operator->() const { return &work_; }
  /// Otherwise it only helps its cluster to finish.
  [[nodiscard]] EAVES_DEVICE bool delivers() const {
    return work_.rank == 0 || work_.share.tiles.begin < work_.share.tiles.end;
  }
  /// How much sooner a row's keys end than the last row's.
  [[nodiscard]] EAVES_DEVICE int lag_of(int row) const {
    return std::max(0, place_of(work_.rows - 1).query - place_of(row).query);
  }
  /// The tile after the last that this block takes of a chunk.
  [[nodiscard]] EAVES_DEVICE int chunk_end(int tile) const {
    return std::min(args_.split.chunks.chunk_end(tile), work_.share.tiles.end);
  }

  [[nodiscard]] EAVES_DEVICE int64_t q_offset(int row) const {
    const RowPlace place = place_of(row);
    return place.query * args_.problem.q_strides.batch + place.head * args_.problem.q_strides.head;
  }

  /// Takes a row's sums over the chunk before tile `end`. Block 0 gathers them in `joined` until its last.
  /// With no tiles at all, call this once with nothing.
  template <class C, int N, int Run>
  EAVES_DEVICE void deliver(int row, int end, const Attended<C, N>& chunk, Attended<C, N>& joined,
                            const OwnFeatures<Run>& own) const {
    if (work_.rank > 0) joined = {};
    joined.join(chunk);
    if (row >= work_.rows || (work_.rank == 0 && end < work_.share.tiles.end)) return;
    const RowPlace place = place_of(row);
    const int64_t index = place.query * args_.problem.query_heads + place.head;
    if (work_.rank == 0 && own.first == 0 && args_.parts != nullptr) args_.parts[index] = work_.share.parts;
    if (work_.share.parts == 0) return write_result(args_.problem, place, joined, own, padding());
    const int64_t slot = index * args_.split.slots +
                         (work_.rank > 0 ? args_.split.chunks.chunk_of(end - 1) - work_.share.slot_origin : 0);
    if (own.first == 0) static_cast<Partial<C>*>(args_.slot_weights)[slot] = joined.weights;
#pragma unroll
    for (int i = 0; i < N; i += Run) {
      const int feature = own.first + i / Run * own.step;
      Values<C, Run> run;
#pragma unroll
      for (int k = 0; k < Run; ++k) run[k] = joined.sums[i + k];
      if (feature < args_.slot_pitch)
        store(static_cast<C*>(args_.slot_sums) + slot * args_.slot_pitch + feature, narrow<C>(run));
    }
  }

  /// By every thread, at the end: a cluster joins its own slots, in which a row has up to `Features`.
  template <class C, int Features>
  EAVES_DEVICE void finish() const {
    if (args_.cluster == 1 || work_.share.parts == 0) return;
    constexpr int kWarps = Features / kWarp;
    const auto blocks = args_.split.blocks.value();
    cluster_sync();
#pragma unroll 1
    for (int task = thread_index() / kWarp * blocks + work_.rank; task < work_.rows * kWarps;
         task += args_.teams * kTeamWarps * blocks) {
      join_slots<C>(args_, place_of(task / kWarps), work_.share.parts,
                    task % kWarps * kWarp + thread_index() % kWarp);
    }
  }

 private:
  [[nodiscard]] EAVES_DEVICE bool has_offsets() const { return args_.problem.query_offsets.data != nullptr; }
  /// The queries past the last offset count as one more sequence, with no keys.
  [[nodiscard]] EAVES_DEVICE bool padding() const { return work_.sequence == args_.problem.sequences; }

  /// The last sequence that starts at this query or before. Each round of the search has a probe for each lane.
  [[nodiscard]] EAVES_DEVICE int sequence_of(int query) const {
    const DecodeAttentionProblem& problem = args_.problem;
    const int lane = thread_index() % kWarp;
    int low = 0;
    for (auto count = static_cast<int>(problem.sequences + 1); count > 1;) {
      const int step = ceil_div(count, kWarp);
      const bool passed =
          lane > 0 && lane * step < count &&
          load_index(problem.query_offsets, (low + lane * step) * problem.query_offsets_stride) <= query;
      const int skipped = reduce_lanes(passed ? step : 0, Plus{});
      low += skipped;
      count = std::min(step, count - skipped);
    }
    return low;
  }

  [[nodiscard]] EAVES_DEVICE RowPlace place_of(int row) const {
    const auto [query, member] = args_.heads_per_key.divide(work_.first_row + row);
    return {query, work_.cache_head * args_.heads_per_key.value() + member};
  }

  const DecodeAttention& args_;
  BlockWork& work_;
};

struct AttentionKernel {
  void (*kernel)(DecodeAttention);
  AttentionNeeds needs;
};

/// For 16-bit q, and caches of one type with up to 256 features. It counts keys and pages with an int.
/// Otherwise nothing. The layout has no say, since the kernels round differently.
std::optional<AttentionKernel> tensor_attention_kernel(const DecodeAttentionProblem& problem);

}  // namespace eaves::cuda
