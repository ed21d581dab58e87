#pragma once

// The tiles of matmul_softmax on the tensor cores. Each warp keeps its rows of a in registers, and the block
// streams tiles of b through shared memory.

#include "cuda/device/mma.cuh"
#include "cuda/matmul_softmax/matmul_softmax.cuh"

namespace eaves::cuda {

/// k is padded to `Depth`. A warp holds `Slabs` of 16 rows.
template <int Depth, int Slabs, int Stages, int Blocks>
struct TensorShape {
  static constexpr int kDepth = Depth;
  static constexpr int kSlabs = Slabs;
  static constexpr int kWarps = 4;
  static constexpr int kStages = Stages;
  /// On other architectures, three blocks leave too few registers.
  static constexpr int kBlocksPerMultiprocessor = kArchitecture == kHopper ? Blocks : 2;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kWarpRows = 16 * Slabs;
  static constexpr int kRows = kWarps * kWarpRows;
};

/// How lines lie in shared memory. These are one pack longer than their data, so that eight meet in no bank.
template <int Length>
struct PaddedLines {
  static constexpr int kPitch = Length + kLanes<f16>;

  /// Where an element lies within its line.
  static constexpr int place_of(int /*line*/, int column) { return column; }
  /// The row that a line holds. It may only permute the number's bits.
  static constexpr int source_of(int line) { return line; }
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
template <class Shape, int Rows, int Columns, class Lines = PaddedLines<Columns>, class T>
EAVES_DEVICE void stage_patch(T* staged, const Patch<T>& patch) {
  constexpr int kPacks = Columns / kLanes<T>;
  constexpr int kStep = Shape::kThreads / kPacks;
  const int first_line = static_cast<int>(threadIdx.x / kPacks);
  const int first_row = Lines::source_of(first_line);
  const int column = static_cast<int>(threadIdx.x % kPacks) * kLanes<T>;
  const int count = std::clamp(patch.columns - column, 0, int{kLanes<T>});
  const auto step_after = [&](int line) {
    return (Lines::source_of(line + kStep) - Lines::source_of(line)) * patch.row_stride;
  };
  staged += first_line * Lines::kPitch + Lines::place_of(first_line, column);
  const T* from = patch.data + first_row * patch.row_stride + column * patch.column_stride;
  // An asynchronous copy must not name a pack that the array ends within.
  const bool in_packs = patch.in_packs && count % kLanes<T> == 0;
  if (in_packs && patch.rows >= Rows) {
#pragma unroll
    for (int line = 0; line < Rows; from += step_after(line), line += kStep) {
      copy_async_padded(staged + line * Lines::kPitch, from, count * kWidth<T>);
    }
    return;
  }
#pragma unroll 1
  for (int line = 0; line < Rows; from += step_after(line), line += kStep, staged += kStep * Lines::kPitch) {
    const int present = first_row + Lines::source_of(line) < patch.rows ? count : 0;
    if (in_packs && present > 0) {
      copy_async_padded(staged, from, present * kWidth<T>);
    } else {
      store(staged, load_some(from, 0, present, patch.column_stride));
    }
  }
}

/// Those of a lane's rows whose products are ready.
struct LaneRows {
  int begin;
  int end;
};

/// A warp's scores against one tile of b. A lane holds kColumns scores of each of its kRows, in runs of `Run`
/// neighbours. A class that derives from this does the products, and supplies:
///   stages(), kSlackBytes, kStageElements    where b's tiles lie in shared memory,
///   stage_columns(), publish()               the start of a tile's copy, and what follows its end, and
///   multiply(args, staged, fetch, use)       which calls fetch() once, and use(LaneRows) until all had a turn.
template <class T, class TileShape, int Run>
class ScoreTile {
 public:
  using Element = T;
  using Shape = TileShape;
  static constexpr int kRows = 2 * Shape::kSlabs;
  static constexpr int kColumns = kScoreTileColumns / 4;
  static constexpr int kRun = Run;

  static EAVES_DEVICE int first_row() { return static_cast<int>(threadIdx.x / kWarp) * Shape::kWarpRows; }
  /// Where a lane's score (r, c) lies in the band and in the tile.
  static EAVES_DEVICE int row_of(int r) { return first_row() + 8 * r + lane_index() / 4; }
  static EAVES_DEVICE int column_of(int c) { return lane_index() % 4 * Run + step_to(c); }
  /// The same, from the lane's first column.
  static constexpr int step_to(int c) { return c / Run * 4 * Run + c % Run; }

  EAVES_DEVICE float& operator()(int r, int c) { return scores_[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  EAVES_DEVICE void take_rows(const T* staged) {
    constexpr int kPitch = PaddedLines<Shape::kDepth>::kPitch;
    staged += (first_row() + lane_index() % 16) * kPitch + lane_index() / 16 * 8;
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
#pragma unroll
      for (int step = 0; step < Shape::kDepth / 16; ++step) {
        a_[slab][step] = load_matrices<false>(staged + 16 * (slab * kPitch + step));
      }
    }
  }

 protected:
  std::array<uint32_t, 4> a_[Shape::kSlabs][Shape::kDepth / 16];
  std::array<std::array<float, 4>, kScoreTileColumns / 8> scores_[Shape::kSlabs];
};

/// Carries a warp's results through shared memory, so that its stores are whole lines.
template <class Tile>
class TileWriter {
  using T = typename Tile::Element;
  using Shape = typename Tile::Shape;
  /// Results are gathered into spans of so many columns before they are written.
  static constexpr int kSpan = (Shape::kDepth <= 128 ? 2 : 1) * kScoreTileColumns;
  /// The runs that a warp stores together meet in no bank.
  static constexpr int kPitch = kSpan + 4 * Tile::kRun;

