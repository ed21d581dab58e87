#pragma once

// matmul_softmax on the tensor cores. Each warp keeps its rows of a in registers, and the block streams
// tiles of b through shared memory.

#include "cuda/device/mma.cuh"
#include "cuda/matmul_softmax.cuh"

namespace eaves::cuda {

/// k is padded to `Depth`. A warp holds `Slabs` of 16 rows.
template <int Depth, int Slabs, int Warps, int Stages, int Blocks>
struct TensorShape {
  static constexpr int kDepth = Depth;
  static constexpr int kSlabs = Slabs;
  static constexpr int kWarps = Warps;
  static constexpr int kStages = Stages;
  static constexpr int kBlocksPerMultiprocessor = Blocks;
  static constexpr int kThreads = Warps * kWarp;
  static constexpr int kWarpRows = 16 * Slabs;
  static constexpr int kRows = Warps * kWarpRows;

  /// Rows in shared memory are one pack longer than their data, so that eight of them meet in no bank.
  static constexpr int pitch(int columns) { return columns + kLanes<f16>; }
  static constexpr int kStageElements = Depth * pitch(kScoreTileColumns);
  /// The stages of b, then the warps' results. At the start a lies over all but the first stage.
  static constexpr int kSharedElements = std::max(Stages * kStageElements + kRows * pitch(kScoreTileColumns),
                                                  kStageElements + kRows * pitch(Depth));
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
  staged += first_row * Shape::pitch(Columns) + column;
  const T* from = patch.data + first_row * patch.row_stride;
  if (patch.in_packs) {
    from += column;
#pragma unroll
    for (int row = 0; row < Rows; row += kRowStep, from += kRowStep * patch.row_stride) {
      copy_async_padded(staged + row * Shape::pitch(Columns), from,
                        first_row + row < patch.rows ? count * kWidth<T> : 0);
    }
    return;
  }
  from += column * patch.column_stride;
#pragma unroll 1
  for (int row = 0; row < Rows; row += kRowStep, from += kRowStep * patch.row_stride) {
    store(staged + row * Shape::pitch(Columns),
          load_some(from, 0, first_row + row < patch.rows ? count : 0, patch.column_stride));
  }
}

/// A warp's scores against one tile of b. A lane holds kColumns scores of each of its kRows.
template <class T, class Shape>
class ScoreTile {
 public:
  static constexpr int kRows = 2 * Shape::kSlabs;
  static constexpr int kColumns = kScoreTileColumns / 4;
  static constexpr int kPitch = Shape::pitch(kScoreTileColumns);

  static EAVES_DEVICE int lane() { return static_cast<int>(threadIdx.x % kWarp); }
  static EAVES_DEVICE int first_row() { return static_cast<int>(threadIdx.x / kWarp) * Shape::kWarpRows; }
  /// Where a lane's score (r, c) lies in the band and in the tile.
  static EAVES_DEVICE int row_of(int r) { return first_row() + 8 * r + lane() / 4; }
  static EAVES_DEVICE int column_of(int c) { return c / 2 * 8 + c % 2 + lane() % 4 * 2; }

