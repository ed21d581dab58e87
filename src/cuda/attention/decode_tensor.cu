// decode_attention on the tensor cores. Each warp streams runs of 16 tokens through its own shared memory. A
// product does not care in which order it meets the features, so each lane keeps the whole packs that it reads.

#include "cuda/attention/decode.cuh"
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

/// A run's keys or values. `Lanes` lanes share a row when it is read, and `Padding` bytes keep the rows that
/// are read together in different banks.
template <class Cache, int Depth, int Lanes, int Padding>
struct alignas(kPackBytes) StagedRows {
  static constexpr int N = std::min(kLanes<Cache>, Depth / Lanes);
  static constexpr int kPairs = Depth / Lanes / 2;

  Cache rows[kRun][Depth + Padding / kWidth<Cache>];

  /// Starts to copy `count` rows, and zeros for the rest. Lane first_lane + i has the offset of row i.
  EAVES_DEVICE void fetch(const DecodeAttentionProblem::Cache& cache, int64_t offset, int first_lane, int count,
                          int lane) {
    constexpr int kPacks = Depth / kLanes<Cache>;
    const int feature = lane % kPacks * kLanes<Cache>;
    const Cache* data = static_cast<const Cache*>(cache.array.data) + feature;
    const int present = feature < cache.features ? count : 0;
    __syncwarp();
    if (count > 0) {
#pragma unroll
      for (int first = 0; first < kRun; first += kWarp / kPacks) {
        const int token = first + lane / kPacks;
        copy_async_padded(&rows[token][feature], data + __shfl_sync(kWholeWarp, offset, first_lane + token),
                          token < present ? kPackBytes : 0);
      }
    }
    commit_copies();
  }

  /// Where the pair starts that a row's lane `member` has as its `pair`.
  static EAVES_DEVICE int feature_of(int member, int pair) {
    return (2 * pair / N * Lanes + member) * N + 2 * pair % N;
  }

  /// The pack that starts with that pair.
  [[nodiscard]] EAVES_DEVICE Pack<Cache, N> read(int token, int member, int pair) const {
    return load<Cache, N>(&rows[token][feature_of(member, pair)]);
  }
};

template <class Cache, int Depth>
struct StagedRun {
  using Key = StagedRows<Cache, Depth, 4, Depth * kWidth<Cache> % 128 == 0 ? 64 : 0>;
  using Value = StagedRows<Cache, Depth, 8, 16>;
  Key keys;
  Value values;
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
      const int up = 127 + 14 - exponent;
      for (float& value : values) value = std::ldexp(value, up);
      pack = narrow<f16>(values);
      factor = std::ldexp(factor * value_of<float>(problem.k.scale), -up);
    }
    store(features + lane * kOwn, pack);
    if (lane == 0) scale = factor;
  }
};

/// A lane's weights for a run, as the tensor cores take them. bf16 has the range of float. For f16 they are
/// scaled up to the top of its range, and what the smallest still lose to underflow is left for further
/// products.
template <class T>
class RunWeights {
  static constexpr bool kUnderflows = std::is_same_v<T, f16>;

 public:
  static constexpr float kGain = kUnderflows ? 0x1p15F : 1;

  EAVES_DEVICE explicit RunWeights(const Values<float, 4>& weights) : scaled_(weights) {
    for (float& weight : scaled_) weight *= kGain;
  }

  [[nodiscard]] EAVES_DEVICE std::array<uint32_t, 2> operand() const {
    const Pack<T, 4> pack = narrow<T>(scaled_);
    return {pack.word[0], pack.word[1]};
  }
  /// What a product with operand() must be multiplied by to match the first.
  [[nodiscard]] EAVES_DEVICE float unit() const { return unit_; }

  /// By the whole warp: goes on to what operand() lost of its subnormals, if it had any. That takes scores more
  /// than 20 apart.
  EAVES_DEVICE bool take_remainders() {
    if constexpr (!kUnderflows) return false;
    // A remainder is at most half the least subnormal, 2^-25.
    constexpr float kStep = 0x1p40F;
    const auto is_subnormal = [](float weight) { return std::abs(weight) < 0x1p-14F && weight != 0; };
    bool any = false;
    for (const float weight : scaled_) any |= is_subnormal(weight);
    if (!__any_sync(kWholeWarp, any)) return false;
    const auto taken = widen(narrow<T>(scaled_));
#pragma unroll
    for (int i = 0; i < 4; ++i) scaled_[i] = is_subnormal(scaled_[i]) ? (scaled_[i] - taken[i]) * kStep : 0;
    unit_ *= 1 / kStep;
    return true;
  }

 private:
  Values<float, 4> scaled_;
  float unit_ = 1;
};

