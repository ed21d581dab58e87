#pragma once

// Bringing chunks of the weight, of x and of the scales to shared memory. With 4 bits, a multiprocessor has
// only some 550 instructions for each chunk of 16 rows (H100), so whatever can be is worked out once.

#include "cuda/device/mma.cuh"
#include "cuda/device/swizzle.cuh"
#include "cuda/linear/batches.cuh"

namespace eaves::cuda {

/// A block's part of one matrix.
struct BlockTile {
  int expert;
  int64_t first_row;
  int rows;
  /// The first of its slices.
  int first_slice;

  [[nodiscard]] EAVES_DEVICE Weight weight(const LinearArgs& args) const {
    return args.weight.of_expert(expert, args.expert_strides);
  }
};

/// A warp's place in its block: among those that share a slice, and among the slices.
struct WarpPlace {
  int member;
  int first_row;
  int slice;
};

/// A warp copies its own rows of the weight, and a share of its slice's rows of x. What lies outside becomes
/// zero.
template <class Format, int Tiles>
class ChunkCopier {
  using X = Format::X;
  static constexpr int kRows = Tiles * kWeightTileRows;
  static constexpr int kPacks = kWeightChunkBytes / kPackBytes;
  static constexpr int kXPacks = Format::kColumns / kLanes<X>;

 public:
  EAVES_DEVICE ChunkCopier(const LinearArgs& args, const BlockTile& tile, const WarpPlace& warp, int x_rows)
      : args_(args), tile_(tile), warp_(warp), x_rows_(x_rows) {
    const int lane = opaque(thread_index()) % kWarp;
    const int slice = tile.first_slice + warp.slice;
    const int shift = args.plan.slice_warps_log2 + args.plan.cluster_log2;
    const auto steps_within = [&](int64_t packs, int pack, int per_chunk) {
      return static_cast<int>((ceil_div<int64_t>(packs - pack, per_chunk) - slice + args.plan.slices - 1) >>
                              shift);
    };
    const int row = warp.first_row + lane / kPacks;
    rows_left_ = opaque(tile.rows - row);
    source_ = tile.weight(args).values.at(tile.first_row + row, 0) + slice * kWeightChunkBytes +
              lane % kPacks * kPackBytes;
    steps_ = opaque(steps_within(args.row_bytes / kPackBytes, lane % kPacks, kPacks));
    target_ = opaque(weights() + swizzled<kWeightChunkBytes>(lane / kPacks, lane % kPacks * kPackBytes));

    x_row_ = opaque((warp.member * kWarp + lane) / kXPacks);
    x_source_ = (slice * kXPacks + lane % kXPacks) * kPackBytes;
    x_steps_ = opaque(steps_within(ceil_div<int64_t>(args.weight.columns, kLanes<X>), lane % kXPacks, kXPacks));
    x_target_ = opaque(x() + lane % kXPacks * kPackBytes);
  }

  /// Where the warp's chunks lie in a stage.
  [[nodiscard]] EAVES_DEVICE int weights() const { return thread_index() / kWarp * kRows * kWeightChunkBytes; }
  [[nodiscard]] EAVES_DEVICE int x() const {
    return args_.plan.x_offset + warp_.slice * args_.plan.x_slice_bytes;
  }

  /// Starts the copies of the next step.
  EAVES_DEVICE void start(int stage, int step) {
    if (!Format::kAnyLayout || args_.direct) {
      copy_weights(stage, step);
    } else if constexpr (Format::kAnyLayout) {
      read_weights(stage, step);
    }
    copy_x(stage, step);
  }

 private:
  EAVES_DEVICE void copy_weights(int stage, int step) {
    constexpr int kRowStep = kWarp / kPacks;
    const int rows = step < steps_ ? rows_left_ : 0;
#pragma unroll
    for (int i = 0; i < kRows / kRowStep; ++i) {
      stream_async(dynamic_shared() + further(stage + target_, swizzled<kWeightChunkBytes>(i * kRowStep, 0)),
                   source_ + i * kRowStep * args_.row_pitch, i * kRowStep < rows ? kPackBytes : 0);
    }
    source_ += static_cast<unsigned>(args_.plan.slices * kWeightChunkBytes);
  }

