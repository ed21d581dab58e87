#include "cuda/engine/map/tiling.h"

#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <span>

namespace eaves::cuda {
namespace {

constexpr int kMaxTileBytes = 60000;   // H100
constexpr int kSmallTileBytes = 7000;  // H100
/// Small problems get smaller tiles, down to this, so that every multiprocessor has some.
constexpr int kMinTileBytes = 8192;
constexpr int kBytesPerThread = 80;  // H100
/// With fast memory, a block's instructions count for more. Over 76 shapes on an H200, this and tiles of bytes
/// at half their cost gained 2 points of a copy.
constexpr int kFastBytesPerThread = 128;
constexpr int kMinThreads = 128;
/// The lengths of run that are tried, in bytes.
constexpr std::array kRunBytes{64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192, 16384, 32768};

/// What a tiling costs beyond a plain copy. A run's cost is in bytes, and an unaligned one starts within a
/// sector.
struct Costs {
  /// Larger tiles spread the accesses in flight over more of the memory.
  float tile_byte;
  float read;
  float unaligned_read;
  float write;
  float unaligned_write;
  /// Added where the tile with the rest of the run comes kFarBytes later.
  float far_read;
  float far_write;
};

// Fitted to the times of all the tilings of 179 shapes on an H100. Bytes are bound by instructions too.
constexpr Costs kCostsOfBytes{1.4e-6F, 2, 11, 6, 52, 11, 180};
constexpr Costs kCosts{3.6e-6F, 20, 28, 17, 50, 20, 80};
constexpr float kRepeatCost = 0.45F;
constexpr float kFarBytes = 12e6F;

/// One array's runs in a tile.
struct Runs {
  float bytes;
  /// The axis along which the next tile continues them, or -1.
  int split;
  bool unaligned;

