// decode_attention on the tensor cores. A block streams tiles of keys and values through shared memory, and
// each of its teams attends 16 rows to them by the online softmax. A team's warps divide the keys for the
// scores, and the features for the values. So a row has one running sum, whatever rows are beside it, and a
// hidden key adds an exact zero.

#include "cuda/attention/decode_tiles.cuh"
#include "cuda/device/softcap.cuh"
#include "cuda/device/stage.cuh"

namespace eaves::cuda {
namespace {

/// Registers allow 16 warps, or 8 with the largest heads.
template <int Depth>
constexpr int kMostTeams = Depth <= 128 ? 4 : 2;

/// What a team's warps tell each other.
template <class T, int Depth>
struct alignas(kLineBytes) Exchange {
  /// bf16 has the range of float. For f16 the weights are scaled up to the top of its range, and passed on
  /// whole, so that what the smallest still lose to underflow can go into further products.
  static constexpr bool kUnderflows = std::is_same_v<T, f16>;
  static constexpr float kGain = kUnderflows ? 0x1p15F : 1;
  using Weight = std::conditional_t<kUnderflows, float, T>;
  /// With heads of 128, sixteen warps would spill if they kept all of the queries in registers.
  static constexpr int kStoredSteps = Depth == 128 ? 2 : 0;

