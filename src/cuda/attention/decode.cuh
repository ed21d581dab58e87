#pragma once

// What the kernels of decode_attention share. A sequence's tokens are dealt in turn to the warps of its
// blocks, so any length spreads evenly. The warps' results are joined in the block, and the blocks' either
// in a cluster or by a merge that follows.

#include <optional>

#include "cuda/attention/plan.h"
#include "cuda/engine/reduce/reduce.cuh"
#include "problem/decoder.h"

namespace eaves::cuda {

inline constexpr int kAttentionThreads = kAttentionWarps * kWarp;

struct DecodeAttention {
  /// Its outputs are those of this launch: the parts, if a merge follows.
  DecodeAttentionProblem problem;
  DType out_type;
  int64_t out_part_stride;
  int64_t lse_part_stride;
  /// The blocks that share a sequence's tokens are `cluster` times `parts`.
  int cluster_log2;
  Divisor parts;
  Divisor cache_heads;
  /// The blocks that share a cache head each take some of its query heads or some of its value's features.
  Divisor head_groups;
  Divisor feature_groups;
  int64_t queries_per_head;
  Divisor page_size;
};

/// One block's share of the work: up to `Heads` query heads, and up to `Features` of the values.
template <class C, int Heads, int Features>
class AttentionBlock {
  static constexpr int kOwn = Features / kWarp;

 public:
  /// What some tokens give for one head: the sum of their values, weighted against `weights.peak`.
  struct alignas(kPackBytes) Sum {
    C values[Features];
    Partial<C> weights;
  };
  /// Shared memory holds the sums that the cluster's other blocks send, then a sum for each warp and head.
  /// Until those are due, their place is a workspace.
  static constexpr int shared_bytes(int workspace_bytes = 0) {
    return kAttentionWarps * kWidth<Sum> + std::max(workspace_bytes, Heads * kAttentionWarps * kWidth<Sum>);
  }
  static EAVES_DEVICE std::byte* workspace() { return dynamic_shared() + kAttentionWarps * kWidth<Sum>; }

  struct Tokens {
    int64_t first;
    int64_t end;
    int step;
  };

  struct Slot {
    int64_t page;
    int64_t offset;
    bool bad;
  };

  EAVES_DEVICE explicit AttentionBlock(const DecodeAttention& args) : args_(args) {
    const auto [by_features, feature_group] = args.feature_groups.divide(block_index() >> args.cluster_log2);
    const auto [by_queries, head_group] = args.head_groups.divide(by_features);
    const auto [by_heads, cache_head] = args.cache_heads.divide(by_queries);
    const auto [sequence, part] = args.parts.divide(by_heads);
    sequence_ = sequence;
    cache_head_ = cache_head;
    first_head_ = cache_head * args.queries_per_head + head_group * Heads;
    first_feature_ = feature_group * Features;
    part_ = static_cast<int>(part);
    heads_ = at_most(args.queries_per_head - head_group * Heads, Heads);
    if (args.cluster_log2 > 0) cluster_arrive();
  }

  static EAVES_DEVICE int warp() { return static_cast<int>(threadIdx.x / kWarp); }
  static EAVES_DEVICE int lane() { return static_cast<int>(threadIdx.x % kWarp); }
  [[nodiscard]] EAVES_DEVICE int heads() const { return heads_; }
  [[nodiscard]] EAVES_DEVICE int64_t first_feature() const { return first_feature_; }
  [[nodiscard]] EAVES_DEVICE int features() const {
    return at_most(args_.problem.v.features - first_feature_, Features);
  }

  [[nodiscard]] EAVES_DEVICE int64_t q_offset(int head) const {
    return sequence_ * args_.problem.q_strides.batch + (first_head_ + head) * args_.problem.q_strides.head;
  }
  [[nodiscard]] EAVES_DEVICE int64_t row_offset(const DecodeAttentionProblem::Cache& cache,
                                                const Slot& slot) const {
    return slot.page * cache.strides.batch + slot.offset * cache.strides.token +
           cache_head_ * cache.strides.head;
  }

  /// This warp's tokens, in runs of `run`.
  [[nodiscard]] EAVES_DEVICE Tokens tokens(int run) const {
    const DecodeAttentionProblem& problem = args_.problem;
    const int64_t end = std::clamp<int64_t>(load_index(problem.lengths, sequence_ * problem.lengths_stride), 0,
                                            problem.pages_per_sequence * problem.page_size);
    return {std::max<int64_t>(0, end - problem.window) + turn() * run, end, blocks() * kAttentionWarps * run};
  }

  /// Where a token of this warp's first run will lie, if that can be told before begin_kernel().
  [[nodiscard]] EAVES_DEVICE std::optional<Slot> expected_slot(int run, int token) const {
    const DecodeAttentionProblem& problem = args_.problem;
    const int64_t offset = turn() * run + token;
    if (problem.page_table.data != nullptr || problem.window < problem.page_size || offset >= problem.page_size)
      return std::nullopt;
    return Slot{sequence_, offset, false};
  }

