#include "cuda/engine/map/plan.h"

#include <numeric>
#include <ostream>

#include "core/axes.h"

namespace eaves::cuda {
namespace {

using enum MapPath;

/// Lone elements are level with tiles at about 100 elements a run, and ahead below that. Where they read across
/// a transposed input, or stand against packs of bytes, they are ahead at 13 and behind at 25 or 31 (H200).
constexpr int kShortRun = 96;
constexpr int kTinyRun = 16;

int64_t address_of(const MapArrays& arrays, int array) {
  return reinterpret_cast<std::intptr_t>(arrays[array].data);
}

/// Whether an array's innermost runs are contiguous, and start on boundaries of packs of `lanes` elements.
bool in_packs(const MapArrays& arrays, int array, int lanes) {
  int64_t bits = address_of(arrays, array);
  for (int axis = 0; axis < arrays.axes.rank - 1; ++axis)
    bits |= arrays.axes.stride[array][axis] * arrays.width(array);
  return arrays.axes.inner_stride(array) == 1 && (bits & (lanes * arrays.width(array) - 1)) == 0;
}

bool has_flat_output(const Axes<MapArrays::kArrays>& axes) {
  return axes_of(axes, MapArrays::kOut).rank == 1 && axes.inner_stride(MapArrays::kOut) == 1;
}

/// Whether the output, taken in order, falls into aligned packs.
bool stores_packs(const MapArrays& arrays) {
  const int lanes = kPackBytes / arrays.width(MapArrays::kOut);
  return has_flat_output(arrays.axes) ||
         (in_packs(arrays, MapArrays::kOut, lanes) && arrays.axes.inner_size() % lanes == 0);
}

/// Whether `scattered` can take a problem: it counts and finds elements in ints.
bool can_scatter(const MapArrays& arrays) {
  constexpr int64_t kMost = std::numeric_limits<int>::max() - kMapThreads * kScatteredUnroll;
  const Axes<MapArrays::kArrays>& axes = arrays.axes;
  for (const auto& strides : axes.stride) {
    int64_t reach = 0;
    for (int axis = 0; axis < axes.rank; ++axis) reach += (axes.size[axis] - 1) * std::abs(strides[axis]);
    if (reach > kMost) return false;
  }
  return axes.count() <= kMost && arrays.width(MapArrays::kOut) < kPackBytes;
}

/// Whether runs are so short that lone elements are quicker than packs or tiles.
bool has_short_runs(const MapArrays& arrays) {
  const Axes<MapArrays::kArrays>& axes = arrays.axes;
  if (!stores_packs(arrays)) return axes.inner_size() < kShortRun;
  // Packs of narrow elements stay ahead where none spans two runs, or they only repeat a column.
  const int width = arrays.width(MapArrays::kOut);
  const bool is_column = axes.rank == 2 && axes.inner_stride(MapArrays::kIn) == 0;
  if (width < 4 && (axes.inner_size() * width % kPackBytes == 0 || is_column)) return false;
  return axes.inner_size() < (width == 1 ? kTinyRun : kShortRun);
}

/// Whether packs would be loaded or stored by element. A warp's lone elements lie side by side, and those of
/// its packs do not: on an H200, bf16 runs of three into a slice reached 36% of a copy so, and 10% in packs.
bool splits_packs(const MapArrays& arrays) {
  for (int array = MapArrays::kIn; array < MapArrays::kArrays; ++array) {
    const int64_t step = arrays.axes.inner_stride(array);
    if (step != 0 && step != 1) return true;
  }
  return !stores_packs(arrays) || has_short_runs(arrays);
}

/// Unless a tile is flat, each row takes whole sectors' worth of threads, and one more for a halo. On an H200,
/// bf16 `add` into a slice of 3 columns reached 11% of a copy so, and 46% by lone elements.
bool leaves_threads_idle(const MapTile& tile, const MapArrays& arrays) {
  if (tile.flat) return false;
  if (tile.halo == 0) return tile.all_columns * arrays.width(MapArrays::kOut) < kSectorBytes;
  return tile.all_columns < (arrays.transposed_axis() < 0 ? kShortRun : kTinyRun);
}

std::optional<MapPlan> plan_periodic(const MapArrays& arrays, int lanes, const DeviceInfo& device) {
  const Axes<MapArrays::kArrays>& axes = arrays.axes;
  const int64_t period = axes.inner_size();
  if (axes.rank != 2 || period % lanes == 0 || arrays.has(MapArrays::kOut + 1) ||
      arrays.has(MapArrays::kIn + 2))
    return std::nullopt;
  const auto is_dense = [&](int array) {
    return axes.stride[array][1] == 1 && axes.stride[array][0] == period &&
           address_of(arrays, array) % kPackBytes == 0;
  };
  const int row = axes.stride[MapArrays::kIn][0] == 0 ? 0 : 1;
  if (axes.stride[MapArrays::kIn + row][0] != 0 || !is_dense(MapArrays::kIn + 1 - row) || !is_dense(0))
    return std::nullopt;
  // Whole lines, so that no two warps write to one.
  const int64_t step =
      round_up<int64_t>(kMapThreads, std::lcm<int64_t>(period, kLineBytes / arrays.width(0)) / lanes);
  const int64_t batches = ceil_div(axes.count(), kPeriodicUnroll * step * lanes);
  // Small arrays need more threads than this kernel has, and its last batch is slow.
  if (batches < 4 || batches * step < int64_t{kMapThreads} * device.multiprocessors) return std::nullopt;
  return MapPlan{
      .path = periodic, .grid = {ceil_div(batches * step, kMapThreads), kMapThreads}, .row = row, .step = step};
}

}  // namespace

MapPlan plan_map(const MapArrays& arrays, MapKernels kernels, const DeviceInfo& device) {
  const Axes<MapArrays::kArrays>& axes = arrays.axes;
  const int64_t count = axes.count();
  const int lanes = kPackBytes / std::max(arrays.width(MapArrays::kOut), arrays.width(MapArrays::kIn));
  const auto covering = [&](MapPath path, int each, int lead = 0) {
    return MapPlan{path, {ceil_div(count + lead, each * kMapThreads), kMapThreads}, lead};
  };
  bool whole_packs = true;
  bool has_column = false;
  for (int array = 0; array < MapArrays::kArrays; ++array) {
    if (!arrays.has(array)) continue;
    const bool constant = array >= MapArrays::kIn && axes.inner_stride(array) == 0;
    has_column = has_column || constant;
    whole_packs = whole_packs && (constant || in_packs(arrays, array, lanes));
  }
  if (kernels != MapKernels::untyped && whole_packs && !has_column && axes.rank == 1)
    return covering(dense, lanes);

  // With a thread for each element, the shortest code is the fastest.
  const bool few = count <= int64_t{device.max_threads} * device.multiprocessors;
  if (kernels == MapKernels::moves && few && axes.rank > 1) return covering(elements, 1);
  const bool has_packs = kernels == MapKernels::packs || kernels == MapKernels::moves;
  if (has_packs && whole_packs && axes.inner_size() % lanes == 0 &&
      count / lanes <= std::numeric_limits<int>::max() - kMapThreads * kMapUnroll) {
    const int turns =
        count / lanes <= int64_t{2} * device.max_threads * device.multiprocessors ? 1 : kMapUnroll;
    MapPlan plan = covering(aligned, lanes * turns);
    plan.turns = turns;
    return plan;
  }
  if (kernels == MapKernels::packs) {
    if (const auto plan = plan_periodic(arrays, lanes, device)) return *plan;
  }
  if (kernels != MapKernels::moves && (!has_packs || has_column || axes.rank > 1)) {
    if (few) return covering(elements, 1);
    const auto tiles = plan_tiles(arrays, device);
    if (can_scatter(arrays) && (tiles ? leaves_threads_idle(tiles->tile, arrays) : !has_packs))
      return covering(scattered, kScatteredUnroll);
    if (tiles) return {.path = tiled, .grid = tiles->grid, .tiles = tiles};
    if (!has_packs) return covering(elements, 1);
  }
  if (splits_packs(arrays) && can_scatter(arrays)) return covering(scattered, kScatteredUnroll);
  const int lead =
      static_cast<int>(address_of(arrays, MapArrays::kOut) / arrays.width(MapArrays::kOut) % lanes);
  return covering(strided, lanes * kMapUnroll, has_flat_output(axes) ? lead : 0);
}

MapArrays arrays_of(const MoveProblem& problem) {
  const auto type = static_cast<DType>(static_cast<int>(DType::bytes1) + log2_of(problem.width));
  MapArrays arrays;
  arrays.out[0] = {problem.out, type};
  arrays.in[0] = {problem.in, type};
  const Axes<2>& axes = problem.axes;
  for (int axis = 0; axis < axes.rank; ++axis) {
    push_axis(arrays.axes, axes.size[axis],
              {axes.stride[MoveProblem::kOut][axis], 0, axes.stride[MoveProblem::kIn][axis]});
  }
  return arrays;
}

MapPlan plan_move(const MoveProblem& problem, const DeviceInfo& device) {
  const MapArrays arrays = arrays_of(problem);
  MapPlan plan = plan_map(arrays, MapKernels::moves, device);
  if (plan.path != dense && plan.path != elements) {
    const DirectCopy direct{stores_packs(arrays), plan.path == scattered && has_short_runs(arrays)};
    plan.transpose = plan_transpose(problem, direct, device);
  }
  if (plan.transpose) {
    plan.path = transposed;
    plan.grid = plan.transpose->grid;
  }
  return plan;
}

std::ostream& operator<<(std::ostream& stream, MapPath path) {
  constexpr std::array kNames{"dense", "aligned",    "periodic",  "strided",
                              "tiled", "transposed", "scattered", "elements"};
  return stream << kNames.at(static_cast<std::size_t>(path));
}

std::ostream& operator<<(std::ostream& stream, const MapPlan& plan) {
  stream << plan.path << ": " << plan.grid.blocks << " blocks of " << plan.grid.threads << " threads and "
         << plan.grid.shared_bytes << " shared bytes";
  if (plan.tiles) {
    const MapTile& tile = plan.tiles->tile;
    stream << (tile.flat ? ", flat tiles of " : ", tiles of ") << tile.rows << " x " << tile.columns << " + "
           << tile.halo;
  }
  if (plan.transpose) {
    const TileShape& tile = plan.transpose->tile;
    stream << ", " << tile.in_runs.count << " runs of " << tile.in_elements.count << " elements in, "
           << tile.out_runs.count << " of " << tile.out_run_bytes << " bytes out";
  }
  return stream;
}

}  // namespace eaves::cuda