  union {
    /// Until the warps have them in registers.
    T queries[kRun][Depth + kLanes<T>];
    /// Each lane's, for every 8 keys.
    Weight weights[kTileKeys / 8][kWarp][4];
  };
  /// Each lane's fragments of the first steps.
  std::array<uint32_t[kWarp][4], kStoredSteps> stored_queries;
  /// Turn a row's products into scores.
  alignas(kPackBytes) float scales[kRun];
  float peaks[kRun][kTeamWarps];
  float totals[kRun][kTeamWarps];
  uint32_t has_subnormals[kTeamWarps];
  /// Here they take no registers.
  BlockWork work;
  KeySource source;
};

/// What f16 loses of a subnormal is at most 2^-25, which this brings to the top of its range. So many levels
/// reach the least weight of a float.
constexpr float kLevelStep = 0x1p40F;
constexpr int kLevels = 3;

EAVES_DEVICE bool is_subnormal_in_f16(float weight) { return std::abs(weight) < 0x1p-14F && weight != 0; }

/// Over the four lanes that share a row.
template <class Op>
EAVES_DEVICE float reduce_row(float value, Op op) {
  value = op(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return op(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

/// One warp's arithmetic. A lane has two rows, 8 apart. A barrier must lie between each of the steps, which are
/// stage_queries() and take_queries(), then for each tile multiply() with find_peaks(), weigh(), and
/// decay() with add_values().
template <class Cache, int Depth>
class Attender {
  using T = Operand<Cache>;
  using Tiles = Stage<Cache, Depth>;
  using Shared = Exchange<T, Depth>;
  static constexpr int kQueryRows = kRun / kTeamWarps;
  static constexpr int kQueryLanes = Depth / kWarp;
  using QueryBits = std::array<Pack<f16, kQueryLanes>, kQueryRows>;

 public:
  EAVES_DEVICE Attender(const DecodeAttentionProblem& problem, const AttentionBlock& block, Shared& shared)
      : problem_(problem), block_(block), shared_(shared) {}

  static EAVES_DEVICE int team() { return static_cast<int>(threadIdx.x / kTeamThreads); }
  static EAVES_DEVICE int run() { return static_cast<int>(threadIdx.x / kWarp % kTeamWarps); }

  /// The warps take the rows in turn. One that is absent is zero.
  [[nodiscard]] EAVES_DEVICE QueryBits load_queries() const {
    QueryBits bits{};
    const int64_t stride = problem_.q_strides.feature;
    const int first = lane_index() * kQueryLanes;
#pragma unroll
    for (int i = 0; i < kQueryRows; ++i) {
      const int row = team() * kRun + i * kTeamWarps + run();
      if (row >= block_->rows) break;
      bits[i] = load_some<f16, kQueryLanes>(
          static_cast<const f16*>(problem_.q) + block_.q_offset(row) + first * stride, 0,
          static_cast<int>(problem_.k.features) - first, stride);
    }
    return bits;
  }

  EAVES_DEVICE void stage_queries(const QueryBits& bits) const {
#pragma unroll
    for (int i = 0; i < kQueryRows; ++i) {
      auto pack = std::bit_cast<Pack<T, kQueryLanes>>(bits[i]);
      auto factor = static_cast<float>(problem_.scale);
      if constexpr (Tiles::kFp8) {
        // A power of two brings the largest feature just under 2^15, so that bf16 fits f16.
        auto values = problem_.type == DType::f16 ? widen(bits[i])
                                                  : widen(std::bit_cast<Pack<bf16, kQueryLanes>>(bits[i]));
        float largest = 0;
        for (const float value : values) largest = std::max(largest, std::abs(value));
        const auto exponent = static_cast<int>(std::bit_cast<uint32_t>(reduce_lanes(largest, Max{})) >> 23);
        const int up = 127 + 14 - exponent;
        for (float& value : values) value = std::ldexp(value, up);
        pack = narrow<f16>(values);
        factor = std::ldexp(factor * value_of<float>(problem_.k.scale), -up);
      }
      store(shared_.queries[i * kTeamWarps + run()] + lane_index() * kQueryLanes, pack);
      if (lane_index() == 0) shared_.scales[i * kTeamWarps + run()] = factor;
    }
  }

  EAVES_DEVICE void take_queries() {
#pragma unroll
    for (int step = 0; step < Depth / 16; ++step) {
      query_[step] =
          Tiles::query_fragment(shared_.queries[row(0)], shared_.queries[row(1)], step, lane_index());
      if (step < Shared::kStoredSteps && run() == 0)
        store(shared_.stored_queries[step][lane_index()], std::bit_cast<Pack<uint32_t>>(query_[step]));
    }
  }

  EAVES_DEVICE void multiply(const Tiles& stage) {
#pragma unroll
    for (int step = 0; step < Shared::kStoredSteps; ++step)
      query_[step] = std::bit_cast<Fragment>(load(shared_.stored_queries[step][lane_index()]));
    const auto products = stage.score(query_, run(), lane_index());
#pragma unroll
    for (int i = 0; i < 8; ++i)
      scores_[i] = rounded_product(products[i / 4][i % 4], shared_.scales[row(i / 2 % 2)]);
  }

  /// Caps and hides this warp's scores of a tile, and tells the team their peaks.
  EAVES_DEVICE void find_peaks(int tile, bool whole, bool capped) {
    if (capped) apply_softcap<float>(scores_, problem_.softcap);
    if (!whole) {
      // The last row's keys, counted from the tile's first.
      const int end = static_cast<int>(block_->last_end) - tile * kTileKeys;
      const int begin = end - at_most(problem_.window, kMostCounted);
      const int lags[] = {block_.lag_of(team() * kRun + row(0)), block_.lag_of(team() * kRun + row(1))};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int key = run() * kRun + i / 4 * 8 + lane_index() % 4 * 2 + i % 2 + lags[i / 2 % 2];
        if (key < begin || key >= end) scores_[i] = -kInfinity<float>;
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float peak = scores_[2 * r];
      for (const int i : {1, 4, 5}) peak = max_or_nan(peak, scores_[2 * r + i]);
      peak = reduce_row(peak, Max{});
      if (lane_index() % 4 == 0) shared_.peaks[row(r)][run()] = peak;
    }
  }

  /// Turns the scores into weights for the team, and at the end of a chunk tells it their totals.
  EAVES_DEVICE void weigh(bool ends_chunk) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float peak = weights_[r].peak;
      for (const float other : widen(load(shared_.peaks[row(r)]))) peak = max_or_nan(peak, other);
      decays_[r] = fast_exp(weights_[r].peak - shift_for(peak));
      weights_[r] = {peak, rounded_product(weights_[r].total, decays_[r])};
    }
    bool subnormal = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Values<float, 4> scaled;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float weight = fast_exp(scores_[4 * half + i] - shift_for(weights_[i / 2].peak));
        weights_[i / 2].total += weight;
        scaled[i] = weight * Shared::kGain;
        subnormal |= is_subnormal_in_f16(scaled[i]);
      }
      store(shared_.weights[2 * run() + half][lane_index()], narrow<typename Shared::Weight>(scaled));
    }
    if constexpr (Shared::kUnderflows) {
      const bool any = __any_sync(kWholeWarp, subnormal);
      if (lane_index() == 0) shared_.has_subnormals[run()] = any;
    }
    if (!ends_chunk) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float total = reduce_row(weights_[r].total, Plus{});
      if (lane_index() % 4 == 0) shared_.totals[row(r)][run()] = total;
    }
  }

