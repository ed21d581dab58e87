// decode_attention: how the tokens are split, and the plain kernel for what the tensor cores do not take.

#include "cuda/attention/decode.cuh"
#include "cuda/backend.h"
#include "problem/softmax.h"

namespace eaves::cuda {
namespace {

constexpr int kPlainRun = 4;
constexpr int kPlainFeatures = 128;

template <class C>
using PlainBlock = AttentionBlock<C, 1, kPlainFeatures>;

/// One feature of each token of a run, or zeros from token `count` on.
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

/// Any types, strides and head sizes: a block takes one query head, and a warp's lanes take its features.
template <class C>
__global__ void __launch_bounds__(kAttentionThreads)
    decode_attention_plain(const __grid_constant__ DecodeAttention args) {
  using Block = PlainBlock<C>;
  constexpr int kOwn = kPlainFeatures / kWarp;
  const DecodeAttentionProblem& problem = args.problem;
  const Block block(args);
  begin_kernel();

  const auto tokens = block.tokens(kPlainRun);
  const C scale = static_cast<C>(problem.scale) * value_of<C>(problem.k.scale);
  Partial<C> weights{-kInfinity<C>, 0};
  Values<C, kOwn> sums{};
  for (int64_t first = tokens.first; first < tokens.end; first += tokens.step) {
    const int count = at_most(tokens.end - first, kPlainRun);
    const auto slot = block.slot_of(first + std::min(Block::lane(), count - 1));
    if (__any_sync(kWholeWarp, slot.bad)) {
      weights.peak = std::numeric_limits<C>::quiet_NaN();
      break;
    }
    const auto of_each_token = [](int64_t offset) {
      Offsets<kPlainRun> offsets;
#pragma unroll
      for (int i = 0; i < kPlainRun; ++i) offsets[i] = __shfl_sync(kWholeWarp, offset, i);
      return offsets;
    };

    Values<C, kPlainRun> values[kOwn];
    switch_float<C>(problem.v.array.type, [&]<class T>(std::type_identity<T>) {
      const auto offsets = of_each_token(block.row_offset(problem.v, slot));
#pragma unroll
      for (int f = 0; f < kOwn; ++f) {
        const int feature = f * kWarp + Block::lane();
        values[f] = load_run<C, T>(problem.v, offsets, block.first_feature() + feature,
                                   feature < block.features() ? count : 0);
      }
    });
    Values<C, kPlainRun> scores{};
    switch_float<C>(problem.k.array.type, [&]<class T>(std::type_identity<T>) {
      const auto offsets = of_each_token(block.row_offset(problem.k, slot));
#pragma unroll 1
      for (int64_t feature = Block::lane(); feature < problem.k.features; feature += kWarp) {
        const auto keys = load_run<C, T>(problem.k, offsets, feature, kPlainRun);
        const C query =
            load_as<C>({problem.q, problem.type}, block.q_offset(0) + feature * problem.q_strides.feature);
#pragma unroll
        for (int i = 0; i < kPlainRun; ++i) scores[i] += query * keys[i];
      }
    });

    C peak = weights.peak;
#pragma unroll
    for (int i = 0; i < kPlainRun; ++i) {
      const C product = reduce_lanes(scores[i], Plus{});
      scores[i] = i < count ? rounded_product(product, scale) : -kInfinity<C>;
      peak = max_or_nan(peak, scores[i]);
    }
    const C decay = fast_exp(weights.peak - shift_for(peak));
    weights = {peak, weights.total * decay};
    for (C& sum : sums) sum *= decay;
#pragma unroll
    for (int i = 0; i < kPlainRun; ++i) {
      const C weight = fast_exp(scores[i] - shift_for(peak));
      weights.total += weight;
#pragma unroll
      for (int f = 0; f < kOwn; ++f) sums[f] += weight * values[f][i];
    }
  }

  if (Block::lane() == 0) Block::sum_of(0).weights = weights;
#pragma unroll
  for (int f = 0; f < kOwn; ++f) Block::sum_of(0).values[f * kWarp + Block::lane()] = sums[f];
  block.finish();
}

AttentionKernel kernel_for(const DecodeAttentionProblem& problem, const DeviceInfo& device) {
  const auto tensor = tensor_attention_kernel(problem);
  if (tensor && tensor->shared_bytes <= device.max_shared_bytes) return *tensor;
  return with_type<double, float>(compute_type(problem.type), []<class C>(std::type_identity<C>) {
    return AttentionKernel{decode_attention_plain<C>, 1, kPlainFeatures, kPlainRun,
                           PlainBlock<C>::shared_bytes()};
  });
}

/// Joins the parts that `launched` wrote into the problem's outputs.
void merge_parts(const DecodeAttentionProblem& problem, const DecodeAttention& launched, const Queue& queue) {
  const auto rows_of = [](const DecodeAttentionProblem& of) {
    return Axes<2>{2,
                   {of.sequences, of.query_heads},
                   {{of.out_strides.batch, of.out_strides.head}, {of.out_lse_stride[0], of.out_lse_stride[1]}}};
  };
  const MergeProblem::Stack stack{.value = {launched.problem.out, launched.out_type},
                                  .lse = launched.problem.out_lse,
                                  .feature_stride = 1,
                                  .depth_stride = {launched.out_part_stride, launched.lse_part_stride},
                                  .rows = rows_of(launched.problem)};
  run(MergeProblem{.stacks = {&stack, 1},
                   .depth = launched.parts.value(),
                   .out = {problem.out, problem.type},
                   .out_lse = problem.out_lse,
                   .features = problem.v.features,
                   .out_feature_stride = problem.out_strides.feature,
                   .rows = rows_of(problem),
                   .base_two = false},
      queue);
}

}  // namespace

void run(const DecodeAttentionProblem& problem, const Queue& queue) {
  const AttentionKernel chosen = kernel_for(problem, queue.info());
  const int64_t features = problem.v.features;
  const int64_t queries_per_head = problem.query_heads / problem.cache_heads;
  const int64_t head_groups = ceil_div(queries_per_head, chosen.heads);
  const int64_t feature_groups = std::max<int64_t>(1, ceil_div(features, chosen.features));
  const int64_t blocks = problem.sequences * problem.cache_heads * head_groups * feature_groups;
  const int64_t longest =
      std::clamp<int64_t>(problem.pages_per_sequence * problem.page_size, 1, problem.window);
  const auto [parts, cluster] = split_tokens(ceil_div(longest, chosen.run), blocks, queue.info());

  DecodeAttention args{.problem = problem,
                       .out_type = problem.type,
                       .out_part_stride = 0,
                       .lse_part_stride = 0,
                       .cluster_log2 = log2_of(cluster),
                       .parts = Divisor(parts),
                       .cache_heads = Divisor(problem.cache_heads),
                       .head_groups = Divisor(head_groups),
                       .feature_groups = Divisor(feature_groups),
                       .queries_per_head = queries_per_head,
                       .page_size = Divisor(std::max<int64_t>(1, problem.page_size))};
  const Grid grid{blocks * parts * cluster, kAttentionThreads, chosen.shared_bytes, cluster};
  if (parts == 1) return launch(chosen.kernel, grid, queue, args);

  const int64_t rows = problem.sequences * problem.query_heads;
  args.out_type = compute_type(problem.type);
  const int64_t lse_bytes = parts * rows * size_of(args.out_type);
  const Scratch scratch(queue, lse_bytes * (features + 1));
  args.problem.out = scratch.as<void>();
  args.problem.out_strides = {
      .batch = problem.query_heads * features, .token = 0, .head = features, .feature = 1};
  args.out_part_stride = rows * features;
  args.problem.out_lse = scratch.as<std::byte>() + lse_bytes * features;
  args.problem.out_lse_stride[0] = problem.query_heads;
  args.problem.out_lse_stride[1] = 1;
  args.lse_part_stride = rows;
  launch(chosen.kernel, grid, queue, args);
  merge_parts(problem, args, queue);
}

}  // namespace eaves::cuda
