#pragma once

// matmul_softmax on the tensor cores, in two passes. The products are those of warp.cuh or warpgroup.cu.

#include "cuda/matmul_softmax/tiles.cuh"
#include "cuda/matmul_softmax/weights.cuh"

namespace eaves::cuda {

/// The largest of the threads' values.
template <int Warps>
EAVES_DEVICE int block_max(int value) {
  __shared__ int of_warp[Warps];
  of_warp[threadIdx.x / kWarp] = reduce_lanes(value, [](int a, int b) { return std::max(a, b); });
  __syncthreads();
#pragma unroll
  for (const int other : of_warp) value = std::max(value, other);
  // The shuffle shows the compiler that loops up to it do not diverge.
  return __shfl_sync(kWholeWarp, value, 0);
}

template <class Tile, bool Masked>
__global__ void __launch_bounds__(Tile::Shape::kThreads, Tile::Shape::kBlocksPerMultiprocessor)
    matmul_softmax_tensor(const __grid_constant__ MatmulSoftmax args) {
  using T = typename Tile::Element;
  using Shape = typename Tile::Shape;
  using Row = RowWeights<Masked>;
  constexpr LaneRows kAllRows{0, Tile::kRows};
  const MatmulSoftmaxProblem& problem = args.problem;
  const Band band(args);
  const auto depth = static_cast<int>(problem.k);
  const float scale = Masked ? static_cast<float>(problem.scoring.scale) : args.scale.base_four;
  const T* b = static_cast<const T*>(problem.b) + band.b_offset();
  T* stages = Tile::stages();
  const TileWriter<Tile> writer(args, band, stages + Shape::kStages * Tile::kStageElements);
  begin_kernel();

  stage_patch<Shape, Shape::kRows, Shape::kDepth>(
      stages + Tile::kStageElements,
      Patch<T>{static_cast<const T*>(problem.a) + band.a_offset(), band.rows(), depth, problem.a_stride[0],
               problem.a_stride[1], args.a_in_packs});
  int visible[Tile::kRows];
  int least_visible = band.columns();
  int most_visible = 0;
#pragma unroll
  for (int r = 0; r < Tile::kRows; ++r) {
    visible[r] = band.visible(Tile::row_of(r));
    least_visible = std::min(least_visible, visible[r]);
    most_visible = std::max(most_visible, visible[r]);
  }
  // A pass covers the tiles in which some row sees something.
  const int pass_end = round_up(block_max<Shape::kWarps>(most_visible), kScoreTileColumns);

  // The passes are one stream of tiles, whose positions from pass_end on are those that are written.
  const int first = args.measures ? 0 : pass_end;
  const int last = args.writes ? 2 * pass_end : pass_end;
  const auto fetch = [&](int position, int stage) {
    if (position < last) {
      const int column = position < pass_end ? position : position - pass_end;
      Tile::stage_columns(args, stages + stage * Tile::kStageElements, b + column * problem.b_stride[1],
                          band.columns() - column);
    }
    commit_copies();
  };
  fetch(first, 0);
  wait_copies();
  __syncthreads();
  Tile tile;
  tile.take_rows(stages + Tile::kStageElements);
  __syncthreads();
#pragma unroll
  for (int stage = 1; stage < Shape::kStages - 1; ++stage) fetch(first + stage * kScoreTileColumns, stage);

  MaskTile<Tile> mask(args, band);
  if constexpr (Masked) mask.read(kAllRows, 0);
  int stage = 0;
  const auto next_tile = [&](int position, [[maybe_unused]] int column, auto use) {
    wait_copies<Shape::kStages - 2>();
    Tile::publish();
    __syncthreads();
    const int freed = (stage == 0 ? Shape::kStages : stage) - 1;
    const T* staged = stages + stage * Tile::kStageElements;
    stage = stage == Shape::kStages - 1 ? 0 : stage + 1;
    tile.template multiply<Masked>(
        args, staged, [&] { fetch(position + (Shape::kStages - 1) * kScoreTileColumns, freed); },
        [&](LaneRows ready) {
          if constexpr (Masked) {
            mask.apply(tile, ready, scale);
            mask.read(ready, column + kScoreTileColumns < pass_end ? column + kScoreTileColumns : 0);
          }
          use(ready);
        });
  };
  const auto seen = [&](int column, int r, int c) {
    return Tile::step_to(c) < visible[r] - column - Tile::column_of(0);
  };

  Row rows[Tile::kRows];
  if (!args.measures) {
    const auto restored = band.restore<float, Tile::kRows>(Tile::row_of(0), 8, 4, Row::join);
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) rows[r] = {restored[r].peak, restored[r].total};
  }
#pragma unroll 1
  for (int column = first; column < pass_end; column += kScoreTileColumns) {
    float totals[Tile::kRows];
    next_tile(column, column, [&](LaneRows ready) {
#pragma unroll
      for (int c = 0; c < Tile::kColumns; ++c) {
#pragma unroll
        for (int r = ready.begin; r < ready.end; ++r) {
          const float weight = Row::quick_weight(tile(r, c), args.scale, rows[r].shift);
          totals[r] = c == 0 ? weight : totals[r] + weight;
        }
      }
    });
    bool quick = column + kScoreTileColumns <= least_visible;
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) quick &= rows[r].keeps(totals[r]);
    if (!quick) {
#pragma unroll
      for (int r = 0; r < Tile::kRows; ++r) {
        float peak = rows[r].shift;
#pragma unroll
        for (int c = 0; c < Tile::kColumns; ++c) {
          if (seen(column, r, c)) peak = max_or_nan(peak, Row::score(tile(r, c), scale));
        }
        rows[r] = rows[r].under(peak);
        totals[r] = 0;
#pragma unroll
        for (int c = 0; c < Tile::kColumns; ++c) {
          totals[r] += Row::careful_weight(tile(r, c), scale, shift_for(peak), seen(column, r, c));
        }
      }
    }
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) rows[r].total += totals[r];
  }

  float folded[Tile::kRows];
  float inverse[Tile::kRows];
  int quick_columns = least_visible;