 public:
  static constexpr int kElements = Shape::kRows * kPitch;

  EAVES_DEVICE TileWriter(const MatmulSoftmax& args, const Band& band, T* staged)
      : args_(args),
        staged_(staged),
        out_(static_cast<T*>(args.problem.out) + band.out_offset() +
             Tile::first_row() * args.problem.out_stride[0]),
        rows_(band.rows() - Tile::first_row()),
        columns_(band.columns()) {}

  /// Takes result(r, c) for each of the lane's scores in these rows.
  template <class Result>
  EAVES_DEVICE void put(int first_column, LaneRows rows, Result result) const {
#pragma unroll
    for (int c = 0; c < Tile::kColumns; c += Tile::kRun) {
#pragma unroll
      for (int r = rows.begin; r < rows.end; ++r) {
        Values<float, Tile::kRun> run;
#pragma unroll
        for (int i = 0; i < Tile::kRun; ++i) run[i] = result(r, c + i);
        store(staged_ + Tile::row_of(r) * kPitch + (first_column & (kSpan - kScoreTileColumns)) +
                  Tile::column_of(c),
              narrow<T>(run));
      }
    }
  }

  /// Writes the span that the tile at `tile_column` ends, if it ends one.
  EAVES_DEVICE void flush(int tile_column) const {
    const int end = tile_column + kScoreTileColumns;
    if ((end & (kSpan - 1)) != 0 && end < columns_) return;
    const int first_column = tile_column & -kSpan;
    const int columns = std::min(columns_ - first_column, int{kSpan});
    const int64_t row_stride = args_.problem.out_stride[0];
    const T* staged = staged_ + Tile::first_row() * kPitch;
    __syncwarp();
    if (args_.out_in_packs && columns % kLanes<T> == 0) {
      constexpr int kPacks = kSpan / kLanes<T>;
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
        for (int column = 0; column < kSpan; column += kWarp) {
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

/// A lane's elements of a mask, read a tile ahead so that the wait hides behind the exponentials.
template <class Tile>
class MaskTile {
  using T = typename Tile::Element;
  static constexpr int kRun = Tile::kRun;
  /// Enough for a run of the widest type.
  using Words = std::array<uint32_t, kRun>;

 public:
  EAVES_DEVICE MaskTile(const MatmulSoftmax& args, const Band& band) : args_(args), columns_(band.columns()) {
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) offsets_[r] = band.mask_offset(Tile::row_of(r));
  }

  EAVES_DEVICE void read(LaneRows rows, int first_column) {
    const int64_t stride = args_.problem.scoring.mask_column_stride;
    const int own = first_column + Tile::column_of(0);
    switch_mask<T>(args_.problem.scoring.mask.type, [&]<class Mask>(std::type_identity<Mask>) {
      const auto read_runs = [&](auto read_run) {
        for_each_run(rows, [&](int r, int c, Words& words) {
          const Mask* row = static_cast<const Mask*>(args_.problem.scoring.mask.data) + offsets_[r];
          const Pack<Mask, kRun> run = read_run(row, own + Tile::step_to(c));
          // Spare words that kept their values would hold registers, and copies would wait for the load.
          words = {};
#pragma unroll
          for (int w = 0; w < run.kWords; ++w) words[w] = run.word[w];
        });
      };
      if constexpr (kRun == kLanes<T>) {
        // Such a tile is given only a mask in packs. Those past the last stand for it.
        read_runs([&](const Mask* row, int column) {
          return load<Mask, kRun>(row + std::min(column, columns_ - kRun));
        });
      } else if (args_.mask_in_pairs && first_column + kScoreTileColumns <= columns_) {
        read_runs([&](const Mask* row, int column) { return load<Mask, kRun>(row + column); });
      } else {
        read_runs([&](const Mask* row, int column) {
          return load_some<Mask, kRun>(row + column * stride, 0, columns_ - column, stride);
        });
      }
    });
  }

  /// Turns products into scores.
  EAVES_DEVICE void apply(Tile& tile, LaneRows rows, float scale) {
    switch_mask<T>(args_.problem.scoring.mask.type, [&]<class Mask>(std::type_identity<Mask>) {
      for_each_run(rows, [&](int r, int c, const Words& words) {
        Pack<Mask, kRun> run;
#pragma unroll
        for (int w = 0; w < run.kWords; ++w) run.word[w] = words[w];
#pragma unroll
        for (int i = 0; i < kRun; ++i) tile(r, c + i) = masked(tile(r, c + i) * scale, run, i);
      });
    });
  }

 private:
  template <class Visit>
  EAVES_DEVICE void for_each_run(LaneRows rows, Visit visit) {
#pragma unroll
    for (int r = rows.begin; r < rows.end; ++r) {
#pragma unroll
      for (int c = 0; c < Tile::kColumns; c += kRun) visit(r, c, words_[r][c / kRun]);
    }
  }

  const MatmulSoftmax& args_;
  int columns_;
  int64_t offsets_[Tile::kRows];
  Words words_[Tile::kRows][Tile::kColumns / kRun];
};

}  // namespace eaves::cuda
