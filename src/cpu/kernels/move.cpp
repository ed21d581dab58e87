// Strided copies and concatenation. A copy goes tile by tile, where a tile is a box of the loop nest that
// is long along the fastest axes of both arrays. If its runs are short on either side, it is gathered
// into one buffer, reordered into another and scattered, so that memory sees only long runs.

#include "problem/move.h"

#include <numeric>

#include "cpu/kernels/reorder.h"
#include "cpu/kernels/stream.h"
#include "cpu/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

constexpr int kOut = MoveProblem::kOut;
constexpr int kIn = MoveProblem::kIn;

/// Shared runs of this many bytes are copied where they lie.
constexpr int64_t kDirectRunBytes = 128;
/// Below this, planning a reordering costs more than it saves.
constexpr int64_t kStagedBytes = 1024;
/// Two tiles stay well inside a 256 KiB L2, and 16 bits hold an offset into one.
constexpr int64_t kTileBytes = 64 << 10;
/// From here on the output is unlikely to be found in cache by whatever reads it next.
constexpr int64_t kStreamingBytes = 8 << 20;

using PerAxis = std::array<int64_t, kMaxAxes>;
using Order = std::array<int, kMaxAxes>;

/// A copy with strides in bytes, where a short run that both arrays share has become the element.
struct Nest {
  Axes<2> axes;
  int64_t element;
  /// Each array's axes, slowest first.
  Order order[2];

  explicit Nest(const MoveProblem& problem) : axes(problem.axes), element(problem.width), order{} {
    if (axes.rank > 1 && axes.inner_stride(kOut) == 1 && axes.inner_stride(kIn) == 1 &&
        axes.inner_size() * element < kDirectRunBytes) {
      element *= axes.size[--axes.rank];
    }
    // A broadcast axis brings no new input, so it counts as the slowest.
    const auto pace = [&](int axis) {
      return static_cast<std::uint64_t>(std::abs(axes.stride[kIn][axis])) - 1;
    };
    for (int axis = 0; axis < axes.rank; ++axis) {
      for (auto& strides : axes.stride) strides[axis] *= problem.width;
      order[kOut][axis] = axis;
      int place = axis;
      for (; place > 0 && pace(order[kIn][place - 1]) < pace(axis); --place)
        order[kIn][place] = order[kIn][place - 1];
      order[kIn][place] = axis;
    }
  }

  [[nodiscard]] int fastest(int array) const { return order[array][axes.rank - 1]; }

  [[nodiscard]] int64_t bytes_of(const PerAxis& box) const {
    return std::accumulate(box.begin(), box.begin() + axes.rank, element, std::multiplies<>());
  }

  /// The strides of a dense buffer that holds a tile in the order of one array.
  [[nodiscard]] PerAxis dense_strides(const PerAxis& tile, int array) const {
    PerAxis strides{};
    int64_t stride = element;
    for (int place = axes.rank - 1; place >= 0; --place) {
      strides[order[array][place]] = stride;
      stride *= tile[order[array][place]];
    }
    return strides;
  }
};

/// The smallest tile with runs of about `run_bytes` in both arrays.
PerAxis tile_with_runs(const Nest& nest, int64_t run_bytes) {
  PerAxis tile;
  tile.fill(1);
  for (const Order& order : nest.order) {
    int64_t run = nest.element;
    for (int place = nest.axes.rank - 1; place >= 0 && run < run_bytes; --place) {
      const int axis = order[place];
      const int64_t wanted = divide_up(run_bytes, run);
      const int64_t length = 2 * nest.axes.size[axis] < 3 * wanted ? nest.axes.size[axis] : wanted;
      tile[axis] = std::max(tile[axis], length);
      if (length < nest.axes.size[axis]) break;
      run *= length;
    }
  }
  return tile;
}

PerAxis choose_tile(const Nest& nest, int64_t most_bytes) {
  PerAxis tile = tile_with_runs(nest, 16);
  for (int64_t run_bytes = 32; run_bytes <= most_bytes; run_bytes *= 2) {
    const PerAxis larger = tile_with_runs(nest, run_bytes);
    if (nest.bytes_of(larger) > most_bytes) break;
    tile = larger;
  }
  return tile;
}

