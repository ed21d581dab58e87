#pragma once

// The map kernel for any layout and any types. A block copies its tile of every input to shared memory, as
// bytes and in the input's own order. Each thread then gathers the elements of an aligned pack of the output.

#include "cuda/device/stage.cuh"
#include "cuda/engine/map/op.cuh"

namespace eaves::cuda {

template <class Op>
struct TiledMap : MapArgs<Op> {
  Extent extent[Op::kInputs];
  MapTile tile;
  SmallIndexer<TilePlan::kColumn + 1> tiles;
};

/// Starts to copy so many rows and columns from `first` on. Returns where that element will lie.
EAVES_DEVICE int stage_tile(const StagedInput& staged, const std::byte* first, const Extent& extent, int rows,
                            int columns) {
  const bool by_rows = staged.runs == StagedInput::Runs::rows;
  const bool by_columns = staged.runs == StagedInput::Runs::columns;
  const int runs = by_rows ? rows : by_columns ? columns : 1;
  const int pitch = by_rows ? staged.row_step : staged.column_step;
  const int down = by_rows ? 0 : (rows - 1) * staged.row_step;
  const int across = by_columns ? 0 : (columns - 1) * staged.column_step;
  const int low = std::min(down, 0) + std::min(across, 0);
  const int bytes = std::abs(down) + std::abs(across) + staged.width;
  const int origin = staged.origin + misalignment(first);
#pragma unroll 1
  for (int i = thread_index(); i < runs * staged.packs.value(); i += block_threads()) {
    const auto [run, pack] = staged.packs.divide(i);
    const std::byte* start = first + low + static_cast<uint32_t>(run) * staged.run_stride;
    const int at = pack * kPackBytes - misalignment(start);
    if (at >= bytes) continue;
    std::byte* to = dynamic_shared() + packs_traded(origin + low + run * pitch + at, staged.swizzle_shift);
    const auto address = reinterpret_cast<std::uintptr_t>(start + at);
    if (address >= extent.begin && address + kPackBytes <= extent.end) {
      copy_async(to, start + at);
      continue;
    }
#pragma unroll 1
    for (int b = std::max(at, 0); b < std::min(at + kPackBytes, bytes); ++b) to[b - at] = start[b];
  }
  return origin;
}

/// The elements of one pack of the output, within its tile.
struct TilePack {
  int row;
  int column;
  int count;
  /// A bit for each element that ends a row, if the pack goes on into the next.
  uint32_t row_ends;
};

/// Reads `Count` elements of an input, up to `Lanes` at a time. address_of(i) is where element i lies.
template <class Op, int Count, int Lanes, std::size_t N, class AddressOf>
EAVES_DEVICE void read_staged(int input, DType type, std::array<typename Op::C, N>& values,
                              AddressOf address_of) {
  switch_type<Op, N>(Op::kOutputs + input, type, [&]<class T>(std::type_identity<T>) {
    constexpr int kPiece = std::min(Lanes, kLanes<T>);
#pragma unroll
    for (int i = 0; i < Count; i += kPiece) {
      const auto* from = reinterpret_cast<const T*>(dynamic_shared() + address_of(i));
      const auto piece = widen_number<typename Op::C>(load<T, kPiece>(from));
#pragma unroll
      for (int j = 0; j < kPiece; ++j) values[i + j] = piece[j];
    }
  });
}

/// One input's elements for a pack. `origin` is where the tile's first lies.
template <int N, class Op>
EAVES_DEVICE auto gather(const Op& op, int input, DType type, const StagedInput& staged, int origin,
                         const TilePack& pack) {
  using enum StagedInput::Access;
  Values<typename Op::C, N> values{op.absent(input)};
  const int start = origin + pack.row * staged.row_step + pack.column * staged.column_step;
  const auto address = [&](int i) {
    return packs_traded(start + i * staged.column_step, staged.swizzle_shift);
  };
  if (staged.access <= broadcast) {
    if (!Op::kConverts || staged.access == broadcast) read_staged<Op, 1, 1>(input, type, values, address);
#pragma unroll
    for (int i = 1; i < N; ++i) values[i] = values[0];
  } else if (staged.access == contiguous && pack.count == N && (start & staged.pack_mask) == 0) {
    read_staged<Op, N, N>(input, type, values, address);
  } else {
    int at[N] = {start};
    if (staged.access != wrapping && pack.count == N) {
#pragma unroll
      for (int i = 1; i < N; ++i) at[i] = start + i * staged.column_step;
    } else {
      // Past its end a short pack stands still.
#pragma unroll
      for (int i = 1; i < N; ++i) {
        const int step = (pack.row_ends >> (i - 1) & 1) != 0 ? staged.next_row : staged.column_step;
        at[i] = at[i - 1] + (i < pack.count ? step : 0);
      }
    }
    if (staged.swizzle_shift != Scatter::kNoSwizzle) {
#pragma unroll
      for (int& place : at) place = packs_traded(place, staged.swizzle_shift);
    }
    read_staged<Op, N, 1>(input, type, values, [&](int i) { return at[i]; });
  }
  return values;
}

/// On Blackwell, f64 would spill in the registers that so many blocks leave.
template <class Op, int N>
__global__ void __launch_bounds__(kMaxTileThreads,
                                  kResidentTiles -
                                      (kWidth<typename Op::C> == 8 && kArchitecture > kHopper ? 1 : 0))
    map_tiled(const __grid_constant__ TiledMap<Op> args) {
  using C = Op::C;
  const MapTile& tile = args.tile;
  const auto at = args.tiles(static_cast<int>(block_index()));
  const int rows = at_most(tile.all_rows - at[TilePlan::kRow], tile.rows);
  // The columns that exist, from the tile's first.
  const int before = at[TilePlan::kColumn] == 0 ? 0 : tile.halo;
  const auto end = static_cast<int>(std::min<int64_t>(tile.all_columns - at[TilePlan::kColumn], tile.columns));
  begin_kernel();
  Op op = args.op;
  op.prepare();
  if (op.idle() || before + end <= 0) return;

  int origin[Op::kInputs] = {};
#pragma unroll
  for (int i = 0; i < Op::kInputs; ++i) {
    if (args.in[i].data == nullptr) continue;
    const StagedInput& staged = tile.in[i];
    const std::byte* first = static_cast<const std::byte*>(args.in[i].data) +
                             at[MapArrays::kIn + i] * staged.width - before * staged.column_stride;
    origin[i] = stage_tile(staged, first, args.extent[i], rows, before + end) + before * staged.column_step;
  }
  commit_copies();
  admit_next_kernel();
  finish_staging();

  const int line_end = tile.flat ? rows * end : end;
  const uint32_t first_element = tile.out_lead + static_cast<uint32_t>(at[MapArrays::kOut]);
#pragma unroll 1
  for (int item = thread_index(); item < (tile.flat ? 1 : rows) * tile.packs.value(); item += block_threads()) {
    const auto [line, place] = tile.packs.divide(item);
    const uint32_t line_element = first_element + line * static_cast<uint32_t>(tile.out_row_stride[0]);
    const int start = place * N - static_cast<int>(line_element & tile.sector_mask);
    const int first = std::max(start, -before);
    TilePack pack{line, first, std::min(start + N, line_end) - first, 0};
    if (pack.count <= 0) continue;
    if (tile.flat) {
      const auto [row, column] = tile.period.divide(first);
      pack.row = row;
      pack.column = column;
      if (end - column < N) pack.row_ends = tile.row_ends << (end - 1 - column);
    }

    Values<C, N> in[Op::kInputs];
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i)
      in[i] = gather<N>(op, i, args.in[i].type, tile.in[i], origin[i], pack);
    const auto out = evaluate(op, in);
#pragma unroll
    for (int i = 0; i < Op::kOutputs; ++i) {
      const int64_t offset = at[MapArrays::kOut + i] + line * tile.out_row_stride[i] + first;
      switch_type<Op, N>(i, args.out[i].type, [&]<class T>(std::type_identity<T>) {
        if constexpr (N <= kLanes<T> && !std::is_integral_v<T>) {
          T* to = static_cast<T*>(args.out[i].data) + offset;
          const bool whole = pack.count == N && (i == 0 || misalignment(to, N * kWidth<T>) == 0);
          whole ? store(to, narrow<T>(out[i])) : store_some(to, narrow<T>(out[i]), 0, pack.count);
        }
      });
    }
  }
}

template <class Op>
void launch_tiled(const Op& op, const MapArrays& arrays, const TilePlan& plan, const Queue& queue) {
  TiledMap<Op> args{{op, arrays}, {}, plan.tile, SmallIndexer<TilePlan::kColumn + 1>(plan.tiles)};
  for (int i = 0; i < Op::kInputs; ++i)
    args.extent[i] = extent_of(arrays.in[i].data, plan.tile.in[i].width, arrays.axes, MapArrays::kIn + i);
  constexpr int N = kLanes<typename Op::C>;
  constexpr int kMost = N == kLanes<float> ? 2 * N : N;
  launch(plan.lanes == N ? map_tiled<Op, N> : map_tiled<Op, kMost>, plan.grid, queue, args);
}

}  // namespace eaves::cuda
