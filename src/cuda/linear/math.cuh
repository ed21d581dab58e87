#pragma once

// The arithmetic of a warp on one chunk in shared memory. Each chunk, or each group of columns with one scale,
// is summed from zero and then added to the total, which bounds the error of long sums.

#include "cuda/device/swizzle.cuh"
#include "cuda/engine/reduce/reduce.cuh"
#include "cuda/linear/codes.cuh"
#include "cuda/linear/plan.h"
#include "cuda/linear/restore.cuh"

namespace eaves::cuda {

/// A warp's part of a stage: the swizzled places in shared memory where the lane starts to read.
struct WarpChunk {
  int weights;
  int x;
  /// Of x. Sums for later rows are never used.
  int rows;
  /// [row][group] of scales, and then the same of offsets for the zeros.
  const uint32_t* table;
};

/// As a tensor core leaves them: lane l has weight rows l / 4 and 8 more, for x's rows 2 * (l % 4) and the
/// next.
template <class C, int WeightTiles, int XTiles>
using TileSums = std::array<std::array<std::array<C, 4>, XTiles>, WeightTiles>;

template <int Words>
EAVES_DEVICE std::array<uint32_t, Words> load_words(const void* shared) {
  return std::bit_cast<std::array<uint32_t, Words>>(*static_cast<const WordGroup<Words>*>(shared));
}

/// 16-bit x, and a weight of `Bits` bits: X itself, or codes of this `Kind` with a scale for each `Group`
/// columns. The weight is the 16 x 16 operand, so that columns of the result, which never mix, are rows of x.
template <class X_, int Bits, Code Kind = Code::e4m3, int Group = 128>
struct TensorFormat {
  using X = X_;
  using C = float;
  static constexpr int kColumns = kWeightChunkBytes * 8 / Bits;
  static constexpr int kGroup = std::min(Group, kColumns);
  static constexpr int kGroups = Bits == 16 ? 0 : kColumns / Group;
  static constexpr bool kZeros = Kind == Code::uint4;
  static constexpr bool kAnyLayout = Bits == 16;
  static constexpr float kUnit = Codes<X, Kind>::kUnit;
  /// A product sums over four lanes, whose words hold 32 codes of 4 bits. For groups of 16, lanes trade halves.
  static constexpr bool kTrades = Bits == 4 && Group == 16;
  /// The columns that a lane takes side by side.
  static constexpr int kRun = Bits == 16 ? 2 : Bits == 8 || kTrades ? 4 : 8;
  /// Checkpoints hardly have groups of 16 but in e2m1, so the others make do with one kernel.
  static constexpr int kXTileCounts = Group == 128 || (Group == 32 && Kind == Code::e2m1) ? 1 | 2 | 4 | 8
                                      : Group == 32 || Kind == Code::e2m1                 ? 1 | 2 | 4
                                                                                          : 2;
  static constexpr ChunkFormat kChunk{.x_pitch = 2 * kColumns,
                                      .groups = kGroups,
                                      .zeros = kZeros,
                                      .sum_bytes = sizeof(C),
                                      .x_tile_counts = kXTileCounts};

  static EAVES_DEVICE int x_place(int row, int byte) { return swizzled<kChunk.x_pitch, 8 * kRun>(row, byte); }

  static EAVES_DEVICE uint32_t offset_of(uint32_t zero) { return SmallIntegers<X>::offset_of(zero); }

  static EAVES_DEVICE Pack<X> read_pack(const Weight& weight, const WeightReader& /*reader*/, int64_t row,
                                        int64_t column) {
    return load_run<X, kLanes<X>>(weight.values, false, row, column,
                                  at_most(weight.columns - column, kLanes<X>));
  }

  template <int XTiles>
  class Sums {
    static constexpr int kTiles = weight_tiles_for(XTiles);
    /// In a long round ptxas moves so many loads ahead that it may spill, and most of all for Blackwell.
    static constexpr bool kLongRounds = XTiles == 1 || (kArchitecture <= kHopper && (XTiles == 4 || Bits > 4));
    static constexpr int kWantedRound = XTiles == 8 && Bits == 4 ? 32 : XTiles < 8 && kLongRounds ? 128 : 64;
    /// The columns of one round of the loop, which is unrolled, and the scales that are loaded together: at
    /// least those of 32 columns.
    static constexpr int kRound = std::min(std::max(Group, kWantedRound), kColumns);
    static constexpr int kScales =
        std::clamp((XTiles == 1 ? 4 : 2) / (kZeros ? 2 : 1), 32 / kGroup, kRound / kGroup);
    /// Two where the registers allow.
    static constexpr int kUnrolledRounds = XTiles == 1 || (XTiles == 2 && kLongRounds) ? 2 : 1;
    static constexpr int kTableWidth = table_width(kChunk, XTiles);
    using Words = std::array<uint32_t, 4>;

