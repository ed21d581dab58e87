#pragma once

// A tile of keys and one of values in shared memory: how they get there, and their products on the tensor
// cores. A warp's `run` is its number in its team.

#include "cuda/attention/decode.cuh"
#include "cuda/device/mma.cuh"
#include "cuda/device/swizzle.cuh"

namespace eaves::cuda {

/// The rows of a team, and the keys of a warp.
inline constexpr int kRun = 16;

/// What the tensor cores are given for a cache's type.
template <class Cache>
using Operand = std::conditional_t<kWidth<Cache> == 1, f16, Cache>;

/// A lane's part of a 16x16 operand, and of a 16x8 product.
using Fragment = std::array<uint32_t, 4>;
using ProductTile = std::array<float, 4>;

/// Where a block's keys and values lie.
struct alignas(kPackBytes) KeySource {
  struct alignas(kPackBytes) Side {
    /// The block's head, in token 0 of page 0.
    std::uintptr_t head;
    uint64_t page_bytes;
    uint64_t token_bytes;
  };

  int begin;
  uint32_t count;
  /// From the page table to the sequence's row, in bytes.
  int64_t table_offset;
  /// Keys, then values.
  Side sides[2];
  /// The tiles of which every row sees all.
  TileRange whole;
  uint32_t sequence;
  /// Set once a page was out of range.
  bool spoiled = false;

  static EAVES_DEVICE KeySource of(const DecodeAttention& args, const BlockWork& work, int width) {
    const DecodeAttentionProblem& problem = args.problem;
    const auto side_of = [&](const DecodeAttentionProblem::Cache& cache) {
      const auto bytes = [&](int64_t stride) { return static_cast<uint64_t>(stride) * width; };
      return Side{std::bit_cast<std::uintptr_t>(cache.array.data) + work.cache_head * bytes(cache.strides.head),
                  bytes(cache.strides.batch), bytes(cache.strides.token)};
    };
    const auto end = static_cast<int>(work.last_end);
    return {.begin = static_cast<int>(work.keys.begin),
            .count = static_cast<uint32_t>(work.keys.end - work.keys.begin),
            .table_offset =
                work.sequence * problem.page_table_stride[0] * (problem.page_table.type == DType::i64 ? 8 : 4),
            .sides = {side_of(problem.k), side_of(problem.v)},
            .whole = {ceil_div(at_most(end - problem.window, kMostCounted), kTileKeys),
                      (end - work.lag_of(args, 0)) / kTileKeys},
            .sequence = static_cast<uint32_t>(work.sequence)};
  }
};

/// One key's place in the caches. Its page is kept as it was loaded, so that nothing waits until it is used.
struct KeySlot {
  uint32_t page = 0;
  uint32_t page_high = 0;

  static EAVES_DEVICE bool is_needed(const KeySource& source, int key) {
    return static_cast<uint32_t>(key - source.begin) < source.count;
  }

  static EAVES_DEVICE KeySlot look_up(const DecodeAttention& args, const KeySource& source, int key) {
    const Input& table = args.problem.page_table;
    const bool needed = is_needed(source, key);
    const int entry = args.small_page_size.divide(std::max(0, key)).quotient;
    const auto* words =
        reinterpret_cast<const uint32_t*>(static_cast<const std::byte*>(table.data) + source.table_offset +
                                          static_cast<uint32_t>(entry) * args.entry_bytes);
    KeySlot slot{source.sequence, 0};
    const bool loads = needed & (table.data != nullptr);
    if (loads) slot.page = words[0];
    if (loads & (table.type == DType::i64)) slot.page_high = words[1];
    return slot;
  }

