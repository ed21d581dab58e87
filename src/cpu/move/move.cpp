// Strided copies. A copy goes tile by tile, where a tile is a box of the loop nest that
// is long along the fastest axes of both arrays. If its runs are short on either side, it is gathered
// into one buffer, reordered into another and scattered, so that memory sees only long runs. The next tile
// is fetched meanwhile.

#include "problem/move.h"

#include <numeric>
#include <utility>

#include "cpu/move/reorder.h"
#include "cpu/move/stream.h"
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
/// Smaller arrays are likely to be in L2 already.
constexpr int64_t kFetchedBytes = 512 << 10;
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

/// The part of a tile that lies inside the arrays.
PerAxis box_at(const Nest& nest, const PerAxis& tile, const Cursor<2>& cursor) {
  PerAxis box{};
  for (int axis = 0; axis < nest.axes.rank; ++axis)
    box[axis] = std::min(tile[axis], nest.axes.size[axis] - cursor.index(axis) * tile[axis]);
  return box;
}

/// The offsets of the lines that a tile takes up in one array, or none if they hold little else of it.
std::vector<int64_t> lines_of(const Nest& nest, const PerAxis& tile, int array) {
  Axes<1> runs;
  for (int axis = 0; axis < nest.axes.rank; ++axis) add_axis(runs, tile[axis], {nest.axes.stride[array][axis]});
  collapse(runs, 0);
  if (runs.inner_stride(0) != nest.element) return {};
  const int64_t bytes = nest.element * std::exchange(runs.size[runs.rank - 1], 1);
  if (bytes < kLineBytes) return {};
  std::vector<int64_t> lines;
  Cursor<1> run(runs, 0);
  for (int64_t left = runs.count(); left > 0; --left, run.step()) {
    for (int64_t at = 0; at < bytes; at += kLineBytes) lines.push_back(run.offsets()[0] + at);
    lines.push_back(run.offsets()[0] + bytes - 1);
  }
  return lines;
}

std::vector<LineFetcher::Lines> lines_to_fetch(const Nest& nest, const PerAxis& tile) {
  const std::vector<int64_t> out = lines_of(nest, tile, kOut);
  const std::vector<int64_t> in = lines_of(nest, tile, kIn);
  std::vector<LineFetcher::Lines> lines(std::max(out.size(), in.size()));
  for (std::size_t i = 0; i < out.size(); ++i) lines[i].out = out[i];
  for (std::size_t i = 0; i < in.size(); ++i) lines[i].in = in[i];
  return lines;
}

Axes<2> tiles_of(const Nest& nest, const PerAxis& tile) {
  Axes<2> tiles = nest.axes;
  for (int axis = 0; axis < tiles.rank; ++axis) cut_into_blocks(tiles, axis, tile[axis]);
  return tiles;
}

HWY_NOINLINE void move_flat(const MoveProblem& problem) {
  const int64_t to_stride = problem.axes.stride[kOut][0] * problem.width;
  const int64_t from_stride = problem.axes.stride[kIn][0] * problem.width;
  // Within L2, the processor's string move saves reading the output first (Skylake-SP).
  constexpr int64_t kMostStringBytes = 1 << 20;
  const int64_t count = problem.axes.size[0];
  const bool strings =
      to_stride == problem.width && from_stride == problem.width && count * problem.width <= kMostStringBytes;
  parallel_for(count, int64_t{2} * problem.width, [&](int64_t begin, int64_t end) {
    std::byte* to = static_cast<std::byte*>(problem.out) + begin * to_stride;
    const std::byte* from = static_cast<const std::byte*>(problem.in) + begin * from_stride;
    if (strings) {
      std::memcpy(to, from, static_cast<std::size_t>((end - begin) * problem.width));
    } else {
      copy_runs(to, to_stride, from, from_stride, end - begin, problem.width);
    }
  });
}

void move_directly(const MoveProblem& problem, const Nest& nest) {
  const PerAxis tile = choose_tile(nest, kTileBytes);
  const Axes<2> tiles = tiles_of(nest, tile);
  parallel_for(tiles.count(), 2 * nest.bytes_of(tile), [&](int64_t begin, int64_t end) {
    for (Cursor<2> cursor(tiles, begin); begin < end; ++begin, cursor.step()) {
      copy_box(nest, box_at(nest, tile, cursor), static_cast<std::byte*>(problem.out) + cursor.offsets()[kOut],
               nest.axes.stride[kOut], static_cast<const std::byte*>(problem.in) + cursor.offsets()[kIn],
               nest.axes.stride[kIn]);
    }
  });
}