   public:
    /// Where the lane reads in its warp's chunks.
    static EAVES_DEVICE int weight_offset() {
      return swizzled<kWeightChunkBytes>(lane_index() % 16, lane_index() / 16 * kPackBytes);
    }
    static EAVES_DEVICE int x_offset(int rows) {
      const int lane = thread_index() % kWarp;
      const int run = kTrades ? lane % 2 * 2 + lane / 2 % 2 : lane % 4;
      // A single tile has room only for the rows that exist.
      const int row = std::min(Bits == 16 ? lane % 8 : lane / 4, XTiles == 1 ? rows - 1 : kXTileRows);
      return x_place(row, Bits == 16 ? lane / 8 * kPackBytes : run * 2 * kRun);
    }

    EAVES_DEVICE void add(const WarpChunk& chunk) {
#pragma unroll kUnrolledRounds
      for (int column = 0; column < kColumns; column += kRound)
        add_round(further(chunk.weights, column * Bits / 8), further(chunk.x, 2 * column),
                  chunk.table + column / Group);
    }

    [[nodiscard]] EAVES_DEVICE const TileSums<C, kTiles, XTiles>& finish() const { return totals_; }

   private:
    /// Two operands, for 32 columns.
    static EAVES_DEVICE Words load_x(int place) {
      const std::byte* at = dynamic_shared() + place;
      if constexpr (kRun == 2) {
        return load_matrices<false>(at);
      } else if constexpr (kRun == 8) {
        return load_words<4>(at);
      } else {
        const auto first = load_words<2>(at);
        const auto second = load_words<2>(dynamic_shared() + further(place, 32));
        return {first[0], first[1], second[0], second[1]};
      }
    }

    /// The operand for the `step`-th 16 columns of the 32 bytes a row in `raw`.
    static EAVES_DEVICE Words decode(const Words& raw, int step, uint32_t top_offset, uint32_t bottom_offset) {
      if constexpr (Bits == 16) {
        return raw;
      } else {
        constexpr int kSteps = 8 / Bits;
        const auto top = Codes<X, Kind>::pairs(raw[step / kSteps * 2], top_offset);
        const auto bottom = Codes<X, Kind>::pairs(raw[step / kSteps * 2 + 1], bottom_offset);
        const int first = step % kSteps * 2;
        return {top[first], bottom[first], top[first + 1], bottom[first + 1]};
      }
    }

    static EAVES_DEVICE Words load_weights(int place) {
      Words raw = load_matrices<false>(dynamic_shared() + place);
      if constexpr (kTrades) {
        const uint32_t selector = (thread_index() & 2) == 0 ? 0x5410 : 0x3276;
#pragma unroll
        for (uint32_t& word : raw) word = permute_bytes(word, __shfl_xor_sync(kWholeWarp, word, 2), selector);
      }
      return raw;
    }

    /// 32 columns at a time, which is what a load of x holds. Its tiles come innermost, to keep few sums alive.
    EAVES_DEVICE void add_round(int weights, int x, const uint32_t* table) {
      constexpr int kStepsPerLoad = 16 / Bits;
      constexpr int kStepsPerGroup = kGroup / 16;
      Words raw[kTiles];
      std::array<uint32_t, kScales> scales[kTiles][2] = {};
      std::array<uint32_t, kScales> offsets[kTiles][2] = {};
      TileSums<C, kTiles, XTiles> sums;
#pragma unroll
      for (int first = 0; first < kRound / 16; first += 2) {
        Words operands[kTiles][2];
#pragma unroll
        for (int n = 0; n < 2 * kTiles; ++n) {
          const int i = n / 2;
          const int step = first + n % 2;
          const int group = step / kStepsPerGroup;
          if (step % kStepsPerLoad == 0)
            raw[i] = load_weights(
                further(weights, i * kWeightTileRows * kWeightChunkBytes + step / kStepsPerLoad * 32));
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            if (kGroups == 0 || step % (kScales * kStepsPerGroup) != 0) continue;
            const uint32_t* entry = table + (2 * i + half) * 8 * kTableWidth + group;
            scales[i][half] = load_words<kScales>(entry);
            if (kZeros) offsets[i][half] = load_words<kScales>(entry + kTiles * kWeightTileRows * kTableWidth);
          }
          operands[i][n % 2] = decode(raw[i], step % kStepsPerLoad, offsets[i][0][group % kScales],
                                      offsets[i][1][group % kScales]);
        }
#pragma unroll
        for (int j = 0; j < XTiles; ++j) {
          const Words vectors = load_x(further(x, j * kXTileRows * kChunk.x_pitch + first * 32));
#pragma unroll
          for (int n = 0; n < 2 * kTiles; ++n) {
            const int i = n % kTiles;
            const int half = n / kTiles;
            const int step = first + half;
            if (step % kStepsPerGroup == 0) sums[i][j] = {};
            multiply_add<X>(sums[i][j], operands[i][half], {vectors[2 * half], vectors[2 * half + 1]});
            if ((step + 1) % kStepsPerGroup != 0) continue;
#pragma unroll
            for (int e = 0; e < 4; ++e) {
              const uint32_t scale = scales[i][e / 2][step / kStepsPerGroup % kScales];
              totals_[i][j][e] =
                  fmaf(sums[i][j][e], kGroups == 0 ? 1 : std::bit_cast<float>(scale), totals_[i][j][e]);
            }
          }
        }
      }
    }