  [[nodiscard]] EAVES_DEVICE Slot slot_of(int64_t token) const {
    const DecodeAttentionProblem& problem = args_.problem;
    if (problem.page_table.data == nullptr) return {sequence_, token, false};
    const auto [entry, offset] = args_.page_size.divide(token);
    const int64_t page = load_index(
        problem.page_table, sequence_ * problem.page_table_stride[0] + entry * problem.page_table_stride[1]);
    return {page, offset, page < 0 || page >= problem.pages};
  }

  /// Where this warp leaves its result for a head.
  static EAVES_DEVICE Sum& sum_of(int head) { return sums()[warp() * Heads + head]; }

  /// Joins the warps' sums and writes the result. Warp h takes head h.
  EAVES_DEVICE void finish() const {
    const int head = warp();
    Joined joined{};
    __syncthreads();
    if (head < heads_) joined = join(sums() + head, kAttentionWarps, Heads);
    if (args_.cluster_log2 > 0) {
      const int cluster = 1 << args_.cluster_log2;
      const int owner = head & (cluster - 1);
      Sum* received = sums() - kAttentionWarps + head - owner;
      cluster_wait();
      if (head < heads_) {
        Sum* sent = in_cluster_block(received + rank(), owner);
        store(sent->values + lane() * kOwn, narrow<C>(joined.values));
        if (lane() == 0) sent->weights = joined.weights;
      }
      cluster_sync();
      if (owner != rank() || head >= heads_) return;
      joined = join(received, cluster, 1);
    }
    if (head < heads_) write(first_head_ + head, joined);
  }

 private:
  /// A lane's features of a Sum.
  struct Joined {
    Values<C, kOwn> values;
    Partial<C> weights;
  };

  static EAVES_DEVICE Sum* sums() { return reinterpret_cast<Sum*>(workspace()); }
  [[nodiscard]] EAVES_DEVICE int rank() const {
    return static_cast<int>(blockIdx.x) & ((1 << args_.cluster_log2) - 1);
  }

  [[nodiscard]] EAVES_DEVICE int blocks() const {
    return static_cast<int>(args_.parts.value()) << args_.cluster_log2;
  }
  /// Runs go to each block before any gets a second, as a multiprocessor's bandwidth is small.
  [[nodiscard]] EAVES_DEVICE int turn() const {
    return warp() * blocks() + (part_ << args_.cluster_log2) + rank();
  }

  static EAVES_DEVICE Joined join(const Sum* sums, int count, int stride) {
    Joined joined{{}, {-kInfinity<C>, 0}};
#pragma unroll
    for (int i = 0; i < kAttentionWarps; ++i) {
      if (i < count) joined.weights.peak = max_or_nan(joined.weights.peak, sums[i * stride].weights.peak);
    }
#pragma unroll
    for (int i = 0; i < kAttentionWarps; ++i) {
      if (i >= count) continue;
      const Sum& sum = sums[i * stride];
      const C weight = fast_exp(sum.weights.peak - shift_for(joined.weights.peak));
      const auto values = widen(load<C, kOwn>(sum.values + lane() * kOwn));
      joined.weights.total += weight * sum.weights.total;
#pragma unroll
      for (int f = 0; f < kOwn; ++f) joined.values[f] += weight * values[f];
    }
    return joined;
  }

  EAVES_DEVICE void write(int64_t head, Joined joined) const {
    const DecodeAttentionProblem& problem = args_.problem;
    const C factor = joined.weights.inverse() * value_of<C>(problem.v.scale);
    for (C& value : joined.values) value *= factor;
    const HeadStrides& strides = problem.out_strides;
    const int64_t offset = part_ * args_.out_part_stride + sequence_ * strides.batch + head * strides.head +
                           (first_feature_ + lane() * kOwn) * strides.feature;
    switch_float<C, false>(args_.out_type, [&]<class T>(std::type_identity<T>) {
      store_some(static_cast<T*>(problem.out) + offset, narrow<T>(joined.values), 0, features() - lane() * kOwn,
                 strides.feature);
    });
    if (lane() != 0 || first_feature_ != 0) return;
    static_cast<C*>(problem.out_lse)[part_ * args_.lse_part_stride + sequence_ * problem.out_lse_stride[0] +
                                     head * problem.out_lse_stride[1]] =
        joined.weights.peak + std::log(joined.weights.total);
  }

  const DecodeAttention& args_;
  int64_t sequence_;
  int64_t cache_head_;
  int64_t first_head_;
  int64_t first_feature_;
  int part_;
  int heads_;
};

/// A kernel, and what one of its blocks takes.
struct AttentionKernel {
  void (*kernel)(DecodeAttention);
  int heads;
  int features;
  /// The tokens that a warp takes at a time.
  int run;
  int shared_bytes;
};

/// For 16-bit q, and caches of one type in aligned packs with up to 256 features. Otherwise nothing.
std::optional<AttentionKernel> tensor_attention_kernel(const DecodeAttentionProblem& problem);

}  // namespace eaves::cuda