PerAxis choose_reordered_tile(const Nest& nest) {
  const PerAxis tile = choose_tile(nest, kTileBytes);
  if (Reordering::transposes(layout_of(nest, tile))) return tile;
  // Where both arrays are dense over a small tile, that tile loses nothing and its table stays in L1.
  constexpr int64_t kLongRunBytes = 2048;
  const PerAxis small = tile_with_runs(nest, kLongRunBytes);
  if (nest.bytes_of(small) <= 2 * kLongRunBytes) return small;
  return nest.element > 2 ? tile : choose_tile(nest, kTileBytes / 2);
}

void move_reordering(const MoveProblem& problem, const Nest& nest) {
  const PerAxis tile = choose_reordered_tile(nest);
  const Axes<2> tiles = tiles_of(nest, tile);
  const int64_t bytes = nest.bytes_of(tile);
  const Reordering reorder(layout_of(nest, tile), tiles.count());
  const PerAxis buffer_strides[2] = {nest.dense_strides(tile, kOut), nest.dense_strides(tile, kIn)};
  const int64_t overhang[2] = {reorder.write_overhang(), Reordering::kReadOverhang};
  bool dense[2] = {overhang[kOut] <= bytes, overhang[kIn] <= bytes};
  for (int axis = 0; axis < tiles.rank; ++axis) {
    for (const int array : {kOut, kIn})
      dense[array] =
          dense[array] && (tile[axis] == 1 || buffer_strides[array][axis] == nest.axes.stride[array][axis]);
  }
  std::vector<LineFetcher::Lines> lines;
  if (bytes * tiles.count() >= kFetchedBytes) lines = lines_to_fetch(nest, tile);
  auto* out = static_cast<std::byte*>(problem.out);
  const auto* in = static_cast<const std::byte*>(problem.in);

  parallel_for(tiles.count(), 3 * bytes, [&](int64_t begin, int64_t end) {
    const Buffer<std::byte> gathered(bytes + overhang[kIn]);
    const Buffer<std::byte> reordered(bytes + overhang[kOut]);
    Cursor<2> cursor(tiles, begin);
    PerAxis next_box = box_at(nest, tile, cursor);
    for (int64_t left = end - begin; left > 0; --left) {
      const PerAxis box = next_box;
      const PerArray<2> here = cursor.offsets();
      cursor.step();
      const PerArray<2> next = cursor.offsets();
      if (left > 1) next_box = box_at(nest, tile, cursor);
      // A dense tile needs no buffer if this thread's next one lies behind it, to take the overhang.
      const bool whole = left > 1 && nest.bytes_of(box) == bytes && nest.bytes_of(next_box) == bytes;
      const bool gathers = !whole || !dense[kIn] || next[kIn] != here[kIn] + bytes;
      const bool scatters = !whole || !dense[kOut] || next[kOut] != here[kOut] + bytes;
      if (gathers)
        copy_box(nest, box, gathered.data(), buffer_strides[kIn].data(), in + here[kIn], nest.axes.stride[kIn]);
      reorder(gathers ? gathered.data() : in + here[kIn], scatters ? reordered.data() : out + here[kOut],
              LineFetcher(lines, out + next[kOut], in + next[kIn]));
      if (scatters)
        copy_box(nest, box, out + here[kOut], nest.axes.stride[kOut], reordered.data(),
                 buffer_strides[kOut].data());
    }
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

HWY_NOINLINE void move_nested(const MoveProblem& problem, int64_t bytes) {
  const Nest nest(problem);
  if (nest.fastest(kIn) == nest.fastest(kOut) || bytes < kStagedBytes) {
    move_directly(problem, nest);
  } else if (bytes < kStreamingBytes || !move_streaming(problem, nest)) {
    move_reordering(problem, nest);
  }
}

}  // namespace

void run(const MoveProblem& problem) {
  const int64_t bytes = problem.axes.count() * problem.width;
  if (problem.axes.rank > 1) {
    move_nested(problem, bytes);
  } else if (bytes <= kCachedBytes && problem.axes.stride[kOut][0] == 1 && problem.axes.stride[kIn][0] == 1) {
    std::memcpy(problem.out, problem.in, static_cast<std::size_t>(bytes));
  } else {
    move_flat(problem);
  }
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