    TileSums<C, kTiles, XTiles> totals_{};
  };
};

/// x in the compute type, and a weight of W, on the ordinary cores. Four lanes share two rows of the weight.
template <class C_, class W>
struct ScalarFormat {
  using C = C_;
  using X = C;
  static constexpr int kColumns = kWeightChunkBytes / kWidth<W>;
  static constexpr int kGroups = 0;
  /// Whatever is no other kernel's is restored to C on its way to shared memory.
  static constexpr bool kAnyLayout = std::is_same_v<C, W>;
  static constexpr float kUnit = 1;
  static constexpr ChunkFormat kChunk{
      .x_pitch = kColumns * kWidth<C>, .groups = 0, .zeros = false, .sum_bytes = sizeof(C), .x_tile_counts = 1};

  /// A warp reads one row at a time.
  static EAVES_DEVICE int x_place(int row, int byte) { return row * kChunk.x_pitch + byte; }

  static EAVES_DEVICE Pack<C> read_pack(const Weight& weight, const WeightReader& reader, int64_t row,
                                        int64_t column) {
    return narrow<C>(restore<C, kLanes<C>>(weight, reader, row, column));
  }

  template <int XTiles>
  class Sums {
    static constexpr int N = kLanes<W>;
    static constexpr int kPacks = kColumns / (4 * N);

   public:
    static EAVES_DEVICE int weight_offset() {
      return swizzled<kWeightChunkBytes>(lane_index() / 4, lane_index() % 4 * kPacks * kPackBytes);
    }
    static EAVES_DEVICE int x_offset(int /*rows*/) { return thread_index() % 4 * kPacks * N * kWidth<C>; }

    EAVES_DEVICE void add(const WarpChunk& chunk) {
      Values<C, N> weights[2][kPacks];
#pragma unroll
      for (int i = 0; i < 2 * kPacks; ++i) {
        const int place = further(chunk.weights, i % 2 * 8 * kWeightChunkBytes + i / 2 * kPackBytes);
        weights[i % 2][i / 2] = widen(load(reinterpret_cast<const W*>(dynamic_shared() + place)));
      }
#pragma unroll
      for (int n = 0; n < kXTileRows; ++n) {
        if (n >= chunk.rows) break;
        const auto* row = reinterpret_cast<const C*>(dynamic_shared() + chunk.x + n * kChunk.x_pitch);
        C sums[2] = {};
#pragma unroll
        for (int pack = 0; pack < kPacks; ++pack) {
          const auto x = widen(load<C, N>(row + pack * N));
#pragma unroll
          for (int i = 0; i < 2 * N; ++i) sums[i % 2] = fma(weights[i % 2][pack][i / 2], x[i / 2], sums[i % 2]);
        }
        totals_[0][n] += sums[0];
        totals_[1][n] += sums[1];
      }
    }

    [[nodiscard]] EAVES_DEVICE TileSums<C, 1, 1> finish() const {
      TileSums<C, 1, 1> sums{};
#pragma unroll
      for (int i = 0; i < 2 * kXTileRows; ++i) {
        C sum = totals_[i % 2][i / 2];
        sum += __shfl_xor_sync(kWholeWarp, sum, 1);
        sum += __shfl_xor_sync(kWholeWarp, sum, 2);
        if (thread_index() % 4 == i / 4) sums[0][0][i % 2 * 2 + i / 2 % 2] = sum;
      }
      return sums;
    }

   private:
    C totals_[2][kXTileRows] = {};
  };
};

}  // namespace eaves::cuda