  [[nodiscard]] EAVES_DEVICE bool in_range(const DecodeAttentionProblem& problem) const {
    return (uint64_t{page_high} << 32 | page) < static_cast<uint64_t>(problem.pages);
  }
  [[nodiscard]] EAVES_DEVICE std::uintptr_t address(const DecodeAttention& args, const KeySource::Side& side,
                                                    int key) const {
    // Without a table a page holds the whole capacity, so the offset is the key.
    const int offset = args.small_page_size.divide(std::max(0, key)).remainder;
    return side.head + page * side.page_bytes + static_cast<uint32_t>(offset) * side.token_bytes;
  }
};

template <class Cache, int Depth>
class Stage {
 public:
  static constexpr int N = kLanes<Cache>;
  static constexpr int kPacks = Depth / N;
  static constexpr bool kFp8 = kWidth<Cache> == 1;
  /// A warp sums a quarter of the values' features, 8 to a product.
  static constexpr int kProducts = Depth / kTeamWarps / 8;

  static constexpr int kRowBytes = Depth * kWidth<Cache>;
  /// Keys, then values.
  static constexpr int kBytes = 2 * kTileKeys * kRowBytes;

  /// Where it starts in shared memory, on a line.
  EAVES_DEVICE explicit Stage(int offset) : offset_(offset) {}

  /// Starts to copy a run of keys, or on `Side` 1 of values. Lane 16 * Side + i has the address of row i, and a
  /// bit in `present`. Other rows become zeros, as do the features that the cache lacks.
  template <int Side>
  EAVES_DEVICE void fetch(const DecodeAttention& args, std::uintptr_t address, uint32_t present, int run,
                          int lane) const {
    constexpr int kRowLanes = std::min(kPacks, kLineBytes / kPackBytes);
    const DecodeAttentionProblem::Cache& cache = Side == 0 ? args.problem.k : args.problem.v;
    const auto features = static_cast<int>(cache.features);
    if (!args.packed) return gather(Side * kTileKeys + run * kRun, cache, address, present, Side * kRun, lane);
    const int own_row = lane / kRowLanes;
    const int first = lane % kRowLanes * N;
    const int target = place_of(Side * kTileKeys + run * kRun + own_row, first * kWidth<Cache>);
    present >>= Side * kRun + own_row;
    // All the shuffles come first: between the copies, each would wait for the one before.
    constexpr int kRowsAtOnce = kWarp / kRowLanes;
    std::uintptr_t sources[kRun / kRowsAtOnce];
#pragma unroll
    for (int row = 0; row < kRun; row += kRowsAtOnce)
      sources[row / kRowsAtOnce] = __shfl_sync(kWholeWarp, address, Side * kRun + row + own_row);
#pragma unroll
    for (int row = 0; row < kRun; row += kRowsAtOnce) {
      const auto* source = std::bit_cast<const Cache*>(sources[row / kRowsAtOnce] + first * kWidth<Cache>);
#pragma unroll
      for (int done = 0; done < Depth; done += kRowLanes * N) {
        const int bytes = ((present & 1U << row) != 0) & (first + done < features) ? kPackBytes : 0;
        copy_async_padded(at(target, swizzled<kRowBytes>(row, done * kWidth<Cache>)), source + done, bytes);
      }
    }
  }

  /// fetch() for any strides and alignment.
  EAVES_DEVICE void gather(int first_row, const DecodeAttentionProblem::Cache& cache, std::uintptr_t address,
                           uint32_t present, int first_lane, int lane) const {
    constexpr int kRowLanes = 8;
#pragma unroll 1
    for (int row = lane / kRowLanes; row < kRun; row += kWarp / kRowLanes) {
      const auto* source = std::bit_cast<const Cache*>(__shfl_sync(kWholeWarp, address, first_lane + row));
      const int features = (present >> (first_lane + row) & 1) != 0 ? static_cast<int>(cache.features) : 0;
#pragma unroll 4
      for (int feature = lane % kRowLanes; feature < Depth; feature += kRowLanes) {
        store_bits(
            at(place_of(first_row + row, feature * kWidth<Cache>)),
            feature < features ? load_bits(source + feature * cache.strides.feature) : Raw<kWidth<Cache>>{0});
      }
    }
  }

