#pragma once

// A tile of keys and one of values in shared memory: how they get there, and their products on the tensor
// cores. A warp's `run` is its number in its team.

#include "cuda/attention/decode.cuh"
#include "cuda/device/mma.cuh"

namespace eaves::cuda {

/// The rows of a team, and the keys of a warp.
inline constexpr int kRun = 16;

/// What the tensor cores are given for a cache's type.
template <class Cache>
using Operand = std::conditional_t<kWidth<Cache> == 1, f16, Cache>;

/// A lane's part of a 16x16 operand, and of a 16x8 product.
using Fragment = std::array<uint32_t, 4>;
using Product = std::array<float, 4>;

/// The address of a key or value that a block does not need.
inline constexpr std::uintptr_t kAbsent = kPackBytes;

/// Where a block's keys and values lie.
struct KeySource {
  int begin;
  int end;
  /// The sequence's row of the page table.
  const uint32_t* pages;
  /// The block's head in each cache.
  std::uintptr_t heads[2];
  /// Set once a page was out of range.
  bool spoiled = false;

  static EAVES_DEVICE KeySource of(const DecodeAttentionProblem& problem, const BlockWork& work, int width) {
    const auto head_of = [&](const DecodeAttentionProblem::Cache& cache) {
      return std::bit_cast<std::uintptr_t>(cache.array.data) + work.cache_head * cache.strides.head * width;
    };
    const int64_t row = work.sequence < problem.sequences ? work.sequence * problem.page_table_stride[0] : 0;
    return {static_cast<int>(work.keys.begin),
            static_cast<int>(work.keys.end),
            static_cast<const uint32_t*>(problem.page_table.data) + row * index_words(problem),
            {head_of(problem.k), head_of(problem.v)}};
  }

  static EAVES_DEVICE int index_words(const DecodeAttentionProblem& problem) {
    return problem.page_table.type == DType::i64 ? 2 : 1;
  }
};

/// One key's place in the caches. Its page is kept as it was loaded, so that nothing waits until it is used.
struct KeySlot {
  uint32_t page = 0;
  uint32_t page_high = 0;
  /// Negative if the block does not need the key.
  int offset = -1;

  static EAVES_DEVICE KeySlot look_up(const DecodeAttention& args, const KeySource& source, int sequence,
                                      int key) {
    if (key < source.begin || key >= source.end) return {};
    if (args.problem.page_table.data == nullptr) return {static_cast<uint32_t>(sequence), 0, key};
    const auto [entry, offset] = args.small_page_size.divide(key);
    const int words = KeySource::index_words(args.problem);
    const uint32_t* page =
        source.pages + static_cast<uint32_t>(entry * words) * args.problem.page_table_stride[1];
    return {page[0], words == 2 ? page[1] : 0, offset};
  }

  [[nodiscard]] EAVES_DEVICE bool bad(const DecodeAttentionProblem& problem) const {
    return offset >= 0 && (page_high != 0 || page >= static_cast<uint32_t>(problem.pages));
  }

  /// Of the key, or on `side` 1 of its value.
  [[nodiscard]] EAVES_DEVICE std::uintptr_t address(const DecodeAttentionProblem& problem,
                                                    const KeySource& source, int side, int width) const {
    const HeadStrides& strides = (side == 0 ? problem.k : problem.v).strides;
    const uint64_t elements =
        uint64_t{page} * strides.batch + uint64_t{static_cast<uint32_t>(offset)} * strides.token;
    return offset < 0 || bad(problem) ? kAbsent
                                      : (side == 0 ? source.heads[0] : source.heads[1]) + elements * width;
  }
};

template <class Cache, int Depth>
struct alignas(kPackBytes) Stage {
  static constexpr int N = kLanes<Cache>;
  static constexpr int kPacks = Depth / N;
  static constexpr bool kFp8 = kWidth<Cache> == 1;
  /// A warp sums a quarter of the values' features, 8 to a product.
  static constexpr int kProducts = Depth / kTeamWarps / 8;

  /// Keys, then values. The padding puts neighbouring rows in different banks.
  Cache rows[2][kTileKeys][Depth + N];