  /// Readies the sums for add_values(). It comes before multiply(), whose scores would crowd the registers.
  EAVES_DEVICE void decay(const Tiles& stage) {
    for (ProductTile& sum : sums_) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[i] *= decays_[i / 2];
    }
    if constexpr (Shared::kUnderflows) {
      const auto flags = std::bit_cast<Fragment>(load(shared_.has_subnormals));
      if ((flags[0] | flags[1] | flags[2] | flags[3]) != 0) add_remainders(stage);
    }
  }

  EAVES_DEVICE void add_values(const Tiles& stage) {
#pragma unroll
    for (int first = 0; first < kTileKeys; first += 2 * kRun) {
      stage.add_values(sums_, weights_from(first, 0), first, run(), lane_index());
    }
  }

  /// Hands on the sums of the chunk before tile `end`, and starts the next.
  EAVES_DEVICE void end_chunk(int end, bool spoiled) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (r > 0 && team() * kRun + 8 >= block_->rows) break;
      const auto totals = widen(load(shared_.totals[row(r)]));
      Row chunk{{spoiled ? std::numeric_limits<float>::quiet_NaN() : weights_[r].peak,
                 (totals[0] + totals[1]) + (totals[2] + totals[3])},
                Tiles::sums_of_row(sums_, r)};
      for (float& sum : chunk.sums) sum *= 1 / Shared::kGain;
      block_.deliver(team() * kRun + row(r), end, chunk, joined_[r], Tiles::own_features(run(), lane_index()));
    }
    for (Partial<float>& weights : weights_) weights = Row{}.weights;
    for (ProductTile& sum : sums_) sum = {};
  }

 private:
  using Row = Attended<float, 2 * Tiles::kProducts>;

  static EAVES_DEVICE int row(int lower) { return lane_index() / 4 + 8 * lower; }

  /// This lane's weights of two runs, or from `level` 1 on what the level before lost of its subnormals.
  [[nodiscard]] EAVES_DEVICE std::array<Fragment, 2> weights_from(int first_key, int level) const {
    std::array<Pack<T, 4>, 4> packs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto stored = load<typename Shared::Weight, 4>(shared_.weights[first_key / 8 + i][lane_index()]);
      if constexpr (Shared::kUnderflows) {
        auto weights = widen(stored);
#pragma unroll 1
        for (int done = 0; done < level; ++done) {
          const auto taken = widen(narrow<T>(weights));
#pragma unroll
          for (int k = 0; k < 4; ++k)
            weights[k] = is_subnormal_in_f16(weights[k]) ? (weights[k] - taken[k]) * kLevelStep : 0;
        }
        packs[i] = narrow<T>(weights);
      } else {
        packs[i] = stored;
      }
    }
    return std::bit_cast<std::array<Fragment, 2>>(packs);
  }

  /// Adds the further levels of the weights. There are none unless scores lie more than 20 apart.
  EAVES_DEVICE void add_remainders(const Tiles& stage) {
    float unit = 1;
#pragma unroll 1
    for (int level = 1; level <= kLevels; ++level) {
      unit *= 1 / kLevelStep;
#pragma unroll 1
      for (int first = 0; first < kTileKeys; first += 2 * kRun) {
        const auto weights = weights_from(first, level);
        uint32_t any = 0;
        for (const Fragment& words : weights) any |= words[0] | words[1] | words[2] | words[3];
        if (!__any_sync(kWholeWarp, any != 0)) continue;
        ProductTile parts[Tiles::kProducts] = {};
        stage.add_values(parts, weights, first, run(), lane_index());
#pragma unroll
        for (int i = 0; i < 4 * Tiles::kProducts; ++i) {
          // add_values() brings in an infinite value, which here may have met a zero.
          const float part = parts[i / 4][i % 4];
          sums_[i / 4][i % 4] = std::fma(std::isfinite(part) ? part : 0, unit, sums_[i / 4][i % 4]);
        }
      }
    }
  }

  const DecodeAttentionProblem& problem_;
  const AttentionBlock& block_;
  Shared& shared_;
  Fragment query_[Depth / 16]{};
  Values<float, 8> scores_{};
  float decays_[2]{};
  /// Of this chunk. The totals are over this lane's keys.
  Partial<float> weights_[2] = {Row{}.weights, Row{}.weights};
  ProductTile sums_[Tiles::kProducts]{};
  Row joined_[2];
};