  /// Features 16 * step onwards of two rows of q, 8 apart, in the order that score() meets the keys'.
  static EAVES_DEVICE Fragment query_fragment(const Operand<Cache>* upper, const Operand<Cache>* lower,
                                              int step, int lane) {
    const int first = 16 * step + lane % 4 * (kFp8 ? 4 : 2);
    const int second = first + (kFp8 ? 2 : 8);
    const auto pair = [](const Operand<Cache>* at) { return load<Operand<Cache>, 2>(at).word[0]; };
    return {pair(upper + first), pair(lower + first), pair(upper + second), pair(lower + second)};
  }

  /// The products of the team's rows with this warp's keys, 8 to each.
  [[nodiscard]] EAVES_DEVICE std::array<ProductTile, 2> score(const Fragment (&query)[Depth / 16], int run,
                                                              int lane) const {
    std::array<ProductTile, 2> products{};
    const int own = place_of(run * kRun + lane % 8, lane / 8 * kPackBytes);
#pragma unroll
    for (int pack = 0; pack < kPacks; pack += 4) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto keys = load_matrices<false>(at(own, 8 * half * kRowBytes + pack * kPackBytes));
#pragma unroll
        for (int i = 0; i < 4; i += kWidth<Cache>) {
          if constexpr (kFp8) {
            multiply_add<f16>(products[half], query[pack + i],
                              {widen_fp8_pair<f16, Cache>(keys[i]), widen_fp8_pair<f16, Cache>(keys[i] >> 16)});
          } else {
            multiply_add<Cache>(products[half], query[(pack + i) / 2], {keys[i], keys[i + 1]});
          }
        }
      }
    }
    return products;
  }

  /// Adds this warp's features of the values of two runs, from `first_key` on, times their weights.
  EAVES_DEVICE void add_values(ProductTile (&sums)[kProducts], const std::array<Fragment, 2>& weights,
                               int first_key, int run, int lane) const {
    constexpr int kOwnPacks = kPacks / kTeamWarps;
    const int own = place_of(kTileKeys + lane, run * kOwnPacks * kPackBytes);
#pragma unroll
    for (int pack = 0; pack < kOwnPacks; ++pack) {
      auto values = load_matrices<true>(at(own, first_key * kRowBytes + pack * kPackBytes));
      // In fp8 a word has two features of two keys. The even features make one product, and the odd another.
      for (uint32_t& word : values) word = kFp8 ? __byte_perm(word, 0, 0x3120) : word;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (kFp8) {
#pragma unroll
          for (int odd = 0; odd < 2; ++odd) {
            multiply_add<f16>(sums[2 * pack + odd], weights[i],
                              {widen_fp8_pair<f16, Cache>(values[2 * i] >> 16 * odd),
                               widen_fp8_pair<f16, Cache>(values[2 * i + 1] >> 16 * odd)});
          }
        } else {
          multiply_add<Cache>(sums[pack], weights[i], {values[2 * i], values[2 * i + 1]});
        }
      }
    }
  }

  static EAVES_DEVICE OwnFeatures<N / 4> own_features(int run, int lane) {
    return {run * (Depth / kTeamWarps) + lane % 4 * (N / 4), N};
  }

  /// A lane's sums for its upper or lower row, in the order of own_features().
  static EAVES_DEVICE Values<float, 2 * kProducts> sums_of_row(const ProductTile (&sums)[kProducts],
                                                               int lower) {
    Values<float, 2 * kProducts> row;
#pragma unroll
    for (int i = 0; i < 2 * kProducts; ++i)
      row[i] = kFp8 ? sums[i / 4 * 2 + i % 2][2 * lower + i / 2 % 2] : sums[i / 2][2 * lower + i % 2];
    return row;
  }

 private:
  [[nodiscard]] EAVES_DEVICE int place_of(int row, int byte) const {
    return offset_ + swizzled<kRowBytes>(row, byte);
  }
  static EAVES_DEVICE Cache* at(int place, int bytes = 0) {
    return reinterpret_cast<Cache*>(dynamic_shared() + further(place, bytes));
  }

  int offset_;
};

}  // namespace eaves::cuda
