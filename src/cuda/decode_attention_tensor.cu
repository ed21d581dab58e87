// decode_attention on the tensor cores. A warp takes 16 tokens at a time, straight from global memory
// into the operands' registers: a product does not care in which order it meets the features, so each lane
// keeps the whole packs that it loads.

#include "cuda/decode_attention.cuh"
#include "cuda/device/mma.cuh"

namespace eaves::cuda {
namespace {

constexpr int kHeads = 8;
constexpr int kRun = 16;

/// What the tensor cores are given for a cache's type.
template <class Cache>
using Operand = std::conditional_t<kWidth<Cache> == 1, f16, Cache>;

/// Elements 2 * i and the next.
template <class Cache, int N>
EAVES_DEVICE uint32_t operand_pair(const Pack<Cache, N>& pack, int i) {
  if constexpr (kWidth<Cache> == 1) {
    return fp8_pair_to_f16<Cache>(pack.word[i / 2] >> i % 2 * 16);
  } else {
    return pack.word[i];
  }
}

/// One lane's packs of a cached row that `Lanes` lanes share.
template <class Cache, int Depth, int Lanes>
struct RowShare {
  static constexpr int N = std::min(kLanes<Cache>, Depth / Lanes);
  static constexpr int kPacks = Depth / Lanes / N;
  static constexpr int kPairs = Depth / Lanes / 2;

  Pack<Cache, N> packs[kPacks];

  static EAVES_DEVICE int feature_of(int member, int pair) {
    return (2 * pair / N * Lanes + member) * N + 2 * pair % N;
  }

  /// Features from `features` on are zero.
  EAVES_DEVICE void read(const Cache* row, int member, int features) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      packs[p] = {};
      if (p * Lanes * N < features - member * N) packs[p] = load<Cache, N>(row + member * N + p * Lanes * N);
    }
  }

  [[nodiscard]] EAVES_DEVICE uint32_t pair(int i) const { return operand_pair(packs[2 * i / N], i % (N / 2)); }
};

template <class Cache, int Depth>
struct alignas(kPackBytes) StagedQuery {
  Operand<Cache> features[Depth];
  /// Turns this head's products into scores.
  float scale;
  /// Puts the reads of neighbouring heads in different banks.
  std::byte padding[kWidth<Cache> == 1 ? 12 : 60];

  /// By one warp. A head that is not `present` is zero.
  EAVES_DEVICE void fill(const DecodeAttentionProblem& problem, int64_t offset, bool present, int lane) {
    constexpr int kOwn = Depth / kWarp;
    const int count = present ? static_cast<int>(problem.k.features) - lane * kOwn : 0;
    const int64_t stride = problem.q_strides.feature;
    const auto bits = load_some<f16, kOwn>(static_cast<const f16*>(problem.q) + offset + lane * kOwn * stride,
                                           0, count, stride);
    auto pack = std::bit_cast<Pack<Operand<Cache>, kOwn>>(bits);
    float factor = static_cast<float>(problem.scale);
    if constexpr (kWidth<Cache> == 1) {
      // A power of two brings the largest feature just under 2^15, so that bf16 fits f16.
      auto values = problem.type == DType::f16 ? widen(bits) : widen(std::bit_cast<Pack<bf16, kOwn>>(bits));
      float largest = 0;
      for (const float value : values) largest = std::max(largest, std::abs(value));
      const auto exponent = static_cast<int>(std::bit_cast<uint32_t>(reduce_lanes(largest, Max{})) >> 23);
      const int up = std::min(127 + 14 - exponent, 64);
      for (float& value : values) value *= std::bit_cast<float>((127 + up) << 23);
      pack = narrow<f16>(values);
      factor *= value_of<float>(problem.k.scale) * std::bit_cast<float>((127 - up) << 23);
    }
    store(features + lane * kOwn, pack);
    if (lane == 0) scale = factor;
  }
};