template <class Cache, int Depth>
__global__ void __launch_bounds__(kMostTeams<Depth>* kTeamThreads, 1)
    decode_attention_tensor(const __grid_constant__ DecodeAttention args) {
  using Warp = Attender<Cache, Depth>;
  auto* exchanges = reinterpret_cast<Exchange<Operand<Cache>, Depth>*>(dynamic_shared());
  const auto stage_at = [&](int step) {
    const int index = args.stages.divide(step).remainder;
    return Stage<Cache, Depth>(args.teams * kWidth<Exchange<Operand<Cache>, Depth>> +
                               index * Stage<Cache, Depth>::kBytes);
  };
  KeySource& source = exchanges->source;
  WorkFinder finder(args);
  admit_next_kernel();
  finder.prefetch_indices();
  begin_kernel();
  if (!finder.find()) return;
  if (threadIdx.x == 0) {
    exchanges->work = finder.work();
    source = KeySource::of(args, finder.work(), kWidth<Cache>);
  }
  __syncthreads();
  const AttentionBlock block(args, exchanges->work);

  // The stage of step s has the keys of tile s and the values of tile s - 1, so a step needs only two barriers.
  // A thread finds one key of each, or on side 1 a value.
  const TileRange& tiles = block->share.tiles;
  const int side = lane_index() / kRun;
  KeySlot slot;
  const auto key_of = [&](int step) {
    return (step - side) * kTileKeys + Warp::run() * kRun + lane_index() % kRun;
  };
  const auto look_up = [&](int step) { slot = KeySlot::look_up(args, source, key_of(step)); };
  // A team's role is worked out at each use, as there is no register to keep it in.
  const bool staggered = args.first_late < args.teams;
  const auto late = [&] { return opaque(Warp::team()) >= args.first_late; };
  const auto fetch = [&](int step) {
    const auto [begin, end] = tiles;
    if (opaque(Warp::team()) >= args.first_copier && step <= end) {
      const bool in_range = slot.in_range(args.problem);
      const std::uintptr_t address = slot.address(args, source.sides[side], key_of(step));
      const bool needed = KeySlot::is_needed(source, key_of(step));
      const uint32_t present = votes_in_warp(needed && in_range);
      if (needed && !in_range) source.spoiled = true;
      look_up(step + 1);
      const auto stage = stage_at(step);
      if (step < end && opaque(Warp::team()) == args.first_copier)
        stage.template fetch<0>(args, address, present, Warp::run(), lane_index());
      if (step > begin && opaque(Warp::team()) + 1 == args.teams)
        stage.template fetch<1>(args, address, present, Warp::run(), lane_index());
    }
    commit_copies();
  };

  Warp warp(args.problem, block, exchanges[Warp::team()]);
  const bool has_rows = Warp::team() * kRun < block->rows;
  if (Warp::team() >= args.first_copier) look_up(tiles.begin);
  const auto queries = warp.load_queries();
#pragma unroll 1
  for (int i = 0; i < args.stages.value(); ++i) fetch(tiles.begin + i);
  if (has_rows) warp.stage_queries(queries);
  __syncthreads();
  if (has_rows) warp.take_queries();
  wait_copies_but<kMostStages - 1>(args.stages.value() - 1);
  __syncthreads();
  if (has_rows) warp.multiply(stage_at(tiles.begin));
  if (late()) sync_block_unaligned();

#pragma unroll 1
  for (int tile = tiles.begin;;) {
    const TileRange whole = source.whole;
    if (has_rows) warp.find_peaks(tile, tile >= whole.begin && tile < whole.end, args.capped);
    if (late()) wait_copies_but<kMostStages - 2>(args.stages.value() - 2);
    sync_block_unaligned();
    fetch(tile + args.stages.value());
    ++tile;
    if (has_rows) warp.weigh(block.ends_chunk(tile));
    if (!staggered) wait_copies_but<kMostStages - 1>(args.stages.value() - 1);
    sync_block_unaligned();
    if (has_rows) {
      warp.decay(stage_at(tile));
      // After the last tile these keys are stale, but a branch would keep the two from overlapping.
      warp.multiply(stage_at(tile));
      warp.add_values(stage_at(tile));
    }
    if (!block.ends_chunk(tile)) continue;
    if (has_rows) warp.end_chunk(tile, tile == tiles.end && source.spoiled);
    if (tile == tiles.end) break;
  }
  if (staggered && !late()) sync_block_unaligned();
}

template <class Cache, int Depth>
AttentionKernel kernel_of() {
  return {decode_attention_tensor<Cache, Depth>,
          {.team_rows = kRun,
           .most_teams = kMostTeams<Depth>,
           .features = Depth,
           .team_bytes = kWidth<Exchange<Operand<Cache>, Depth>>,
           .stage_bytes = Stage<Cache, Depth>::kBytes}};
}

}  // namespace

std::optional<AttentionKernel> tensor_attention_kernel(const DecodeAttentionProblem& problem) {
  const int64_t depth = std::max(problem.k.features, problem.v.features);
  if (size_of(problem.type) != 2 || problem.k.array.type != problem.v.array.type || depth > 256 ||
      std::max(problem.capacity, problem.pages) > kMostCounted)
    return std::nullopt;
  return with_type<e4m3, e5m2, f16, bf16>(problem.k.array.type, [&]<class Cache>(std::type_identity<Cache>) {
    return depth <= 64    ? kernel_of<Cache, 64>()
           : depth <= 128 ? kernel_of<Cache, 128>()
                          : kernel_of<Cache, 256>();
  });
}

}  // namespace eaves::cuda