  /// Element by element, with neighbouring lanes along whichever axis is the denser.
  EAVES_DEVICE void read_weights(int stage, int step) const {
    const bool transposed = args_.weight.values.row_stride == 1;
    const int64_t chunk = int64_t{step} * args_.plan.slices + tile_.first_slice + warp_.slice;
#pragma unroll 1
    for (int i = thread_index() % kWarp; i < kRows * kPacks; i += kWarp) {
      const int row = transposed ? i % kRows : i / kPacks;
      const int pack = transposed ? i / kRows : i % kPacks;
      const int place = stage + weights() + swizzled<kWeightChunkBytes>(row, pack * kPackBytes);
      store(reinterpret_cast<X*>(dynamic_shared() + place),
            Format::read_pack(tile_.weight(args_), args_.reader,
                              tile_.first_row + std::min(warp_.first_row + row, tile_.rows - 1),
                              chunk * Format::kColumns + pack * kLanes<X>));
    }
  }

  /// The places of several rows are read before the first copy, which a later read would have to wait for.
  EAVES_DEVICE void copy_x(int stage, int step) {
    constexpr int kTogether = Tiles == 1 ? 1 : 5;
    const int row_step = args_.plan.weight_warps.value() * (kWarp / kXPacks);
#pragma unroll 1
    for (int row = x_row_; row < x_rows_;) {
      const std::byte* sources[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i)
        sources[i] = Batches::places()[i == 0 ? row : std::min(row + i * row_step, x_rows_ - 1)].x + x_source_;
#pragma unroll
      for (int i = 0; i < kTogether; ++i, row += row_step) {
        std::byte* target = dynamic_shared() + further(stage + x_target_, Format::x_place(row, 0));
        if (i == 0 || row < x_rows_) copy_async_padded(target, sources[i], step < x_steps_ ? kPackBytes : 0);
      }
    }
    x_source_ += static_cast<unsigned>(args_.plan.slices * kXPacks * kPackBytes);
  }

  const LinearArgs& args_;
  const BlockTile& tile_;
  const WarpPlace& warp_;
  const std::byte* source_;
  int rows_left_;
  /// Those in which the lane's pack lies within the row.
  int steps_;
  int target_;
  int x_rows_;
  int x_row_;
  int64_t x_source_;
  int x_steps_;
  int x_target_;
};

/// Each warp widens its own scales into a table. They are loaded a table ahead, and wait in registers.
template <class Format, int XTiles>
class ScaleTable {
  static constexpr int kGroups = Format::kGroups;
  static constexpr int kWidth = table_width(Format::kChunk, XTiles);
  static constexpr int kSteps = kWidth / kGroups;
  static constexpr int kRows = weight_tiles_for(XTiles) * kWeightTileRows;
  static constexpr int kRowsPerLoad = kWarp / kWidth;
  static constexpr int kLoads = kRows / kRowsPerLoad;

 public:
  EAVES_DEVICE ScaleTable(const LinearArgs& args, const BlockTile& tile, const WarpPlace& warp) : args_(args) {
    const int lane = opaque(thread_index()) % kWarp;
    const int table =
        args.plan.tables_offset + thread_index() / kWarp * kRows * table_row_bytes(Format::kChunk, XTiles);
    written_ = opaque(table + lane * 4);
    read_ = opaque(table + lane / 4 * kWidth * 4);
    // Rows past the end repeat the last.
    const int row = std::min(warp.first_row + lane / kWidth, tile.rows - 1);
    const int band = args.block_rows.divide(static_cast<int>(tile.first_row) + row).quotient;
    const int64_t first = band * args.weight.scales.row_stride;
    last_row_ = opaque(tile.rows - 1 - row);
    scale_row_ = opaque(tile.expert * args.expert_strides[Weight::kScales] + first);
    zero_row_ = opaque(tile.expert * args.expert_strides[Weight::kZeros] + first);
    const int chunk = lane % kWidth / kGroups * args.plan.slices + tile.first_slice + warp.slice;
    column_ = chunk * Format::kColumns + lane % kGroups * Format::kGroup;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if constexpr (Format::kZeros) entry(kLoads + i) = Format::offset_of(kMiddleNibble);
    }
  }