  /// Starts to copy a run of keys and one of values, which the teams share out. Lane i has the address of key
  /// i, and lane 16 + i that of value i. kAbsent gives zeros, as do the features that a cache lacks.
  EAVES_DEVICE void fetch(const DecodeAttention& args, std::uintptr_t address, int team, int run, int lane) {
    constexpr int kRowLanes = std::min(kPacks, kLineBytes / kPackBytes);
    const auto fetch_rows = [&](int pass, bool packed) {
      const int row = pass * (kWarp / kRowLanes) + lane / kRowLanes;
      const int side = pass >= kRowLanes / 2;
      const DecodeAttentionProblem::Cache& cache = side == 0 ? args.problem.k : args.problem.v;
      const std::uintptr_t source = __shfl_sync(kWholeWarp, address, row);
      const auto features = static_cast<int>(cache.features);
      Cache* target = rows[side][run * kRun + row - side * kRun];
      if (packed) {
        const int first = lane % kRowLanes * N;
        const auto* from = std::bit_cast<const Cache*>(source + first * kWidth<Cache>);
#pragma unroll
        for (int done = 0; done < Depth; done += kRowLanes * N)
          copy_async_padded(target + first + done, from + done,
                            first + done < features && source != kAbsent ? kPackBytes : 0);
        return;
      }
#pragma unroll 4
      for (int feature = lane % kRowLanes; feature < Depth; feature += kRowLanes) {
        store_bits(target + feature,
                   feature < features && source != kAbsent
                       ? load_bits(std::bit_cast<const Cache*>(source) + feature * cache.strides.feature)
                       : Raw<kWidth<Cache>>{0});
      }
    };
    if (args.packed && args.teams == 1) {
#pragma unroll
      for (int pass = 0; pass < kRowLanes; ++pass) fetch_rows(pass, true);
    } else {
#pragma unroll 1
      for (int pass = team; pass < kRowLanes; pass += args.teams) fetch_rows(pass, args.packed);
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
  [[nodiscard]] EAVES_DEVICE std::array<Product, 2> score(const Fragment (&query)[Depth / 16], int run,
                                                          int lane) const {
    std::array<Product, 2> products{};
#pragma unroll
    for (int pack = 0; pack < kPacks; pack += 4) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto keys =
            load_matrices<false>(&rows[0][run * kRun + 8 * half + lane % 8][(pack + lane / 8) * N]);
#pragma unroll
        for (int i = 0; i < 4; i += kWidth<Cache>) {
          if constexpr (kFp8) {
            multiply_add<f16>(products[half], query[pack + i],
                              {fp8_pair_to_f16<Cache>(keys[i]), fp8_pair_to_f16<Cache>(keys[i] >> 16)});
          } else {
            multiply_add<Cache>(products[half], query[(pack + i) / 2], {keys[i], keys[i + 1]});
          }
        }
      }
    }
    return products;
  }

  /// Adds this warp's features of the values of two runs, from `first_key` on, times their weights.
  EAVES_DEVICE void add_values(Product (&sums)[kProducts], const std::array<Fragment, 2>& weights,
                               int first_key, int run, int lane) const {
    constexpr int kOwnPacks = kPacks / kTeamWarps;
#pragma unroll
    for (int pack = 0; pack < kOwnPacks; ++pack) {
      auto values = load_matrices<true>(&rows[1][first_key + lane][(run * kOwnPacks + pack) * N]);
      // In fp8 a word has two features of two keys. The even features make one product, and the odd another.
      for (uint32_t& word : values) word = kFp8 ? __byte_perm(word, 0, 0x3120) : word;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (kFp8) {
#pragma unroll
          for (int odd = 0; odd < 2; ++odd) {
            multiply_add<f16>(sums[2 * pack + odd], weights[i],
                              {fp8_pair_to_f16<Cache>(values[2 * i] >> 16 * odd),
                               fp8_pair_to_f16<Cache>(values[2 * i + 1] >> 16 * odd)});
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
  static EAVES_DEVICE Values<float, 2 * kProducts> sums_of_row(const Product (&sums)[kProducts], int lower) {
    Values<float, 2 * kProducts> row;
#pragma unroll
    for (int i = 0; i < 2 * kProducts; ++i)
      row[i] = kFp8 ? sums[i / 4 * 2 + i % 2][2 * lower + i / 2 % 2] : sums[i / 2][2 * lower + i % 2];
    return row;
  }
};

}  // namespace eaves::cuda
