#include "cuda/engine/map/tile_plan.h"

#include "core/axes.h"
#include "cuda/engine/map/transpose_plan.h"

namespace eaves::cuda {
namespace {

/// H200, transposing f32 to bf16: 93% of a copy; 77% at 20 KB, and 82% at 70 KB.
constexpr int kMaxTileBytes = 220'000 / kResidentTiles;
constexpr int kMaxElements = 32768;
/// An input that does not fit even so is too sparse to stage.
constexpr int kMinElements = 1024;
/// Rows of a tile with no transposed input, which share the staging of a broadcast row.
constexpr int kPlainRows = 16;

/// The two axes of the tiles. A problem of one axis has one row.
struct Plane {
  const MapArrays& arrays;
  int row_axis;
  bool transposed;

  [[nodiscard]] int64_t rows() const { return row_axis < 0 ? 1 : arrays.axes.size[row_axis]; }
  [[nodiscard]] int64_t columns() const { return arrays.axes.inner_size(); }
  [[nodiscard]] int64_t row_stride(int array) const {
    return row_axis < 0 ? 0 : arrays.axes.stride[array][row_axis];
  }

  /// Or-ed together: an array's address, and its steps in bytes along the other axes.
  [[nodiscard]] int64_t corner_bits(int array) const {
    int64_t bits = reinterpret_cast<std::intptr_t>(arrays[array].data);
    for (int axis = 0; axis < arrays.axes.rank - 1; ++axis) {
      if (axis != row_axis) bits |= arrays.axes.stride[array][axis] * arrays.width(array);
    }
    return bits;
  }
};

Plane choose_plane(const MapArrays& arrays) {
  if (const int axis = arrays.transposed_axis(); axis >= 0) return {arrays, axis, true};
  const Axes<MapArrays::kArrays>& axes = arrays.axes;
  int axis = axes.rank - 2;
  for (int outer = axis - 1; outer >= 0 && axes.size[axis] * axes.inner_size() < kMaxElements / 8; --outer) {
    if (axes.size[outer] > axes.size[axis]) axis = outer;
  }
  return {arrays, axis, false};
}

/// The step, a multiple of `unit` unless one covers all, that cuts `size` into equal parts of about `most`.
int even_step(int64_t size, int most, int unit) {
  const int64_t parts = ceil_div<int64_t>(size, most);
  return static_cast<int>(std::min(size, round_up<int64_t>(ceil_div(size, parts), most < unit ? 1 : unit)));
}

void shape_tile(const Plane& plane, int elements, int lanes, MapTile& tile) {
  const MapArrays& arrays = plane.arrays;
  const int width = arrays.width(MapArrays::kOut);
  const int sector = kSectorBytes / width;
  // A transposed input's runs get about as many bytes as the output's.
  const int square = elements * width / arrays.width(MapArrays::kIn);
  int rows = plane.transposed ? 1 << log2_of(power_of_two(square, 1, 1 << 20)) / 2 : kPlainRows;
  tile.flat = plane.columns() * rows <= 2 * elements;
  if (2 * plane.rows() <= 3 * rows) rows = static_cast<int>(plane.rows());
  for (int i = 0; i < MapArrays::kMaxOutputs; ++i) {
    tile.out_row_stride[i] = plane.row_stride(MapArrays::kOut + i);
    tile.flat = tile.flat && (!arrays.has(MapArrays::kOut + i) || tile.out_row_stride[i] == plane.columns());
  }
  const int64_t bits = plane.corner_bits(MapArrays::kOut) | tile.out_row_stride[0] * width;
  tile.halo = bits % kSectorBytes == 0 || tile.flat ? 0 : sector;
  if (tile.flat) {
    tile.columns = static_cast<int>(plane.columns());
    tile.period = SmallDivisor(tile.columns);
    for (int end = 0; end < lanes && bits % (lanes * width) != 0; end += tile.columns)
      tile.row_ends |= 1U << end;
  } else {
    const int most = std::max(1, elements / rows / (2 * sector)) * 2 * sector;
    tile.columns = round_up(even_step(plane.columns() + tile.halo, most, 2 * sector), sector);
  }
  const int most_rows = std::max(1, elements / tile.columns);
  const int row_unit = most_rows < 4 * kSectorBytes ? 8 : kSectorBytes;
  tile.rows = even_step(plane.rows(), most_rows, row_unit);
  tile.packs = SmallDivisor(ceil_div(tile.flat ? tile.rows * tile.columns + sector - 1 : tile.columns, lanes));
  tile.sector_mask = sector - 1;
  tile.out_lead = reinterpret_cast<std::uintptr_t>(arrays.out[0].data) % kSectorBytes / width;
  tile.all_rows = plane.rows();
  tile.all_columns = plane.columns();
}

/// Lays an input out in whichever runs take the fewest bytes, and returns where it ends.
int64_t stage_input(const Plane& plane, int input, int lanes, int64_t start, MapTile& tile) {
  using enum StagedInput::Runs;
  using enum StagedInput::Access;
  const int array = MapArrays::kIn + input;
  const int width = plane.arrays.width(array);
  const int64_t row_stride = plane.row_stride(array) * width;
  const int64_t column_stride = plane.arrays.axes.inner_stride(array) * width;
  const int64_t staged_columns = std::min<int64_t>(tile.columns + tile.halo, plane.columns());
  const int64_t down = (tile.rows - 1) * row_stride;
  const int64_t across = (staged_columns - 1) * column_stride;
  int64_t corners = plane.corner_bits(array) | tile.halo * column_stride;
  if (tile.rows < plane.rows()) corners |= tile.rows * row_stride;
  if (!tile.flat) corners |= tile.columns * column_stride;
  int64_t end = std::numeric_limits<int64_t>::max();
  const auto consider = [&](StagedInput::Runs runs, int64_t count, int64_t stride, int64_t a, int64_t b) {
    const int64_t bytes = std::abs(a) + std::abs(b) + width;
    if (bytes > kMaxTileBytes) return;
    // No two runs may share a pack.
    const bool aligned = (corners | stride) % kPackBytes == 0 && std::min(a, b) >= 0;
    const int64_t reach = aligned ? bytes : bytes + kPackBytes - 1;
    const auto pitch = static_cast<int>(reach + ((stride - reach) & (kPackBytes - 1)));
    const int64_t origin =
        start + round_up<int64_t>(-std::min<int64_t>(a, 0) - std::min<int64_t>(b, 0), kPackBytes);
    const int64_t last = round_up<int64_t>(start + count * pitch + (aligned ? 0 : 3 * kPackBytes), kLineBytes);
    if (last >= end) return;
    end = last;
    const int row_step = runs == rows ? pitch : static_cast<int>(tile.rows > 1 ? row_stride : 0);
    const int column_step = runs == columns ? pitch : static_cast<int>(column_stride);
    // The three address bits that first tell a thread from its neighbours pick among the packs of a line.
    const int low_bit = std::countr_zero(static_cast<unsigned>(column_step * lanes));
    const int next_row = tile.row_ends != 0 ? row_step - (tile.columns - 1) * column_step : column_step;
    tile.in[input] = {
        .runs = runs,
        .access = next_row != column_step ? wrapping
                  : column_step == 0      ? broadcast
                  : column_step == width  ? contiguous
                                          : strided,
        .width = width,
        .pack_mask = std::min(lanes * width, kPackBytes) - 1,
        .swizzle_shift = low_bit <= 4 || column_step == 0 ? Scatter::kNoSwizzle : std::max(3, low_bit - 4),
        .origin = static_cast<int>(origin),
        .row_step = row_step,
        .column_step = column_step,
        .next_row = next_row,
        .packs = SmallDivisor(ceil_div<int64_t>(reach, kPackBytes)),
        .run_stride = stride,
        .column_stride = column_stride};
  };
  consider(one, 1, 0, down, across);
  consider(rows, tile.rows, row_stride, 0, across);
  consider(columns, staged_columns, column_stride, down, 0);
  return end;
}

/// Tiles go in the output's order, but those that share sectors of a transposed input run close in time.
void order_tiles(const Plane& plane, TilePlan& plan) {
  const Axes<MapArrays::kArrays>& axes = plane.arrays.axes;
  const MapTile& tile = plan.tile;
  const int64_t down = ceil_div<int64_t>(plane.rows(), tile.rows);
  const int64_t across = ceil_div<int64_t>(plane.columns() + tile.halo, tile.columns);
  const auto add = [&](int axis) {
    const bool is_row = axis == plane.row_axis;
    const bool is_column = axis == axes.rank - 1;
    PerArray<TilePlan::kColumn + 1> strides{};
    const int step = is_row ? tile.rows : is_column ? tile.columns : 1;
    for (int array = 0; array < MapArrays::kArrays; ++array) strides[array] = axes.stride[array][axis] * step;
    if (is_row || is_column) strides[is_row ? TilePlan::kRow : TilePlan::kColumn] = step;
    add_axis(plan.tiles, is_row ? down : is_column ? across : axes.size[axis], strides);
  };
  const bool follows_input = plane.transposed && down < across;
  for (int axis = 0; axis < axes.rank; ++axis) {
    if (axis != plane.row_axis || !follows_input) add(axis);
  }
  if (follows_input) add(plane.row_axis);
  if (plan.tiles.rank == 0) push_axis(plan.tiles, 1, {});
  plan.grid.blocks = plan.tiles.count();
}

}  // namespace

std::optional<TilePlan> plan_tiles(const MapArrays& arrays, const DeviceInfo& device) {
  int widest = 0;
  for (int array = MapArrays::kOut; array < MapArrays::kIn; ++array) {
    if (arrays.has(array) && arrays.axes.inner_stride(array) != 1) return std::nullopt;
    widest = std::max(widest, arrays.width(array));
  }
  const Plane plane = choose_plane(arrays);
  if (plane.rows() * plane.columns() < kMaxTileThreads) return std::nullopt;
  TilePlan plan;
  plan.lanes = kPackBytes / (arrays.compute() == DType::f64 ? 8 : std::max(2, widest));
  // Small problems get smaller tiles, so that every multiprocessor has some.
  const int most =
      power_of_two(arrays.axes.count() / (8 * int64_t{device.multiprocessors}), 2 * kMinElements, kMaxElements);
  for (int elements = most; elements >= kMinElements; elements /= 2) {
    MapTile& tile = plan.tile = {};
    shape_tile(plane, elements, plan.lanes, tile);
    int64_t bytes = 0;
    for (int i = 0; i < MapArrays::kMaxInputs && bytes <= kMaxTileBytes; ++i) {
      if (arrays.has(MapArrays::kIn + i)) bytes = stage_input(plane, i, plan.lanes, bytes, tile);
    }
    if (bytes > kMaxTileBytes) continue;
    const int threads = round_up(ceil_div(tile.rows * tile.columns, 2 * plan.lanes), kWarp);
    plan.grid = {0, std::min(threads, kMaxTileThreads), static_cast<int>(bytes)};
    order_tiles(plane, plan);
    return plan;
  }
  return std::nullopt;
}

}  // namespace eaves::cuda