  EAVES_DEVICE float& operator()(int r, int c) { return scores_[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  EAVES_DEVICE void take_rows(const T* staged) {
    constexpr int kRowPitch = Shape::pitch(Shape::kDepth);
    staged += (first_row() + lane() % 16) * kRowPitch + lane() / 16 * 8;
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
    staged += lane() % 8 * (ByColumns ? kColumnStride : kDepthStride) + lane() / 8 % 2 * 8 * kDepthStride +
              lane() / 16 * 8 * kColumnStride;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int group = 0; group < kGroups; group += 2) {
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

 public:
  EAVES_DEVICE TileWriter(const MatmulSoftmax& args, const Band& band, T* staged)
      : args_(args),
        staged_(staged),
        out_(static_cast<T*>(args.problem.out) + band.out_offset() +
             Tile::first_row() * args.problem.out_stride[0]),
        rows_(band.rows() - Tile::first_row()) {}

  /// Results c and c + 1 of row r.
  EAVES_DEVICE void put(int r, int c, float low, float high) const {
    store(staged_ + Tile::row_of(r) * Tile::kPitch + Tile::column_of(c),
          narrow<T>(Values<float, 2>{low, high}));
  }

  EAVES_DEVICE void flush(int first_column, int columns) const {
    const int64_t row_stride = args_.problem.out_stride[0];
    const T* staged = staged_ + Tile::first_row() * Tile::kPitch;
    __syncwarp();
    if (args_.out_in_packs && (columns >= kScoreTileColumns || columns % kLanes<T> == 0)) {
      const int first_row = Tile::lane() / 8;
      const int column = Tile::lane() % 8 * kLanes<T>;
      const int rows = column < columns ? rows_ - first_row : 0;
      T* to = out_ + first_row * row_stride + first_column + column;
#pragma unroll
      for (int row = 0; row < Shape::kWarpRows; row += 4, to += 4 * row_stride) {
        const Pack<T> pack = load(staged + (first_row + row) * Tile::kPitch + column);
        if (row < rows) store(to, pack);
      }
    } else {
      const int64_t column_stride = args_.problem.out_stride[1];
      T* to = out_ + (first_column + Tile::lane()) * column_stride;
      staged += Tile::lane();
#pragma unroll 4
      for (int row = 0; row < std::min(rows_, int{Shape::kWarpRows}); ++row, to += row_stride) {
        if (Tile::lane() < columns) *to = staged[row * Tile::kPitch];
        if (Tile::lane() + kWarp < columns) to[kWarp * column_stride] = staged[row * Tile::kPitch + kWarp];
      }
    }
    __syncwarp();
  }

 private:
  const MatmulSoftmax& args_;
  T* staged_;
  T* out_;
  int rows_;
};

/// Without a mask the scores are kept in base two. A mask may hold numbers that would overflow there.
template <bool Masked>
struct Exponent {
  static constexpr double kUnit = Masked ? 1 : std::numbers::log2e;

  static EAVES_DEVICE float of(float x) { return Masked ? fast_exp(x) : fast_exp2(x); }
  static EAVES_DEVICE float total_under(const Partial<float>& partial, float peak) {
    return partial.total * of(partial.peak - shift_for(peak));
  }
  EAVES_DEVICE Partial<float> operator()(const Partial<float>& a, const Partial<float>& b) const {
    const float peak = max_or_nan(a.peak, b.peak);
    return {peak, total_under(a, peak) + total_under(b, peak)};
  }
};

/// How many of the band's columns each of a lane's rows sees.
template <class Shape>
struct Visible {
  int of_row[2 * Shape::kSlabs];
  int least = std::numeric_limits<int>::max();
  int most = 0;
};

/// Turns a tile's products into scores.
template <bool Masked, class T, class Shape>
EAVES_DEVICE void score_tile(ScoreTile<T, Shape>& tile, const Scoring& scoring, const Band& band, float scale,
                             const Visible<Shape>& visible, int first_column) {
  using Tile = ScoreTile<T, Shape>;
  const auto update = [&](auto score) {
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) {
      const int end = visible.of_row[r] - first_column - Tile::column_of(0);
#pragma unroll
      for (int c = 0; c < Tile::kColumns; ++c) {
        const int column = c / 2 * 8 + c % 2;
        tile(r, c) = score(tile(r, c), r, column, column < end);
      }
    }
  };
  if constexpr (Masked) {
    const auto apply = [&]<class Mask>(const Mask* mask) {
      mask += first_column + Tile::column_of(0);
      update([&](float product, int r, int column, bool seen) {
        const Mask* term = mask + band.mask_offset(Tile::row_of(r)) + column;
        return masked_score(product, scale, seen ? mask_term<float>(term) : -kInfinity<float>);
      });
    };
    if (scoring.mask.type == DType::boolean) return apply(static_cast<const bool*>(scoring.mask.data));
    if (scoring.mask.type == DType::f32) return apply(static_cast<const float*>(scoring.mask.data));
    apply(static_cast<const T*>(scoring.mask.data));
  } else {
    update([&](float product, int, int, bool) { return rounded_product(product, scale); });
    if (first_column + kScoreTileColumns <= visible.least) return;
    update([](float score, int, int, bool seen) { return seen ? score : -kInfinity<float>; });
  }
}

/// The largest of the threads' values.
template <int Warps>
EAVES_DEVICE int block_max(int value) {
  __shared__ int of_warp[Warps];
  of_warp[threadIdx.x / kWarp] = reduce_lanes(value, [](int a, int b) { return std::max(a, b); });
  __syncthreads();
#pragma unroll
  for (const int other : of_warp) value = std::max(value, other);
  return value;
}

template <class T, class Shape, bool Masked>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerMultiprocessor)
    matmul_softmax_tensor(const __grid_constant__ MatmulSoftmax args) {
  using Tile = ScoreTile<T, Shape>;
  using Exp = Exponent<Masked>;
  constexpr int kDepth = Shape::kDepth;
  const MatmulSoftmaxProblem& problem = args.problem;
  const Band band(args, Shape::kRows);
  const auto depth = static_cast<int>(problem.k);
  const auto scale = static_cast<float>(problem.scoring.scale * Exp::kUnit);
  const T* b = static_cast<const T*>(problem.b) + band.b_offset();
  auto* stages = reinterpret_cast<T*>(dynamic_shared());
  const TileWriter<T, Shape> writer(args, band, stages + Shape::kStages * Shape::kStageElements);
  begin_kernel();

  stage_patch<Shape, Shape::kRows, kDepth>(
      stages + Shape::kStageElements,
      Patch<T>{static_cast<const T*>(problem.a) + band.a_offset(), band.rows(), depth, problem.a_stride[0],
               problem.a_stride[1], args.a_in_packs});
  Visible<Shape> visible;
#pragma unroll
  for (int r = 0; r < Tile::kRows; ++r) {
    visible.of_row[r] = band.visible(Tile::row_of(r));
    visible.least = std::min(visible.least, visible.of_row[r]);
    visible.most = std::max(visible.most, visible.of_row[r]);
  }
  // A pass covers the tiles in which some row sees something.
  const int pass_end = round_up(block_max<Shape::kWarps>(visible.most), kScoreTileColumns);

  // The passes are one stream of tiles, whose positions from pass_end on are those that are written.
  const int first = args.measures ? 0 : pass_end;
  const int last = args.writes ? 2 * pass_end : pass_end;
  const auto fetch = [&](int position, int stage) {
    if (position < last) {
      const int column = position < pass_end ? position : position - pass_end;
      const int columns = band.columns() - column;
      const T* data = b + column * problem.b_stride[1];
      T* staged = stages + stage * Shape::kStageElements;
      if (args.b_by_columns) {
        stage_patch<Shape, kScoreTileColumns, kDepth>(
            staged, Patch<T>{data, columns, depth, problem.b_stride[1], problem.b_stride[0], args.b_in_packs});
      } else {
        stage_patch<Shape, kDepth, kScoreTileColumns>(
            staged, Patch<T>{data, depth, columns, problem.b_stride[0], problem.b_stride[1], args.b_in_packs});
      }
    }
    commit_copies();
  };
  fetch(first, 0);
  wait_copies();
  __syncthreads();
  Tile tile;
  tile.take_rows(stages + Shape::kStageElements);
  __syncthreads();
#pragma unroll
  for (int stage = 1; stage < Shape::kStages - 1; ++stage) fetch(first + stage * kScoreTileColumns, stage);

  int stage = 0;
  const auto next_scores = [&](int position, int column) {
    wait_copies<Shape::kStages - 2>();
    __syncthreads();
    fetch(position + (Shape::kStages - 1) * kScoreTileColumns, (stage == 0 ? Shape::kStages : stage) - 1);
    const T* staged = stages + stage * Shape::kStageElements;
    stage = stage == Shape::kStages - 1 ? 0 : stage + 1;
    if (args.b_by_columns) {
      tile.template multiply<true>(staged);
    } else {
      tile.template multiply<false>(staged);
    }
    score_tile<Masked>(tile, problem.scoring, band, scale, visible, column);
  };

  Partial<float> rows[Tile::kRows];
#pragma unroll
  for (int r = 0; r < Tile::kRows; ++r) {
    rows[r] =
        args.measures ? Partial<float>{-kInfinity<float>, 0} : band.restore<float>(Tile::row_of(r), 4, Exp{});
  }
#pragma unroll 1
  for (int column = first; column < pass_end; column += kScoreTileColumns) {
    next_scores(column, column);
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) {
      float peak = rows[r].peak;
#pragma unroll
      for (int c = 0; c < Tile::kColumns; ++c) peak = max_or_nan(peak, tile(r, c));
      float total = 0;
#pragma unroll
      for (int c = 0; c < Tile::kColumns; ++c) total += Exp::of(tile(r, c) - shift_for(peak));
      rows[r] = {peak, Exp::total_under(rows[r], peak) + total};
    }
  }

