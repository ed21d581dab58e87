// decode_attention: the launches, and the plain kernel for what the tensor cores do not take.

#include "cuda/attention/decode.cuh"
#include "cuda/backend.h"
#include "cuda/device/softcap.cuh"
#include "eaves/error.h"

namespace eaves::cuda {
namespace {

/// The keys that a warp of the plain kernel takes at a time.
constexpr int kPlainRun = 4;
constexpr int kPlainOwn = kTeamThreads / kWarp;

/// One feature of each key of a run, or zeros from key `count` on.
template <class C, class T>
EAVES_DEVICE auto load_run(const DecodeAttentionProblem::Cache& cache, const Offsets<kPlainRun>& offsets,
                           int64_t feature, int count) {
  Pack<T, kPlainRun> pack{};
#pragma unroll
  for (int i = 0; i < kPlainRun; ++i) {
    if (i < count) {
      pack.insert(
          i, load_bits(static_cast<const T*>(cache.array.data) + offsets[i] + feature * cache.strides.feature));
    }
  }
  return widen<C>(pack);
}

/// One warp's runs of these keys, by the online softmax. Its lanes take the features in turn.
template <class C>
EAVES_DEVICE Attended<C, kPlainOwn> attend_runs(const DecodeAttention& args, const AttentionBlock& block,
                                                const KeyRange& keys) {
  const DecodeAttentionProblem& problem = args.problem;
  const int lane = thread_index() % kWarp;
  const C scale = static_cast<C>(problem.scale) * value_of<C>(problem.k.scale);
  const int64_t q_offset = block.q_offset(0);
  Attended<C, kPlainOwn> result;
  auto& [weights, sums] = result;
  for (int64_t first = keys.begin + thread_index() / kWarp * kPlainRun; first < keys.end;
       first += kTeamWarps * kPlainRun) {
    const int count = at_most(keys.end - first, kPlainRun);
    const int64_t key = first + std::min(lane, count - 1);
    const Divisor::Result slot = args.page_size.divide(key);
    const int64_t page = problem.page_table.data == nullptr
                             ? block->sequence
                             : load_index(problem.page_table, block->sequence * problem.page_table_stride[0] +
                                                                  slot.quotient * problem.page_table_stride[1]);
    if (__any_sync(kWholeWarp, page < 0 || page >= problem.pages)) {
      weights.peak = std::numeric_limits<C>::quiet_NaN();
      break;
    }
    const auto offsets_in = [&](const DecodeAttentionProblem::Cache& cache) {
      const int64_t offset = page * cache.strides.batch + slot.remainder * cache.strides.token +
                             block->cache_head * cache.strides.head;
      Offsets<kPlainRun> offsets;
#pragma unroll
      for (int i = 0; i < kPlainRun; ++i) offsets[i] = __shfl_sync(kWholeWarp, offset, i);
      return offsets;
    };

    Values<C, kPlainRun> values[kPlainOwn];
    switch_float<C>(problem.v.array.type, [&]<class T>(std::type_identity<T>) {
      const auto offsets = offsets_in(problem.v);
#pragma unroll
      for (int f = 0; f < kPlainOwn; ++f) {
        const int feature = block->feature_group * kTeamThreads + f * kWarp + lane;
        values[f] = load_run<C, T>(problem.v, offsets, feature, feature < problem.v.features ? count : 0);
      }
    });
    Values<C, kPlainRun> scores{};
    switch_float<C>(problem.k.array.type, [&]<class T>(std::type_identity<T>) {
      const auto offsets = offsets_in(problem.k);
#pragma unroll 1
      for (int64_t feature = lane; feature < problem.k.features; feature += kWarp) {
        const auto run = load_run<C, T>(problem.k, offsets, feature, kPlainRun);
        const C query = load_as<C>({problem.q, problem.type}, q_offset + feature * problem.q_strides.feature);
#pragma unroll
        for (int i = 0; i < kPlainRun; ++i) scores[i] = std::fma(query, run[i], scores[i]);
      }
    });

    for (C& score : scores) score = rounded_product(reduce_lanes(score, Plus{}), scale);
    apply_softcap<C>(scores, problem.softcap);
    C peak = weights.peak;
#pragma unroll
    for (int i = 0; i < kPlainRun; ++i) {
      if (i >= count) scores[i] = -kInfinity<C>;
      peak = max_or_nan(peak, scores[i]);
    }
    const C decay = fast_exp(weights.peak - shift_for(peak));
    weights = {peak, rounded_product(weights.total, decay)};
    for (C& sum : sums) sum *= decay;
#pragma unroll
    for (int i = 0; i < kPlainRun; ++i) {
      const C weight = fast_exp(scores[i] - shift_for(peak));
      weights.total += weight;
#pragma unroll
      for (int f = 0; f < kPlainOwn; ++f) sums[f] = std::fma(weight, values[f][i], sums[f]);
    }
  }
  return result;
}

template <class C>
struct WarpSums {
  C sums[kTeamThreads];
  Partial<C> weights;
};

/// Any types and head sizes: a block takes one row, and has a thread for each of its features of the values.
template <class C>
__global__ void __launch_bounds__(kTeamThreads, kWidth<C> == 4 ? 4 : 3)
    decode_attention_plain(const __grid_constant__ DecodeAttention args) {
  WorkFinder finder(args);
  begin_kernel();
  if (!finder.find()) return;
  const BlockWork& work = finder.work();
  const AttentionBlock block(args, work);

  auto* warps = reinterpret_cast<WarpSums<C>*>(dynamic_shared());
  const OwnFeatures<1> own{block->feature_group * kTeamThreads + thread_index()};
  Attended<C, 1> joined;
  for (int tile = work.share.tiles.begin; tile < work.share.tiles.end;) {
    const int end = block.chunk_end(tile);
    const auto [weights, sums] = attend_runs<C>(args, block, work.keys.within({tile, end}));
    WarpSums<C>& published = warps[thread_index() / kWarp];
    __syncthreads();
#pragma unroll
    for (int f = 0; f < kPlainOwn; ++f) published.sums[f * kWarp + thread_index() % kWarp] = sums[f];
    if (thread_index() % kWarp == 0) published.weights = weights;
    __syncthreads();
    Attended<C, 1> chunk;
#pragma unroll 1
    for (int warp = 0; warp < kTeamWarps; ++warp)
      chunk.join({warps[warp].weights, {warps[warp].sums[thread_index()]}});
    block.deliver(0, end, chunk, joined, own);
    tile = end;
  }
}

/// By a warp, with a feature for each lane: joins a row's slots and writes the result.
template <class C>
EAVES_DEVICE void join_slots(const DecodeAttention& args, const QueryHead& row, const SlotRange& slots,
                             int feature) {
  constexpr int kAtOnce = 8;
  const int64_t origin = slots.first;
  const int parts = slots.count;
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

struct SlotJoin {
  DecodeAttention attention;
  SmallDivisor query_heads;
  SmallDivisor blocks_per_row;
  int rows;
  /// The rows of one block lie so far apart, since those of one sequence all have slots or all have none.
  int spacing;
};

/// A block takes some features of up to a warp's worth of rows.
template <class C>
__global__ void __launch_bounds__(kTeamThreads) join_attention_slots(const __grid_constant__ SlotJoin join) {
  const DecodeAttention& args = join.attention;
  const auto [first_row, group] = join.blocks_per_row.divide(static_cast<int>(block_index()));
  const int row = first_row + thread_index() % kWarp * join.spacing;
  admit_next_kernel();
  begin_kernel();
  const SlotRange own = row < join.rows ? args.filled[row] : SlotRange{};
  // Bad offsets may have left a row's entry unwritten.
  const bool filled = own.first >= 0 && own.count > 0 && own.count <= args.split.slots - own.first;
#pragma unroll 1
  for (uint32_t left = votes_in_warp(filled); left != 0; left &= left - 1) {
    const int lane = __popc(~left & (left - 1));
    const auto [query, head] = join.query_heads.divide(first_row + lane * join.spacing);
    const SlotRange slots{__shfl_sync(kWholeWarp, own.first, lane), __shfl_sync(kWholeWarp, own.count, lane)};
    join_slots<C>(args, {query, head}, slots, group * kTeamThreads + thread_index());
  }
}

AttentionKernel kernel_for(const DecodeAttentionProblem& problem, const DeviceInfo& device) {
  const auto tensor = tensor_attention_kernel(problem);
  if (tensor && tensor->needs.team_bytes + tensor->needs.stage_bytes <= device.max_shared_bytes) return *tensor;
  return with_type<double, float>(compute_type(problem.type), []<class C>(std::type_identity<C>) {
    return AttentionKernel{decode_attention_plain<C>,
                           {.team_rows = 1,
                            .most_teams = 1,
                            .features = kTeamThreads,
                            .team_bytes = kTeamWarps * kWidth<WarpSums<C>>,
                            .stage_bytes = 0}};
  });
}

bool in_packs(const DecodeAttentionProblem::Cache& cache) {
  const HeadStrides& strides = cache.strides;
  const int lanes = kPackBytes / size_of(cache.array.type);
  return strides.feature == 1 && misalignment(cache.array.data) == 0 &&
         (strides.batch | strides.token | strides.head | cache.features) % lanes == 0;
}

}  // namespace

void run(const DecodeAttentionProblem& problem, const Queue& queue) {
  const int64_t rows = problem.queries * problem.query_heads;
  if (std::max({rows, problem.sequences, problem.v.features}) > kMostCounted)
    throw DeviceError("decode_attention: one launch holds at most 2^30 sequences, heads or features");
  const auto [kernel, needs] = kernel_for(problem, queue.info());
  const AttentionPlan plan = plan_attention(problem, needs, queue.info());
  const int64_t heads_per_key = problem.query_heads / problem.cache_heads;
  const int64_t group_rows = int64_t{plan.teams} * needs.team_rows;
  const bool joins_later = plan.split.slots > 0;
  const int first_late = plan.stages > 1 ? ceil_div(plan.teams, 2) : plan.teams;
  const DType compute = compute_type(problem.type);
  const int64_t pitch = round_up(problem.v.features, kLanes<float>);
  const int64_t column_bytes = int64_t{plan.split.slots} * size_of(compute);
  const Scratch scratch(queue, column_bytes * (pitch + 2) + (joins_later ? rows * sizeof(SlotRange) : 0));
  std::byte* weights = scratch.as<std::byte>() + column_bytes * pitch;
  const DecodeAttention args{
      .problem = problem,
      .split = plan.split,
      .teams = plan.teams,
      .stages = SmallDivisor(plan.stages),
      .first_late = first_late,
      .first_copier = first_late % plan.teams,
      .packed = in_packs(problem.k) && in_packs(problem.v),
      .capped = problem.softcap > 0,
      .heads_per_key = SmallDivisor(heads_per_key),
      .group_rows = SmallDivisor(group_rows),
      .page_size = Divisor(std::max<int64_t>(1, problem.page_size)),
      .small_page_size = SmallDivisor(std::clamp<int64_t>(problem.page_size, 1, kMostCounted)),
      .entry_bytes = problem.page_table_stride[1] * (problem.page_table.type == DType::i64 ? 8 : 4),
      .feature_groups = SmallDivisor(plan.columns / problem.cache_heads),
      .columns = SmallDivisor(plan.columns),
      .sharers = SmallDivisor(plan.sharers),
      .helpers = Divisor(std::max(1, plan.split.helpers)),
      .even_helpers = Divisor(std::max(1, plan.split.even_helpers)),
      .groups = static_cast<int>(plan.groups),
      .groups_per_sequence = SmallDivisor(ceil_div(heads_per_key, group_rows)),
      .slot_sums = scratch.as<void>(),
      .slot_weights = weights,
      .filled = joins_later ? reinterpret_cast<SlotRange*>(weights + 2 * column_bytes) : nullptr,
      .slot_pitch = static_cast<int>(pitch)};
  launch(kernel, plan.grid, queue, args);
  if (!joins_later) return;
  const int64_t blocks_per_row = std::max<int64_t>(1, ceil_div(problem.v.features, kTeamThreads));
  // Registers allow 8 blocks on a multiprocessor.
  const int64_t spacing =
      std::clamp<int64_t>(int64_t{8} * queue.info().multiprocessors, ceil_div(rows, kWarp), rows);
  with_type<double, float>(compute, [&]<class C>(std::type_identity<C>) {
    launch(join_attention_slots<C>, {spacing * blocks_per_row, kTeamThreads}, queue,
           {args, SmallDivisor(problem.query_heads), SmallDivisor(blocks_per_row), static_cast<int>(rows),
            static_cast<int>(spacing)});
  });
}

}  // namespace eaves::cuda