void copy_box(const Nest& nest, const PerAxis& box, std::byte* to, const int64_t* to_strides,
              const std::byte* from, const int64_t* from_strides) {
  Axes<2> runs;
  for (int axis = 0; axis < nest.axes.rank; ++axis)
    add_axis(runs, box[axis], {to_strides[axis], from_strides[axis]});
  collapse(runs, kOut);
  int64_t bytes = nest.element;
  if (runs.inner_stride(kOut) == bytes && runs.inner_stride(kIn) == bytes) {
    bytes *= runs.size[--runs.rank];
  }
  if (runs.rank == 0) push_axis(runs, 1, {0, 0});
  Cursor<2> cursor(runs, 0);
  for (int64_t left = runs.count(); left > 0; left -= runs.inner_size(), cursor.step(runs.inner_size())) {
    copy_runs(to + cursor.offsets()[kOut], runs.inner_stride(kOut), from + cursor.offsets()[kIn],
              runs.inner_stride(kIn), runs.inner_size(), bytes);
  }
}

TileLayout layout_of(const Nest& nest, const PerAxis& tile) {
  TileLayout layout{{}, nest.fastest(kIn), nest.element};
  const PerAxis strides = nest.dense_strides(tile, kIn);
  for (int axis = 0; axis < nest.axes.rank; ++axis) push_axis(layout.axes, tile[axis], {strides[axis]});
  return layout;
}

/// Calls body(to, from, box) for the tiles from `begin` to `end`.
template <class Body>
void for_each_tile(const MoveProblem& problem, const Nest& nest, const PerAxis& tile, const Axes<2>& tiles,
                   int64_t begin, int64_t end, const Body& body) {
  for (Cursor<2> cursor(tiles, begin); begin < end; ++begin, cursor.step()) {
    PerAxis box;
    for (int axis = 0; axis < tiles.rank; ++axis) {
      box[axis] = std::min(tile[axis], nest.axes.size[axis] - cursor.index(axis) * tile[axis]);
    }
    body(static_cast<std::byte*>(problem.out) + cursor.offsets()[kOut],
         static_cast<const std::byte*>(problem.in) + cursor.offsets()[kIn], box);
  }
}

Axes<2> tiles_of(const Nest& nest, const PerAxis& tile) {
  Axes<2> tiles = nest.axes;
  for (int axis = 0; axis < tiles.rank; ++axis) cut_into_blocks(tiles, axis, tile[axis]);
  return tiles;
}

void move_flat(const MoveProblem& problem) {
  const int64_t to_stride = problem.axes.stride[kOut][0] * problem.width;
  const int64_t from_stride = problem.axes.stride[kIn][0] * problem.width;
  if (const int64_t bytes = problem.axes.size[0] * problem.width;
      bytes <= kCachedBytes && to_stride == problem.width && from_stride == problem.width) {
    std::memcpy(problem.out, problem.in, static_cast<std::size_t>(bytes));
    return;
  }
  parallel_for(problem.axes.size[0], int64_t{2} * problem.width, [&](int64_t begin, int64_t end) {
    copy_runs(static_cast<std::byte*>(problem.out) + begin * to_stride, to_stride,
              static_cast<const std::byte*>(problem.in) + begin * from_stride, from_stride, end - begin,
              problem.width);
  });
}

void move_directly(const MoveProblem& problem, const Nest& nest) {
  const PerAxis tile = choose_tile(nest, kTileBytes);
  const Axes<2> tiles = tiles_of(nest, tile);
  parallel_for(tiles.count(), 2 * nest.bytes_of(tile), [&](int64_t begin, int64_t end) {
    for_each_tile(problem, nest, tile, tiles, begin, end,
                  [&](std::byte* to, const std::byte* from, const PerAxis& box) {
                    copy_box(nest, box, to, nest.axes.stride[kOut], from, nest.axes.stride[kIn]);
                  });
  });
}

void move_through_buffers(const MoveProblem& problem, const Nest& nest) {
  PerAxis tile = choose_tile(nest, kTileBytes);
  if (!Reordering::transposes(layout_of(nest, tile))) {
    // Where both arrays are dense over a small tile, that tile loses nothing and its table stays in L1.
    constexpr int64_t kLongRunBytes = 4096;
    const PerAxis small = tile_with_runs(nest, kLongRunBytes);
    tile = nest.bytes_of(small) <= 2 * kLongRunBytes
               ? small
               : choose_tile(nest, nest.element > 2 ? kTileBytes : kTileBytes / 2);
  }
  const Axes<2> tiles = tiles_of(nest, tile);
  const PerAxis in_strides = nest.dense_strides(tile, kIn);
  const PerAxis out_strides = nest.dense_strides(tile, kOut);
  const Reordering reorder(layout_of(nest, tile), tiles.count());
  const int64_t bytes = nest.bytes_of(tile);
  parallel_for(tiles.count(), 3 * bytes, [&](int64_t begin, int64_t end) {
    const Buffer<std::byte> gathered(bytes + Reordering::kReadOverhang);
    const Buffer<std::byte> reordered(bytes + reorder.write_overhang());
    for_each_tile(problem, nest, tile, tiles, begin, end,
                  [&](std::byte* to, const std::byte* from, const PerAxis& box) {
                    copy_box(nest, box, gathered.data(), in_strides.data(), from, nest.axes.stride[kIn]);
                    reorder(gathered.data(), reordered.data());
                    copy_box(nest, box, to, nest.axes.stride[kOut], reordered.data(), out_strides.data());
                  });
  });
}

