#pragma once

// matmul_softmax on the tensor cores, in two passes.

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
  return value;
}

template <class T, class Shape, bool Masked>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerMultiprocessor)
    matmul_softmax_tensor(const __grid_constant__ MatmulSoftmax args) {
  using Tile = ScoreTile<T, Shape>;
  using Row = RowWeights<Masked>;
  constexpr int kDepth = Shape::kDepth;
  const MatmulSoftmaxProblem& problem = args.problem;
  const Band band(args);
  const auto depth = static_cast<int>(problem.k);
  const float scale = Masked ? static_cast<float>(problem.scoring.scale) : args.scale.base_four;
  const T* b = static_cast<const T*>(problem.b) + band.b_offset();
  auto* stages = reinterpret_cast<T*>(dynamic_shared());
  const TileWriter<T, Shape> writer(args, band, stages + Shape::kStages * Shape::kStageElements);
  begin_kernel();

  stage_patch<Shape, Shape::kRows, kDepth>(
      stages + Shape::kStageElements,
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

  MaskTile<T, Shape> mask(args, band);
  int stage = 0;
  // `use` follows the product with no branch between, so that the compiler can interleave the two.
  const auto next_tile = [&](int position, [[maybe_unused]] int column, auto use) {
    if constexpr (Masked) mask.read(column);
    wait_copies<Shape::kStages - 2>();
    __syncthreads();
    fetch(position + (Shape::kStages - 1) * kScoreTileColumns, (stage == 0 ? Shape::kStages : stage) - 1);
    const T* staged = stages + stage * Shape::kStageElements;
    stage = stage == Shape::kStages - 1 ? 0 : stage + 1;
    if (args.b_by_columns) {
      tile.template multiply<true>(staged);
      if constexpr (!Masked) use();
    } else {
      tile.template multiply<false>(staged);
      if constexpr (!Masked) use();
    }
    if constexpr (Masked) {
      mask.apply(tile, scale);
      use();
    }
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
    next_tile(column, column, [&] {
#pragma unroll
      for (int c = 0; c < Tile::kColumns; ++c) {
#pragma unroll
        for (int r = 0; r < Tile::kRows; ++r) {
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
    next_tile(pass_end + column, column, [&] {
      writer.put(column, [&](int r, int c) { return Row::quick_weight(tile(r, c), args.scale, folded[r]); });
    });
    if (column + kScoreTileColumns > quick_columns) {
      writer.put(column, [&](int r, int c) {
        return Row::careful_weight(tile(r, c), scale, shift_for(rows[r].shift), seen(column, r, c)) *
               inverse[r];
      });
    }
    writer.flush(column);
  }
#pragma unroll 1
  for (int column = pass_end; column < band.columns(); column += kScoreTileColumns) {
    // Zeros, or NaN throughout a row that has one.
    writer.put(column, [&](int r, int /*c*/) { return 0 * inverse[r]; });
    writer.flush(column);
  }
}

template <class T, class Shape, bool Masked>
BandKernel band_kernel_of() {
  return {matmul_softmax_tensor<T, Shape, Masked>, Shape::kRows, Shape::kThreads,
          Shape::kSharedElements * kWidth<T>};
}

template <class T>
BandKernel tensor_band_kernel(const MatmulSoftmaxProblem& problem, const DeviceInfo& device) {
  // Tuned on an H100.
  if (problem.scoring.mask.data != nullptr) {
    if (problem.k <= 64) return band_kernel_of<T, TensorShape<64, 1, 4, 3, 3>, true>();
    if (problem.k <= 128) return band_kernel_of<T, TensorShape<128, 1, 4, 2, 3>, true>();
    return band_kernel_of<T, TensorShape<256, 1, 4, 2, 2>, true>();
  }
  if (problem.k <= 64) return band_kernel_of<T, TensorShape<64, 2, 4, 3, 3>, false>();
  if (problem.k <= 128) return band_kernel_of<T, TensorShape<128, 2, 4, 2, 2>, false>();
  const BandKernel tall = band_kernel_of<T, TensorShape<256, 2, 4, 2, 2>, false>();
  if (tall.shared_bytes <= device.max_shared_bytes) return tall;
  return band_kernel_of<T, TensorShape<256, 1, 4, 2, 2>, false>();
}

}  // namespace eaves::cuda