  Runs(const MoveProblem& problem, int array, const ContiguousAxes& inner, const Extents& extents)
      : split(inner.first_split(problem.axes, extents)) {
    const Axes<2>& axes = problem.axes;
    const int64_t elements = inner.run(axes, extents);
    int64_t bits = elements;
    for (int axis = 0; axis < axes.rank; ++axis) {
      if (std::abs(axes.stride[array][axis]) >= elements) bits |= axes.stride[array][axis];
    }
    const void* data = array == MoveProblem::kIn ? problem.in : problem.out;
    bytes = static_cast<float>(elements * problem.width);
    unaligned = (bits * problem.width | reinterpret_cast<std::intptr_t>(data)) % kSectorBytes != 0;
  }
};

/// The least extents that make an array's runs about `bytes` long, in equal steps that keep them aligned.
Extents cover(const MoveProblem& problem, const ContiguousAxes& inner, int bytes) {
  Extents extents;
  extents.fill(1);
  int run = problem.width;
  for (int i = 0; i < inner.length && run < bytes; ++i) {
    const int64_t size = problem.axes.size[inner.axis[i]];
    const int wanted = ceil_div(bytes, run);
    if (2 * size < 3 * wanted) {
      extents[inner.axis[i]] = size;
      run *= static_cast<int>(size);
      continue;
    }
    auto extent = static_cast<int>(ceil_div<int64_t>(size, (size + wanted / 2) / wanted));
    for (const int boundary : {kSectorBytes, kPackBytes}) {
      const int unit = boundary / std::gcd(boundary, run);
      const int rounded = (extent + (size > 8 * wanted ? unit / 2 : unit - 1)) / unit * unit;
      if (4 * std::abs(rounded - extent) > extent) continue;
      extent = rounded;
      break;
    }
    extents[inner.axis[i]] = std::min<int64_t>(size, extent);
    break;
  }
  return extents;
}

int64_t bytes_of(const MoveProblem& problem, const Extents& extents) {
  return std::reduce(extents.begin(), extents.begin() + problem.axes.rank, int64_t{problem.width},
                     std::multiplies());
}

/// The extents that hold a whole run of each array.
Extents whole_runs(const MoveProblem& problem, const ContiguousAxes& in, const ContiguousAxes& out) {
  Extents extents;
  extents.fill(1);
  for (const ContiguousAxes* inner : {&in, &out}) {
    for (const int axis : std::span(inner->axis).first(inner->length)) extents[axis] = problem.axes.size[axis];
  }
  return extents;
}

/// Repeats a tile along the other axes, innermost first and in equal steps, up to so many bytes.
Extents stacked(const MoveProblem& problem, Extents extents, int64_t most_bytes) {
  for (int axis = problem.axes.rank - 1; axis >= 0; --axis) {
    const int64_t size = problem.axes.size[axis];
    if (extents[axis] == 1)
      extents[axis] = ceil_div(size, ceil_div(size, most_bytes / bytes_of(problem, extents)));
  }
  return extents;
}

/// Tries a tile's overlaps and orders, and keeps in `best` what costs less than `least`.
void rate(const MoveProblem& problem, const ContiguousAxes& in, const ContiguousAxes& out,
          const Extents& extents, float bytes, bool fast_memory, Tiling& best, float& least) {
  const Axes<2>& axes = problem.axes;
  Costs costs = problem.width == 1 ? kCostsOfBytes : kCosts;
  if (fast_memory && problem.width == 1) costs.tile_byte /= 2;
  const int thread_bytes = fast_memory ? kFastBytesPerThread : kBytesPerThread;
  const Runs read(problem, MoveProblem::kIn, in, extents);
  const Runs write(problem, MoveProblem::kOut, out, extents);
  const auto tiles_along = [&](int axis, int overlap = 0) {
    return std::ceil(static_cast<float>(axes.size[axis] - overlap) /
                     static_cast<float>(extents[axis] - overlap));
  };
  int most_overlap = 0;
  if (write.unaligned && write.split >= 0) {
    const auto steps =
        static_cast<int>(std::ceil(kSectorBytes * static_cast<float>(extents[write.split]) / write.bytes));
    if (3 * steps <= extents[write.split]) most_overlap = steps;
  }
  for (const int overlap : {most_overlap, 0}) {
    float moved = bytes;
    for (int axis = 0; axis < axes.rank; ++axis) moved *= tiles_along(axis, axis == write.split ? overlap : 0);
    const float repeated = moved / static_cast<float>(axes.count() * problem.width) - 1;
    // No overlap aligns the two ends of the axis itself.
    const float unaligned =
        !write.unaligned ? 0
        : overlap == 0   ? 1
                       : static_cast<float>(extents[write.split]) / static_cast<float>(axes.size[write.split]);
    const float cost = repeated * kRepeatCost + bytes * costs.tile_byte +
                       (read.unaligned ? costs.unaligned_read : costs.read) / read.bytes +
                       std::lerp(costs.write, costs.unaligned_write, unaligned) / write.bytes;
    float following_output = 0;
    float following_input = 0;
    if (read.split >= 0 && write.split >= 0 && read.split != write.split) {
      const auto distance = [&](float tiles) { return std::min(1.0F, tiles * bytes / kFarBytes); };
      following_output = distance(tiles_along(write.split, overlap)) * costs.far_read / read.bytes;
      following_input = distance(tiles_along(read.split)) * costs.far_write / write.bytes;
    }
    if (const float total = cost + std::min(following_output, following_input); total < least) {
      least = total;
      best = {extents, overlap, following_input < following_output,
              std::clamp(round_up(static_cast<int>(bytes) / thread_bytes, kWarp), kMinThreads,
                         kMaxTransposeThreads)};
    }
    if (overlap == 0) break;
  }
}

}  // namespace

ContiguousAxes::ContiguousAxes(const Axes<2>& axes, int array) {
  for (int a = axes.rank - 1; a >= 0; --a) {
    if (axes.stride[array][a] != elements || axes.size[a] == 1) continue;
    axis[length++] = a;
    elements *= axes.size[a];
    a = axes.rank;
  }
}

int64_t ContiguousAxes::run(const Axes<2>& axes, const Extents& extents) const {
  int64_t product = 1;
  for (int i = 0; i < length; ++i) {
    product *= extents[axis[i]];
    if (extents[axis[i]] < axes.size[axis[i]]) break;
  }
  return product;
}

int ContiguousAxes::first_split(const Axes<2>& axes, const Extents& extents) const {
  for (int i = 0; i < length; ++i) {
    if (extents[axis[i]] < axes.size[axis[i]]) return axis[i];
  }
  return -1;
}

std::optional<Tiling> choose_tiling(const MoveProblem& problem, const ContiguousAxes& in,
                                    const ContiguousAxes& out, const DeviceInfo& device) {
  const Axes<2>& axes = problem.axes;
  const int64_t limit = std::clamp<int64_t>(
      axes.count() * problem.width / (4 * int64_t{device.multiprocessors}), kMinTileBytes, kMaxTileBytes);
  Tiling best{};
  float least = std::numeric_limits<float>::infinity();
  const auto consider = [&](const Extents& extents, int64_t bytes) {
    rate(problem, in, out, extents, static_cast<float>(bytes), device.has_fast_memory(), best, least);
  };
  // Between two slices, even whole runs may be too few to keep a block busy.
  if (const Extents runs = whole_runs(problem, in, out); bytes_of(problem, runs) < kSmallTileBytes) {
    const Extents extents = stacked(problem, runs, std::min<int64_t>(limit, 2 * int64_t{kSmallTileBytes}));
    consider(extents, bytes_of(problem, extents));
    return best;
  }

  std::array<Extents, kRunBytes.size()> reads;
  int read_count = 0;
  for (const int bytes : kRunBytes) {
    if (bytes > limit) break;
    reads[read_count] = cover(problem, in, bytes);
    if (read_count == 0 || reads[read_count] != reads[read_count - 1]) ++read_count;
  }

  // Writes need longer runs than reads do.
  for (const int out_bytes : std::span(kRunBytes).subspan(1)) {
    const Extents write = cover(problem, out, out_bytes);
    // From the longest input runs that fit, down to the first tile that is too small to keep a block busy.
    for (int read = read_count - 1; read >= 0; --read) {
      Extents extents = write;
      for (int axis = 0; axis < axes.rank; ++axis) extents[axis] = std::max(write[axis], reads[read][axis]);
      const int64_t bytes = bytes_of(problem, extents);
      if (bytes > limit) {
        read_count = read;
        continue;
      }
      if (bytes < std::min<int64_t>(limit / 2, kSmallTileBytes) && read + 1 < read_count) break;
      consider(extents, bytes);
    }
    if (read_count == 0 || out_bytes >= out.elements * problem.width) break;
  }
  return std::isinf(least) ? std::nullopt : std::optional(best);
}

}  // namespace eaves::cuda
