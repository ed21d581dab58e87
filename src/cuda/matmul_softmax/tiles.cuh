#pragma once

// The tiles of matmul_softmax on the tensor cores. Each warp keeps its rows of a in registers, and the block
// streams tiles of b through shared memory.

#include "cuda/device/mma.cuh"
#include "cuda/matmul_softmax/matmul_softmax.cuh"

namespace eaves::cuda {

/// k is padded to `Depth`. A warp holds `Slabs` of 16 rows.
template <int Depth, int Slabs, int Warps, int Stages, int Blocks>
struct TensorShape {
  static constexpr int kDepth = Depth;
  static constexpr int kSlabs = Slabs;
  static constexpr int kWarps = Warps;
  static constexpr int kStages = Stages;
  /// On other architectures, three blocks leave a masked kernel too few registers.
  static constexpr int kBlocksPerMultiprocessor = kArchitecture == kHopper ? Blocks : 2;
  static constexpr int kThreads = Warps * kWarp;
  static constexpr int kWarpRows = 16 * Slabs;
  static constexpr int kRows = Warps * kWarpRows;
  /// Results are gathered into runs of so many columns before they are written.
  static constexpr int kRunColumns = (Depth <= 128 ? 2 : 1) * kScoreTileColumns;

  /// Rows in shared memory are one pack longer than their data, so that eight of them meet in no bank.
  static constexpr int pitch(int columns) { return columns + kLanes<f16>; }
  static constexpr int kStageElements = Depth * pitch(kScoreTileColumns);
  /// The stages of b, then the warps' results. At the start a lies over all but the first stage.
  static constexpr int kSharedElements =
      std::max(Stages * kStageElements + kRows * pitch(kRunColumns), kStageElements + kRows * pitch(Depth));
};

/// Part of a matrix in global memory.
template <class T>
struct Patch {
  const T* data;
  int rows;
  int columns;
  int64_t row_stride;
  int64_t column_stride;
  bool in_packs;
};

/// Starts to copy a patch, padded with zeros to Rows by Columns.
template <class Shape, int Rows, int Columns, class T>
EAVES_DEVICE void stage_patch(T* staged, const Patch<T>& patch) {
  constexpr int kPacks = Columns / kLanes<T>;
  constexpr int kRowStep = Shape::kThreads / kPacks;
  const int first_row = static_cast<int>(threadIdx.x / kPacks);
  const int column = static_cast<int>(threadIdx.x % kPacks) * kLanes<T>;
  const int count = std::clamp(patch.columns - column, 0, int{kLanes<T>});
  const int64_t step = kRowStep * patch.row_stride;
  staged += first_row * Shape::pitch(Columns) + column;
  const T* from = patch.data + first_row * patch.row_stride + column * patch.column_stride;
  // An asynchronous copy must not name a pack that the array ends within.
  const bool in_packs = patch.in_packs && count % kLanes<T> == 0;
  if (in_packs && patch.rows >= Rows) {
#pragma unroll
    for (int row = 0; row < Rows; row += kRowStep, from += step) {
      copy_async_padded(staged + row * Shape::pitch(Columns), from, count * kWidth<T>);
    }
    return;
  }
#pragma unroll 1
  for (int row = 0; row < Rows; row += kRowStep, from += step, staged += kRowStep * Shape::pitch(Columns)) {
    const int present = first_row + row < patch.rows ? count : 0;
    if (in_packs && present > 0) {
      copy_async_padded(staged, from, present * kWidth<T>);
    } else {
      store(staged, load_some(from, 0, present, patch.column_stride));
    }
  }
}

/// A warp's scores against one tile of b. A lane holds kColumns scores of each of its kRows.
template <class T, class Shape>
class ScoreTile {
 public:
  static constexpr int kRows = 2 * Shape::kSlabs;
  static constexpr int kColumns = kScoreTileColumns / 4;
  static constexpr int kPitch = Shape::pitch(kScoreTileColumns);