#pragma unroll
  for (int r = 0; r < Tile::kRows; ++r) {
    rows[r] = rows[r].under(reduce_lanes(rows[r].shift, Max{}, 4));
    rows[r].total = reduce_lanes(rows[r].total, Plus{}, 4);
    const Partial<float> partial{rows[r].shift, rows[r].total};
    if (!args.writes && lane_index() % 4 == 0) band.save(Tile::row_of(r), partial);
    inverse[r] = partial.inverse();
    folded[r] = rows[r].folded_shift();
    if (!(std::abs(folded[r]) < Row::kLargestFolded)) quick_columns = 0;
  }
  if (!args.writes) return;

#pragma unroll 1
  for (int column = 0; column < pass_end; column += kScoreTileColumns) {
    next_tile(pass_end + column, column, [&](LaneRows ready) {
      writer.put(column, ready,
                 [&](int r, int c) { return Row::quick_weight(tile(r, c), args.scale, folded[r]); });
    });
    if (column + kScoreTileColumns > quick_columns) {
      writer.put(column, kAllRows, [&](int r, int c) {
        return Row::careful_weight(tile(r, c), scale, shift_for(rows[r].shift), seen(column, r, c)) *
               inverse[r];
      });
    }
    writer.flush(column);
  }
#pragma unroll 1
  for (int column = pass_end; column < band.columns(); column += kScoreTileColumns) {
    // Zeros, or NaN throughout a row that has one.
    writer.put(column, kAllRows, [&](int r, int /*c*/) { return 0 * inverse[r]; });
    writer.flush(column);
  }
}

template <class Tile, bool Masked>
BandKernel band_kernel_of() {
  using Shape = typename Tile::Shape;
  // The stages of b, then the warps' results. At the start a lies over all but the first stage.
  const int elements = std::max(Shape::kStages * Tile::kStageElements + TileWriter<Tile>::kElements,
                                Tile::kStageElements + Shape::kRows * PaddedLines<Shape::kDepth>::kPitch);
  return {matmul_softmax_tensor<Tile, Masked>, Shape::kRows, Shape::kThreads,
          Tile::kSlackBytes + elements * kWidth<typename Tile::Element>};
}

}  // namespace eaves::cuda