/// Sorts the axes into those along which the input is dense, those along which the output is, and the rest.
bool move_streaming(const MoveProblem& problem, const Nest& nest) {
  constexpr int64_t kLongEnough = 4096;
  if (!is_lane(nest.element)) return false;
  Transposition transposition{static_cast<std::byte*>(problem.out),
                              static_cast<const std::byte*>(problem.in),
                              nest.element,
                              {},
                              {},
                              {}};
  std::array<bool, kMaxAxes> taken{};
  int64_t run[2] = {nest.element, nest.element};
  int place[2] = {nest.axes.rank, nest.axes.rank};
  const auto extend = [&](int array) {
    if (place[array] == 0 || run[array] >= kLongEnough) return false;
    const int axis = nest.order[array][place[array] - 1];
    if (taken[axis] || nest.axes.stride[array][axis] != run[array]) return false;
    push_axis(array == kIn ? transposition.rows : transposition.columns, nest.axes.size[axis],
              strides_of(nest.axes, axis));
    taken[axis] = true;
    run[array] *= nest.axes.size[axis];
    --place[array];
    return true;
  };
  if (!extend(kIn) || !extend(kOut)) return false;
  for (bool grew = true; grew;) {
    const int shorter = run[kIn] < run[kOut] ? kIn : kOut;
    grew = extend(shorter) || extend(1 - shorter);
  }
  for (int axis = 0; axis < nest.axes.rank; ++axis) {
    if (!taken[axis]) push_axis(transposition.planes, nest.axes.size[axis], strides_of(nest.axes, axis));
  }
  collapse(transposition.planes, kOut);
  collapse(transposition.rows, kIn);
  collapse(transposition.columns, kOut);
  return stream(transposition);
}

/// Copies the columns from `begin` to `end` of some rows.
void concat_block(const ConcatProblem& problem, int64_t row, int64_t rows, int64_t begin, int64_t end) {
  const int64_t width = problem.width;
  std::byte* out = static_cast<std::byte*>(problem.out) + row * problem.out_row_stride * width;
  int64_t start = 0;
  for (const ConcatProblem::Piece& piece : problem.pieces) {
    if (start >= end) break;
    const int64_t first = std::max(begin, start);
    const int64_t columns = std::min(end, start + piece.columns) - first;
    if (columns > 0) {
      const auto* in =
          static_cast<const std::byte*>(piece.data) + (row * piece.row_stride + first - start) * width;
      copy_runs(out + first * width, problem.out_row_stride * width, in, piece.row_stride * width, rows,
                columns * width);
    }
    start += piece.columns;
  }
}

}  // namespace

void run(const MoveProblem& problem) {
  const int64_t bytes = problem.axes.count() * problem.width;
  if (problem.axes.rank == 1) {
    move_flat(problem);
    return;
  }
  const Nest nest(problem);
  if (nest.fastest(kIn) == nest.fastest(kOut) || bytes < kStagedBytes) {
    move_directly(problem, nest);
  } else if (bytes < kStreamingBytes || !move_streaming(problem, nest)) {
    move_through_buffers(problem, nest);
  }
}

void run(const ConcatProblem& problem) {
  // Every piece passes over a block of rows, which must stay in L1 meanwhile.
  constexpr int64_t kBlockBytes = 8 << 10;
  constexpr int64_t kMostSpans = 256;
  const int64_t row_bytes = problem.columns * problem.width;
  const int64_t block_rows = divide_up(kBlockBytes, row_bytes);
  const int64_t spans = std::min(kMostSpans, divide_up(row_bytes, kTileBytes));
  const int64_t span = divide_up(problem.columns, spans);
  const int64_t block_bytes = block_rows * span * problem.width;
  parallel_for(divide_up(problem.rows, block_rows) * spans, 2 * block_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t row = block / spans * block_rows;
      const int64_t column = block % spans * span;
      concat_block(problem, row, std::min(block_rows, problem.rows - row), column, column + span);
    }
  });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