template <class Cache, int Depth>
__global__ void __launch_bounds__(kAttentionThreads, Depth <= 128 ? 2 : 1)
    decode_attention_tensor(const __grid_constant__ DecodeAttention args) {
  using Block = AttentionBlock<float, kHeads, Depth>;
  using T = Operand<Cache>;
  using Key = StagedRun<Cache, Depth>::Key;
  using Value = StagedRun<Cache, Depth>::Value;
  __shared__ StagedQuery<Cache, Depth> queries[kHeads];
  const DecodeAttentionProblem& problem = args.problem;
  const Block block(args);
  const int lane = Block::lane();
  // A lane's place in the operands' 8x8 matrices.
  const int row = lane / 4;
  const int quarter = lane % 4;
  // Lane i finds the key of a run's token i, and lane 16 + i its value.
  const auto& cache = lane < kRun ? problem.k : problem.v;
  if (const auto slot = block.expected_slot(kRun, lane % kRun)) {
    constexpr int kLine = 128 / kWidth<Cache>;

#pragma unroll
    for (int feature = 0; feature < Depth; feature += kLine) {
      if (feature < cache.features)
        prefetch_to_l2(static_cast<const Cache*>(cache.array.data) + block.row_offset(cache, *slot) + feature);
    }
  }

  begin_kernel();
  admit_next_kernel();

  const auto tokens = block.tokens(kRun);
  auto& staged = reinterpret_cast<StagedRun<Cache, Depth>*>(Block::workspace())[Block::warp()];
  bool bad_page = false;
  int64_t offset = 0;
  // Gives the tokens of the run from `first`, and sets their offsets. A bad page ends the warp's work.
  const auto locate = [&](int64_t first) {
    const int count = at_most(tokens.end - first, kRun);
    if (count == 0) return 0;
    const auto slot = block.slot_of(first + std::min(lane % kRun, count - 1));
    offset = block.row_offset(cache, slot);
    bad_page = __any_sync(kWholeWarp, slot.bad);
    return bad_page ? 0 : count;
  };
  int count = locate(tokens.first);
  staged.keys.fetch(problem.k, offset, 0, count, lane);
  staged.values.fetch(problem.v, offset, kRun, count, lane);
  queries[Block::warp()].fill(problem, block.q_offset(Block::warp()), Block::warp() < block.heads(), lane);
  __syncthreads();
  const StagedQuery<Cache, Depth>& query = queries[row];

  // Of head `row`, over this lane's tokens.
  Partial<float> weights{-kInfinity<float>, 0};
  // Each holds a pair of features for heads 2 * quarter and the next.
  std::array<float, 4> sums[Value::kPairs] = {};
#pragma unroll 1
  for (int64_t next = tokens.first + tokens.step; count > 0; next += tokens.step) {
    const int next_count = locate(next);
    const auto token_of = [&](int i) { return i / 2 * 8 + 2 * quarter + i % 2; };
    wait_copies<1>();
    __syncwarp();
    std::array<float, 4> products[2] = {};
#pragma unroll
    for (int first = 0; first < Key::kPairs; first += Key::N / 2) {
      const auto q = load<T, Key::N>(query.features + Key::feature_of(quarter, first));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto key = staged.keys.read(8 * i + row, quarter, first);
#pragma unroll
        for (int pair = 0; pair < Key::N / 2; pair += 2) {
          multiply_add<T>(products[i], {q.word[pair], 0, q.word[pair + 1], 0},
                          {operand_pair(key, pair), operand_pair(key, pair + 1)});
        }
      }
    }
    staged.keys.fetch(problem.k, offset, 0, next_count, lane);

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
    const float decays[2] = {__shfl_sync(kWholeWarp, decay, 8 * quarter),
                             __shfl_sync(kWholeWarp, decay, 8 * quarter + 4)};
    // Calls add(sum, values) for each of `sums`, with the run's values as the left operand of a product.
    const auto for_each_sum = [&](auto add) {
#pragma unroll
      for (int first = 0; first < Value::kPairs; first += Value::N / 2) {
        Pack<Cache, Value::N> values[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) values[i] = staged.values.read(token_of(i), row, first);
#pragma unroll
        for (int pair = 0; pair < Value::N / 2; ++pair) {
          std::array<uint32_t, 4> by_feature;
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            by_feature[i] = __byte_perm(operand_pair(values[i & 2], pair), operand_pair(values[i | 1], pair),
                                        i % 2 == 0 ? 0x5410 : 0x7632);
          }
          add(sums[first + pair], by_feature);
        }
      }
    };

    RunWeights<T> run(scores);
    wait_copies<1>();
    __syncwarp();
    for_each_sum([&](auto& sum, const auto& values) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[i] *= decays[i % 2];
      multiply_add<T>(sum, values, run.operand());
    });
#pragma unroll 1
    while (run.take_remainders()) {
      for_each_sum([&](auto& sum, const auto& values) {
        std::array<float, 4> part{};
        multiply_add<T>(part, values, run.operand());
        // An infinite value is in the sum already, and here it may have met a zero.
#pragma unroll
        for (int i = 0; i < 4; ++i) sum[i] += std::isfinite(part[i]) ? part[i] * run.unit() : 0;
      });
    }
    staged.values.fetch(problem.v, offset, kRun, next_count, lane);
    count = next_count;
  }
  if (bad_page) weights.peak = std::numeric_limits<float>::quiet_NaN();
  __syncthreads();

  weights.total = reduce_lanes(weights.total, Plus{}, 4);
  if (quarter == 0) Block::sum_of(row).weights = weights;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (2 * quarter + i >= block.heads()) continue;
#pragma unroll
    for (int pair = 0; pair < Value::kPairs; pair += 2) {
      Values<float, 4> values{sums[pair][i], sums[pair][i + 2], sums[pair + 1][i], sums[pair + 1][i + 2]};
      for (float& value : values) value *= 1 / RunWeights<T>::kGain;
      store(Block::sum_of(2 * quarter + i).values + Value::feature_of(row, pair), narrow<float>(values));
    }
  }
  block.finish();
}

template <class Cache, int Depth>
AttentionKernel kernel_of() {
  return {
      decode_attention_tensor<Cache, Depth>, kHeads, Depth, kRun,
      AttentionBlock<float, kHeads, Depth>::shared_bytes(kAttentionWarps * kWidth<StagedRun<Cache, Depth>>)};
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