template <class Cache, int Depth>
__global__ void __launch_bounds__(kAttentionThreads, Depth <= 128 ? 2 : 1)
    decode_attention_tensor(const __grid_constant__ DecodeAttention args) {
  using Block = AttentionBlock<float, kHeads, Depth>;
  using T = Operand<Cache>;
  using Key = RowShare<Cache, Depth, 4>;
  using Value = RowShare<Cache, Depth, 8>;
  __shared__ StagedQuery<Cache, Depth> queries[kHeads];
  const DecodeAttentionProblem& problem = args.problem;
  const Block block(args);
  const int lane = Block::lane();
  // A lane's place in the operands' 8x8 matrices.
  const int row = lane / 4;
  const int quarter = lane % 4;
  begin_kernel();
  admit_next_kernel();

  const auto tokens = block.tokens(kRun);
  queries[Block::warp()].fill(problem, block.q_offset(Block::warp()), Block::warp() < block.heads(), lane);
  __syncthreads();
  const StagedQuery<Cache, Depth>& query = queries[row];

  // Of head `row`, over this lane's tokens.
  Partial<float> weights{-kInfinity<float>, 0};
  // Each holds a pair of features for heads 2 * quarter and the next.
  std::array<float, 4> sums[Value::kPairs] = {};
#pragma unroll 1
  for (int64_t first = tokens.first; first < tokens.end; first += tokens.step) {
    // Lane i finds the key of token i, and lane 16 + i its value.
    const int count = at_most(tokens.end - first, kRun);
    const auto slot = block.slot_of(first + std::min(lane % kRun, count - 1));
    if (__any_sync(kWholeWarp, slot.bad)) {
      weights.peak = std::numeric_limits<float>::quiet_NaN();
      break;
    }
    const int64_t offset = lane < kRun ? block.k_offset(slot) : block.v_offset(slot);
    Key keys[2];
    Value values[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      keys[i].read(
          static_cast<const Cache*>(problem.k.array.data) + __shfl_sync(kWholeWarp, offset, 8 * i + row),
          quarter, static_cast<int>(problem.k.features));
    }
    const auto token_of = [&](int i) { return i / 2 * 8 + 2 * quarter + i % 2; };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i].read(
          static_cast<const Cache*>(problem.v.array.data) + __shfl_sync(kWholeWarp, offset, kRun + token_of(i)),
          row, token_of(i) < count ? static_cast<int>(problem.v.features) : 0);
    }

    std::array<float, 4> products[2] = {};
#pragma unroll
    for (int pair = 0; pair < Key::kPairs; pair += kLanes<T> / 2) {
      const Pack<T> q = load(query.features + Key::feature_of(quarter, pair));
#pragma unroll
      for (int w = 0; w < kLanes<T> / 2; w += 2) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          multiply_add<T>(products[i], {q.word[w], 0, q.word[w + 1], 0},
                          {keys[i].pair(pair + w), keys[i].pair(pair + w + 1)});
        }
      }
    }

    Values<float, 4> scores;
    float peak = weights.peak;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] =
          token_of(i) < count ? rounded_product(products[i / 2][i % 2], query.scale) : -kInfinity<float>;
      peak = max_or_nan(peak, scores[i]);
    }
    peak = reduce_lanes(peak, Max{}, 4);
    const float decay = fast_exp(weights.peak - shift_for(peak));
    weights = {peak, weights.total * decay};
    for (float& score : scores) {
      score = fast_exp(score - shift_for(peak));
      weights.total += score;
    }
    const Pack<T, 4> probabilities = narrow<T>(scores);
    const float decays[2] = {__shfl_sync(kWholeWarp, decay, 8 * quarter),
                             __shfl_sync(kWholeWarp, decay, 8 * quarter + 4)};

#pragma unroll
    for (int pair = 0; pair < Value::kPairs; ++pair) {
      std::array<uint32_t, 4> by_feature;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[pair][i] *= decays[i % 2];
        by_feature[i] =
            __byte_perm(values[i & 2].pair(pair), values[i | 1].pair(pair), i % 2 == 0 ? 0x5410 : 0x7632);
      }
      multiply_add<T>(sums[pair], by_feature, {probabilities.word[0], probabilities.word[1]});
    }
  }

  weights.total = reduce_lanes(weights.total, Plus{}, 4);
  if (quarter == 0) Block::sum_of(row).weights = weights;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (2 * quarter + i >= block.heads()) continue;
#pragma unroll
    for (int pair = 0; pair < Value::kPairs; pair += 2) {
      store(Block::sum_of(2 * quarter + i).values + Value::feature_of(row, pair),
            narrow<float>(
                Values<float, 4>{sums[pair][i], sums[pair][i + 2], sums[pair + 1][i], sums[pair + 1][i + 2]}));
    }
  }
  block.finish();
}

template <class Cache, int Depth>
AttentionKernel kernel_of() {
  return {decode_attention_tensor<Cache, Depth>, kHeads, Depth, kRun,
          AttentionBlock<float, kHeads, Depth>::kSharedBytes};
}

bool in_packs(const DecodeAttentionProblem::Cache& cache) {
  const HeadStrides& strides = cache.strides;
  return strides.feature == 1 && misalignment(cache.array.data) == 0 &&
         (strides.batch | strides.token | strides.head | cache.features) %
                 (kPackBytes / size_of(cache.array.type)) ==
             0;
}

}  // namespace

std::optional<AttentionKernel> tensor_attention_kernel(const DecodeAttentionProblem& problem) {
  const int64_t depth = std::max(problem.k.features, problem.v.features);
  if (size_of(problem.type) != 2 || problem.k.array.type != problem.v.array.type || depth > 256 ||
      !in_packs(problem.k) || !in_packs(problem.v)) {
    return std::nullopt;
  }
  return with_type<e4m3, e5m2, f16, bf16>(problem.k.array.type, [&]<class Cache>(std::type_identity<Cache>) {
    return depth <= 64    ? kernel_of<Cache, 64>()
           : depth <= 128 ? kernel_of<Cache, 128>()
                          : kernel_of<Cache, 256>();
  });
}

}  // namespace eaves::cuda