  EAVES_DEVICE void fetch() {
    const Weight& weight = args_.weight;
    const int block =
        args_.block_columns.divide(std::min(column_, static_cast<int>(weight.columns) - 1)).quotient;
    const int first = block * static_cast<int>(weight.scales.column_stride);
    column_ += args_.plan.slices * kSteps * Format::kColumns;
    const auto load_all = [&]<class T>(const T* row, uint32_t (&bits)[kLoads]) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        bits[i] = row[first + std::min(i * kRowsPerLoad, last_row_) * args_.scale_row_step];
    };
    if (weight.scales.width == 1) {
      load_all(reinterpret_cast<const std::uint8_t*>(weight.scales.data) + scale_row_, scales_);
    } else if (weight.scales.width == 2) {
      load_all(reinterpret_cast<const std::uint16_t*>(weight.scales.data) + scale_row_, scales_);
    } else {
      load_all(reinterpret_cast<const uint32_t*>(weight.scales.data) + scale_row_, scales_);
    }
    if (has_zeros()) load_all(reinterpret_cast<const std::uint8_t*>(weight.zeros.data) + zero_row_, zeros_);
  }

  /// The lane's first scale for this step. A barrier must stand between one step and the next.
  EAVES_DEVICE const uint32_t* advance(int step) {
    const int place = step & (kSteps - 1);
    if (place == 0) {
      publish();
      fetch();
    }
    return reinterpret_cast<const uint32_t*>(dynamic_shared() + read_) + place * kGroups;
  }

 private:
  EAVES_DEVICE void publish() const {
    uint32_t values[kLoads];
    switch_scale(args_.weight.scales.type, [&]<class T>(std::type_identity<T>) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) values[i] = std::bit_cast<uint32_t>(scale_value<T>(scales_[i]));
    });
#pragma unroll
    for (int i = 0; i < kLoads; ++i) entry(i) = values[i];
    if (has_zeros()) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) entry(kLoads + i) = Format::offset_of(zeros_[i]);
    }
    __syncwarp();
  }

  [[nodiscard]] EAVES_DEVICE uint32_t& entry(int load) const {
    return reinterpret_cast<uint32_t*>(dynamic_shared() + written_)[load * kWarp];
  }
  [[nodiscard]] EAVES_DEVICE bool has_zeros() const {
    return Format::kZeros && args_.weight.zeros.data != nullptr;
  }

  const LinearArgs& args_;
  int written_;
  int read_;
  int last_row_;
  int column_;
  int64_t scale_row_;
  int64_t zero_row_;
  uint32_t scales_[kLoads] = {};
  uint32_t zeros_[kLoads] = {};
};

template <class Format, int XTiles>
  requires(Format::kGroups == 0)
class ScaleTable<Format, XTiles> {
 public:
  EAVES_DEVICE ScaleTable(const LinearArgs& /*args*/, const BlockTile& /*tile*/, const WarpPlace& /*warp*/) {}
  EAVES_DEVICE void fetch() {}
  EAVES_DEVICE const uint32_t* advance(int /*step*/) { return nullptr; }
};

/// Asks L2 for what the block would otherwise wait for, one load after another: scales, zeros and bias.
EAVES_DEVICE void prefetch_small_arrays(const LinearArgs& args, const BlockTile& tile, bool scaled) {
  if (thread_index() >= tile.rows) return;
  const int64_t row = tile.first_row + thread_index();
  if (args.bias.data != nullptr) prefetch_to_l2(args.bias.at(tile.expert, row));
  if (!scaled) return;
  const Weight weight = tile.weight(args);
  const int band = args.block_rows.divide(static_cast<int>(row)).quotient;
#pragma unroll 1
  for (int block = 0; block < args.early_scales; block += args.scales_per_fetch) {
    prefetch_to_l2(weight.scales.at(band, block));
    if (weight.zeros.data != nullptr) prefetch_to_l2(weight.zeros.at(band, block));
  }
}

/// The start of each row, while the kernel before is still running or the rows are being found. A bulk prefetch
/// takes the lanes of a warp one at a time, so the rows are dealt to the warps.
EAVES_DEVICE void prefetch_weights(const LinearArgs& args, const BlockTile& tile, int rank) {
  const LinearPlan& plan = args.plan;
  if (static_cast<int>(blockIdx.x) >= plan.early_blocks) return;
  const int turn = thread_index() % kWarp * (block_threads() / kWarp) + thread_index() / kWarp;
  const int row = (turn << plan.cluster_log2) + rank;
  if (row < tile.rows)
    prefetch_packs_to_l2(tile.weight(args).values.at(tile.first_row + row, 0), plan.early_bytes);
}

}  // namespace eaves::cuda