  static EAVES_DEVICE int first_row() { return static_cast<int>(threadIdx.x / kWarp) * Shape::kWarpRows; }
  /// Where a lane's score (r, c) lies in the band and in the tile.
  static EAVES_DEVICE int row_of(int r) { return first_row() + 8 * r + lane_index() / 4; }
  static EAVES_DEVICE int column_of(int c) { return lane_index() % 4 * 2 + step_to(c); }
  /// The same, from the lane's first column.
  static constexpr int step_to(int c) { return c / 2 * 8 + c % 2; }

  EAVES_DEVICE float& operator()(int r, int c) { return scores_[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  EAVES_DEVICE void take_rows(const T* staged) {
    constexpr int kRowPitch = Shape::pitch(Shape::kDepth);
    staged += (first_row() + lane_index() % 16) * kRowPitch + lane_index() / 16 * 8;
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        a_[slab][step] = load_matrices<false>(staged + 16 * (slab * kRowPitch + step));
      }
    }
  }

  /// b's tile is staged as (column, k) if ByColumns, and otherwise as (k, column).
  template <bool ByColumns>
  EAVES_DEVICE void multiply(const T* staged) {
    constexpr int kColumnStride = ByColumns ? Shape::pitch(Shape::kDepth) : 1;
    constexpr int kDepthStride = ByColumns ? 1 : kPitch;
    staged += lane_index() % 8 * (ByColumns ? kColumnStride : kDepthStride) +
              lane_index() / 8 % 2 * 8 * kDepthStride + lane_index() / 16 * 8 * kColumnStride;
#pragma unroll
    for (int group = 0; group < kGroups; group += 2) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto b = load_matrices<!ByColumns>(staged + 16 * step * kDepthStride + 8 * group * kColumnStride);
#pragma unroll
        for (int slab = 0; slab < Shape::kSlabs; ++slab) {
          if (step == 0) scores_[slab][group] = scores_[slab][group + 1] = {};
          multiply_add<T>(scores_[slab][group], a_[slab][step], {b[0], b[1]});
          multiply_add<T>(scores_[slab][group + 1], a_[slab][step], {b[2], b[3]});
        }
      }
    }
  }

 private:
  static constexpr int kSteps = Shape::kDepth / 16;
  static constexpr int kGroups = kScoreTileColumns / 8;

  std::array<uint32_t, 4> a_[Shape::kSlabs][kSteps];
  std::array<float, 4> scores_[Shape::kSlabs][kGroups];
};

/// Carries a warp's results through shared memory, so that its stores are whole lines.
template <class T, class Shape>
class TileWriter {
  using Tile = ScoreTile<T, Shape>;
  static constexpr int kRun = Shape::kRunColumns;
  static constexpr int kPitch = Shape::pitch(kRun);

 public:
  EAVES_DEVICE TileWriter(const MatmulSoftmax& args, const Band& band, T* staged)
      : args_(args),
        staged_(staged),
        out_(static_cast<T*>(args.problem.out) + band.out_offset() +
             Tile::first_row() * args.problem.out_stride[0]),
        rows_(band.rows() - Tile::first_row()),
        columns_(band.columns()) {}

  /// Takes result(r, c) for each of the lane's scores.
  template <class Result>
  EAVES_DEVICE void put(int first_column, Result result) const {
#pragma unroll
    for (int c = 0; c < Tile::kColumns; c += 2) {
#pragma unroll
      for (int r = 0; r < Tile::kRows; ++r) {
        store(staged_ + Tile::row_of(r) * kPitch + (first_column & (kRun - kScoreTileColumns)) +
                  Tile::column_of(c),
              narrow<T>(Values<float, 2>{result(r, c), result(r, c + 1)}));
      }
    }
  }

