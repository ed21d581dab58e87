#pragma once

// Bringing chunks of the weight, of x and of the scales to shared memory. With 4 bits, a multiprocessor has
// only some 550 instructions for each chunk of 16 rows (H100), so whatever can be is worked out once.

#include "cuda/device/mma.cuh"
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
  static constexpr int kPacks = kChunkBytes / kPackBytes;
  static constexpr int kXPacks = Format::kColumns / kLanes<X>;

 public:
  EAVES_DEVICE ChunkCopier(const LinearArgs& args, const BlockTile& tile, const WarpPlace& warp, int x_rows)
      : args_(args), tile_(tile), warp_(warp), x_rows_(x_rows) {
    const int lane = thread_index() % kWarp;
    const int slice = tile.first_slice + warp.slice;
    const int shift = args.plan.slice_warps_log2 + args.plan.cluster_log2;
    const auto steps_within = [&](int64_t packs, int pack, int per_chunk) {
      return static_cast<int>((ceil_div<int64_t>(packs - pack, per_chunk) - slice + args.plan.slices - 1) >>
                              shift);
    };
    const int row = warp.first_row + lane / kPacks;
    rows_left_ = tile.rows - row;
    source_ =
        tile.weight(args).values.at(tile.first_row + row, 0) + slice * kChunkBytes + lane % kPacks * kPackBytes;
    steps_ = steps_within(args.row_bytes / kPackBytes, lane % kPacks, kPacks);
    target_ = weights() + lane / kPacks * kChunkPitch + lane % kPacks * kPackBytes;

    x_row_ = (warp.member * kWarp + lane) / kXPacks;
    x_source_ = (slice * kXPacks + lane % kXPacks) * kPackBytes;
    x_steps_ = steps_within(ceil_div<int64_t>(args.weight.columns, kLanes<X>), lane % kXPacks, kXPacks);
    x_target_ = x() + x_row_ * Format::kChunk.x_pitch + lane % kXPacks * kPackBytes;
  }

  /// Where the warp's chunks lie in a stage.
  [[nodiscard]] EAVES_DEVICE int weights() const { return thread_index() / kWarp * kRows * kChunkPitch; }
  [[nodiscard]] EAVES_DEVICE int x() const {
    return args_.plan.x_offset + warp_.slice * args_.plan.x_slice_bytes;
  }

  /// Starts the copies of the next step.
  EAVES_DEVICE void start(std::byte* stage, int step) {
    if (!Format::kAnyLayout || args_.direct) {
      copy_weights(stage, step);
    } else if constexpr (Format::kAnyLayout) {
      read_weights(stage, step);
    }
    copy_x(stage, step);
  }

 private:
  EAVES_DEVICE void copy_weights(std::byte* stage, int step) {
    constexpr int kRowStep = kWarp / kPacks;
    const int rows = step < steps_ ? rows_left_ : 0;
#pragma unroll
    for (int i = 0; i < kRows / kRowStep; ++i) {
      copy_async_padded(stage + target_ + i * kRowStep * kChunkPitch, source_ + i * kRowStep * args_.row_pitch,
                        i * kRowStep < rows ? kPackBytes : 0);
    }
    source_ += static_cast<unsigned>(args_.plan.slices * kChunkBytes);
  }

  /// Element by element, with neighbouring lanes along whichever axis is the denser.
  EAVES_DEVICE void read_weights(std::byte* stage, int step) const {
    const bool transposed = args_.weight.values.row_stride == 1;
    const int64_t chunk = int64_t{step} * args_.plan.slices + tile_.first_slice + warp_.slice;
#pragma unroll 1
    for (int i = thread_index() % kWarp; i < kRows * kPacks; i += kWarp) {
      const int row = transposed ? i % kRows : i / kPacks;
      const int pack = transposed ? i / kRows : i % kPacks;
      store(reinterpret_cast<X*>(stage + weights() + row * kChunkPitch) + pack * kLanes<X>,
            Format::read_pack(tile_.weight(args_), args_.reader,
                              tile_.first_row + std::min(warp_.first_row + row, tile_.rows - 1),
                              chunk * Format::kColumns + pack * kLanes<X>));
    }
  }

  EAVES_DEVICE void copy_x(std::byte* stage, int step) {
    const int row_step = args_.plan.weight_warps.value() * (kWarp / kXPacks);
    std::byte* target = stage + x_target_;
#pragma unroll 1
    for (int row = x_row_; row < x_rows_; row += row_step, target += row_step * Format::kChunk.x_pitch)
      copy_async_padded(target, Batches::places()[row].x + x_source_, step < x_steps_ ? kPackBytes : 0);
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

/// Each warp widens its own scales into a table. They are loaded a step ahead, and wait in registers.
template <class Format, int Tiles>
class ScaleTable {
  static constexpr int kGroups = Format::kGroups;
  static constexpr int kEntries = Tiles * kWeightTileRows * kGroups;
  static constexpr int kLoads = ceil_div(kEntries, kWarp);
  static constexpr int kRowsPerLoad = kWarp / kGroups;

 public:
  EAVES_DEVICE ScaleTable(const LinearArgs& args, const BlockTile& tile, const WarpPlace& warp, uint32_t* table)
      : args_(args), table_(table + thread_index() % kWarp) {
    const int row = warp.first_row + thread_index() % kWarp / kGroups;
    const int band = args.block_rows.divide(static_cast<int>(tile.first_row) + row).quotient;
    const Weight weight = tile.weight(args);
    rows_left_ = is_needed() ? tile.rows - row : 0;
    column_ = (tile.first_slice + warp.slice) * Format::kColumns + thread_index() % kGroups * Format::kGroup;
    scale_row_ = weight.scales.at(band, 0);
    zero_row_ = weight.zeros.at(band, 0);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if constexpr (Format::kZeros) table_[kEntries + i * kWarp] = Format::offset_of(kMiddleNibble);
    }
  }

  /// Loads the next step's.
  EAVES_DEVICE void fetch() {
    const Weight& weight = args_.weight;
    const int block =
        args_.block_columns.divide(std::min(column_, static_cast<int>(weight.columns) - 1)).quotient;
    const int first = block * static_cast<int>(weight.scales.column_stride);
    column_ += args_.plan.slices * Format::kColumns;
    const auto load_all = [&]<class T>(const T* row, uint32_t (&bits)[kLoads]) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (i * kRowsPerLoad < rows_left_) bits[i] = row[first + i * kRowsPerLoad * args_.scale_row_step];
      }
    };
    if (weight.scales.width == 2) {
      load_all(reinterpret_cast<const std::uint16_t*>(scale_row_), scales_);
    } else if (weight.scales.width == 1) {
      load_all(reinterpret_cast<const std::uint8_t*>(scale_row_), scales_);
    } else {
      load_all(reinterpret_cast<const uint32_t*>(scale_row_), scales_);
    }
    if (has_zeros()) load_all(reinterpret_cast<const std::uint8_t*>(zero_row_), zeros_);
  }

  /// Replaces the table with what was last fetched. A barrier must stand between that and the table's last use.
  EAVES_DEVICE void publish() const {
    if (is_needed()) {
      switch_scale(args_.weight.scales.type, [&]<class T>(std::type_identity<T>) {
#pragma unroll
        for (int i = 0; i < kLoads; ++i)
          table_[i * kWarp] = std::bit_cast<uint32_t>(scale_value<T>(scales_[i]));
      });
      if (has_zeros()) {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) table_[kEntries + i * kWarp] = Format::offset_of(zeros_[i]);
      }
    }
    __syncwarp();
  }

 private:
  static EAVES_DEVICE bool is_needed() { return kEntries >= kWarp || thread_index() % kWarp < kEntries; }
  [[nodiscard]] EAVES_DEVICE bool has_zeros() const {
    return Format::kZeros && args_.weight.zeros.data != nullptr;
  }

  const LinearArgs& args_;
  uint32_t* table_;
  int rows_left_;
  int column_;
  const std::byte* scale_row_;
  const std::byte* zero_row_;
  uint32_t scales_[kLoads] = {};
  uint32_t zeros_[kLoads] = {};
};

template <class Format, int Tiles>
  requires(Format::kGroups == 0)
class ScaleTable<Format, Tiles> {
 public:
  EAVES_DEVICE ScaleTable(const LinearArgs& /*args*/, const BlockTile& /*tile*/, const WarpPlace& /*warp*/,
                          uint32_t* /*table*/) {}
  EAVES_DEVICE void fetch() {}
  EAVES_DEVICE void publish() const {}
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

/// The start of each row, while the kernel before is still running. A bulk prefetch takes the lanes of a warp
/// one at a time, so the rows are dealt to the warps.
EAVES_DEVICE void prefetch_weights(const LinearArgs& args, const BlockTile& tile, int rank) {
  const LinearPlan& plan = args.plan;
  if (static_cast<int>(blockIdx.x) >= plan.early_blocks) return;
  const int turn = thread_index() % kWarp * (block_threads() / kWarp) + thread_index() / kWarp;
  const int row = (turn << plan.cluster_log2) + rank;
  if (row < tile.rows) prefetch_packs_to_l2(args.weight.values.at(tile.first_row + row, 0), plan.early_bytes);
}

}  // namespace eaves::cuda