  float shift[Tile::kRows];
  float inverse[Tile::kRows];
#pragma unroll
  for (int r = 0; r < Tile::kRows; ++r) {
    const float peak = reduce_lanes(rows[r].peak, Max{}, 4);
    const Partial<float> row{peak, reduce_lanes(Exp::total_under(rows[r], peak), Plus{}, 4)};
    if (!args.writes && Tile::lane() % 4 == 0) band.save(Tile::row_of(r), row);
    shift[r] = shift_for(peak);
    inverse[r] = row.inverse();
  }
  if (!args.writes) return;

  const auto put_all = [&](auto weight) {
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) {
#pragma unroll
      for (int c = 0; c < Tile::kColumns; c += 2) {
        writer.put(r, c, weight(r, c) * inverse[r], weight(r, c + 1) * inverse[r]);
      }
    }
  };
#pragma unroll 1
  for (int column = 0; column < pass_end; column += kScoreTileColumns) {
    next_scores(pass_end + column, column);
    put_all([&](int r, int c) { return Exp::of(tile(r, c) - shift[r]); });
    writer.flush(column, band.columns() - column);
  }
  if (pass_end >= band.columns()) return;
  put_all([](int, int) { return 0.0F; });
#pragma unroll 1
  for (int column = pass_end; column < band.columns(); column += kScoreTileColumns) {
    writer.flush(column, band.columns() - column);
  }
}

template <class T, class Shape, bool Masked>
BandKernel band_kernel_of() {
  return {matmul_softmax_tensor<T, Shape, Masked>, Shape::kRows, Shape::kThreads,
          Shape::kSharedElements * kWidth<T>};
}

template <class T>
BandKernel tensor_band_kernel(const MatmulSoftmaxProblem& problem) {
  // Tuned on an H100.
  if (problem.scoring.mask.data != nullptr) {
    if (problem.k <= 64) return band_kernel_of<T, TensorShape<64, 1, 4, 3, 3>, true>();
    if (problem.k <= 128) return band_kernel_of<T, TensorShape<128, 1, 4, 3, 3>, true>();
    return band_kernel_of<T, TensorShape<256, 1, 4, 2, 2>, true>();
  }
  if (problem.k <= 64) return band_kernel_of<T, TensorShape<64, 2, 4, 3, 3>, false>();
  if (problem.k <= 128) return band_kernel_of<T, TensorShape<128, 2, 4, 3, 2>, false>();
  return band_kernel_of<T, TensorShape<256, 1, 4, 2, 2>, false>();
}

}  // namespace eaves::cuda