  /// Writes the run that the tile at `tile_column` ends, if it ends one.
  EAVES_DEVICE void flush(int tile_column) const {
    const int end = tile_column + kScoreTileColumns;
    if ((end & (kRun - 1)) != 0 && end < columns_) return;
    const int first_column = tile_column & -kRun;
    const int columns = std::min(columns_ - first_column, int{kRun});
    const int64_t row_stride = args_.problem.out_stride[0];
    const T* staged = staged_ + Tile::first_row() * kPitch;
    __syncwarp();
    if (args_.out_in_packs && columns % kLanes<T> == 0) {
      constexpr int kPacks = kRun / kLanes<T>;
      constexpr int kRowStep = kWarp / kPacks;
      const int first_row = lane_index() / kPacks;
      const int column = lane_index() % kPacks * kLanes<T>;
      const int rows = column < columns ? rows_ - first_row : 0;
      T* to = out_ + first_row * row_stride + first_column + column;
#pragma unroll 8
      for (int row = 0; row < Shape::kWarpRows; row += kRowStep, to += kRowStep * row_stride) {
        const Pack<T> pack = load(staged + (first_row + row) * kPitch + column);
        store_global_if(row < rows, to, pack.word);
      }
    } else {
      const int64_t column_stride = args_.problem.out_stride[1];
      T* to = out_ + (first_column + lane_index()) * column_stride;
      staged += lane_index();
#pragma unroll 4
      for (int row = 0; row < std::min(rows_, int{Shape::kWarpRows}); ++row, to += row_stride) {
#pragma unroll
        for (int column = 0; column < kRun; column += kWarp) {
          const T element = staged[row * kPitch + column];
          if (lane_index() + column < columns) to[column * column_stride] = element;
        }
      }
    }
    __syncwarp();
  }

 private:
  const MatmulSoftmax& args_;
  T* staged_;
  T* out_;
  int rows_;
  int columns_;
};

/// A lane's elements of a mask, read before a tile's product so that the wait hides behind it.
template <class T, class Shape>
class MaskTile {
  using Tile = ScoreTile<T, Shape>;

 public:
  EAVES_DEVICE MaskTile(const MatmulSoftmax& args, const Band& band) : args_(args), columns_(band.columns()) {
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) offsets_[r] = band.mask_offset(Tile::row_of(r));
  }

  EAVES_DEVICE void read(int first_column) {
    const int64_t stride = args_.problem.scoring.mask_column_stride;
    const int own = first_column + Tile::column_of(0);
    switch_mask<T>(args_.problem.scoring.mask.type, [&]<class Mask>(std::type_identity<Mask>) {
      const auto* mask = static_cast<const Mask*>(args_.problem.scoring.mask.data);
      if (args_.mask_in_pairs && first_column + kScoreTileColumns <= columns_) {
        return for_each_pair([&](int r, int c, auto& words) {
          const auto pair = load<Mask, 2>(mask + offsets_[r] + own + Tile::step_to(c));
          words = {pair.word[0], pair.word[pair.kWords - 1]};
        });
      }
      for_each_pair([&](int r, int c, auto& words) {
        const int column = own + Tile::step_to(c);
        const auto pair =
            load_some<Mask, 2>(mask + offsets_[r] + column * stride, 0, columns_ - column, stride);
        words = {pair.word[0], pair.word[pair.kWords - 1]};
      });
    });
  }

  /// Turns products into scores.
  EAVES_DEVICE void apply(Tile& tile, float scale) {
    switch_mask<T>(args_.problem.scoring.mask.type, [&]<class Mask>(std::type_identity<Mask>) {
      for_each_pair([&](int r, int c, auto& words) {
        Pack<Mask, 2> pair;
        for (int w = 0; w < pair.kWords; ++w) pair.word[w] = words[w];
        tile(r, c) = masked(tile(r, c) * scale, pair, 0);
        tile(r, c + 1) = masked(tile(r, c + 1) * scale, pair, 1);
      });
    });
  }

 private:
  template <class Visit>
  EAVES_DEVICE void for_each_pair(Visit visit) {
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) {
#pragma unroll
      for (int c = 0; c < Tile::kColumns; c += 2) visit(r, c, words_[r][c / 2]);
    }
  }

  const MatmulSoftmax& args_;
  int columns_;
  int64_t offsets_[Tile::kRows];
  std::array<uint32_t, 2> words_[Tile::kRows][Tile::kColumns / 2];
};

}  // namespace eaves::cuda
