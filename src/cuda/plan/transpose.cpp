#include "cuda/plan/transpose.h"

#include <array>
#include <limits>
#include <numeric>

namespace eaves::cuda {
namespace {

constexpr int kMaxTileBytes = 50000;  // H100
constexpr int kMinTileBytes = 4096;
/// Shared runs this long are gathered directly, if they are whole sectors and if they are not.
constexpr int kLongAlignedRunBytes = 128;  // H100
constexpr int kLongRunBytes = 2048;        // H100
constexpr int kMaxInRunBytes = kWarp * kPackBytes;

/// What a tile and a run cost beyond their bytes, in bytes.
constexpr int kTileCost = 2048;        // H100
constexpr int kRunCost = 24;           // H100
constexpr int kRaggedReadCost = 40;    // H100
constexpr int kRaggedWriteCost = 128;  // H100
constexpr int kNoSwizzle = 24;

using Extents = std::array<int64_t, kMaxAxes>;

/// The axes that are contiguous in one array, innermost first.
struct Chain {
  int length = 0;
  int64_t elements = 1;
  std::array<int, kMaxAxes> axis{};

  Chain(const Axes<2>& axes, int array) {
    for (int a = axes.rank - 1; a >= 0; --a) {
      if (axes.stride[array][a] != elements || axes.size[a] == 1) continue;
      axis[length++] = a;
      elements *= axes.size[a];
      a = axes.rank;
    }
  }

  /// The elements in one of a tile's runs.
  [[nodiscard]] double run(const Axes<2>& axes, const Extents& extents) const {
    int64_t product = 1;
    for (int i = 0; i < length; ++i) {
      product *= extents[axis[i]];
      if (extents[axis[i]] < axes.size[axis[i]]) break;
    }
    return static_cast<double>(product);
  }

  /// The first axis that a tile does not cover whole, or -1.
  [[nodiscard]] int first_open(const Axes<2>& axes, const Extents& extents) const {
    for (int i = 0; i < length; ++i) {
      if (extents[axis[i]] < axes.size[axis[i]]) return axis[i];
    }
    return -1;
  }
};

/// Widens the tile until the chain's runs have about `bytes`, in equal steps that keep packs aligned.
void cover(const MoveProblem& problem, const Chain& chain, int bytes, Extents& extents) {
  int64_t run = problem.width;
  for (int i = 0; i < chain.length && run < bytes; ++i) {
    const int axis = chain.axis[i];
    const int64_t size = problem.axes.size[axis];
    const int64_t wanted = ceil_div<int64_t>(bytes, run);
    int64_t extent = ceil_div(size, std::max<int64_t>(1, (size + wanted / 2) / wanted));
    for (const int64_t nearby : {extent + 1, extent - 1}) {
      if (size % extent != 0 && nearby > 1 && size % nearby == 0) extent = nearby;
    }
    for (const int64_t boundary : {kSectorBytes, kPackBytes}) {
      const int64_t rounded = round_up(extent, boundary / std::gcd(boundary, run));
      if (8 * (rounded - extent) <= extent) extent = rounded;
    }
    extents[axis] = std::max(extents[axis], std::min(size, extent));
    if (extent < size) return;
    run *= size;
  }
}

/// Whether runs of this array start within sectors.
bool is_ragged(const MoveProblem& problem, int array) {
  for (int axis = 0; axis < problem.axes.rank; ++axis) {
    const int64_t stride = problem.axes.stride[array][axis] * problem.width;
    if (stride > int64_t{8} * kSectorBytes && stride % kSectorBytes != 0) return true;
  }
  return false;
}

/// Walks the largest tiles that fit, from long input runs to long output runs, and keeps the cheapest.
Extents choose_extents(const MoveProblem& problem, const Chain& in, const Chain& out,
                       const DeviceInfo& device) {
  const Axes<2>& axes = problem.axes;
  const int limit = static_cast<int>(std::clamp<int64_t>(
      axes.count() * problem.width / (4 * int64_t{device.multiprocessors}), kMinTileBytes, kMaxTileBytes));

  const double read_cost = is_ragged(problem, MoveProblem::kIn) ? kRaggedReadCost : kRunCost;
  const double write_cost = is_ragged(problem, MoveProblem::kOut) ? kRaggedWriteCost : kRunCost;
  Extents best;
  best.fill(1);
  double least = std::numeric_limits<double>::infinity();
  int in_bytes = static_cast<int>(std::bit_floor(static_cast<unsigned>(limit)));
  for (int out_bytes = kPackBytes; out_bytes <= limit && in_bytes >= kPackBytes;) {
    Extents extents;
    extents.fill(1);
    cover(problem, out, out_bytes, extents);
    cover(problem, in, in_bytes, extents);
    double bytes = problem.width;
    double repeated = 1;
    for (int axis = 0; axis < axes.rank; ++axis) {
      bytes *= static_cast<double>(extents[axis]);
      if (extents[axis] > 1)
        repeated *= static_cast<double>(round_up(axes.size[axis], extents[axis])) /
                    static_cast<double>(axes.size[axis]);
    }
    if (bytes > limit) {
      in_bytes /= 2;
      continue;
    }
    const double cost =
        repeated * (1 + kTileCost / bytes +
                    (read_cost / in.run(axes, extents) + write_cost / out.run(axes, extents)) / problem.width);
    if (cost <= least) {
      least = cost;
      best = extents;
    }
    out_bytes *= 2;
  }
  return best;
}

int shared_offset(const TileAxes& axes, int index) {
  int offset = 0;
  for (int i = 0; i < axes.rank; ++i) {
    offset += index % axes.axis[i].size * axes.axis[i].shared_stride;
    index /= axes.axis[i].size;
  }
  return offset;
}

/// Plays the first warp's first scatter under each swizzle, and keeps the one with fewest bank conflicts.
int choose_swizzle(const TileShape& tile, int width) {
  const int lanes = kPackBytes / width;
  const int packs = ceil_div(tile.in_elements.count, lanes);
  std::array<int, kWarp> addresses{};
  for (int lane = 0; lane < kWarp; ++lane) {
    addresses[lane] =
        shared_offset(tile.in_elements, lane % packs * lanes) + shared_offset(tile.in_runs, lane / packs);
  }
  std::ranges::sort(addresses);
  const auto conflicts = [&](int shift) {
    std::array<int, kWarp> words_in_bank{};
    for (int lane = 0; lane < kWarp; ++lane) {
      if (lane == 0 || addresses[lane] / 4 != addresses[lane - 1] / 4) {
        ++words_in_bank[swizzled(addresses[lane], shift) / 4 % kWarp];
      }
    }
    return std::ranges::max(words_in_bank);
  };
  return std::ranges::min({kNoSwizzle, 3, 4, 5, 6, 7, 8}, {}, conflicts);
}

TileShape lay_out(const MoveProblem& problem, const Chain& in, const Chain& out, const Extents& extents) {
  const Axes<2>& axes = problem.axes;
  const int width = problem.width;
  TileShape tile{};
  std::array<int, kMaxAxes> shared_stride{};
  const auto tile_axis = [&](int axis, int array) {
    return TileAxes::Axis{static_cast<int>(extents[axis]), shared_stride[axis],
                          axes.stride[array][axis] * width};
  };

  int span = width;
  for (int i = 0; i < out.length; ++i) {
    const int axis = out.axis[i];
    shared_stride[axis] = span;
    span *= static_cast<int>(extents[axis]);
    if (extents[axis] < axes.size[axis]) break;
  }
  tile.out_run_bytes = span;
  for (int i = 0; i < in.length; ++i) {
    const int axis = in.axis[i];
    if (extents[axis] == 1 || shared_stride[axis] != 0) continue;
    shared_stride[axis] =
        span + static_cast<int>((axes.stride[MoveProblem::kOut][axis] * width - span) & (kPackBytes - 1));
    span = shared_stride[axis] * static_cast<int>(extents[axis]);
    tile.out_runs.push(tile_axis(axis, MoveProblem::kOut));
  }
  tile.shared_bytes = round_up(span + kPackBytes, 128);

  Extents unread = extents;
  TileAxes::Axis cuts{1, 0, 0};
  for (int i = 0; i < in.length && extents[in.axis[i]] > 1; ++i) {
    const int axis = in.axis[i];
    TileAxes::Axis whole = tile_axis(axis, MoveProblem::kIn);
    const int inner = tile.in_elements.count;
    unread[axis] = 1;
    tile.last_cut_elements = inner * whole.size;
    // Bytes of neighbouring runs share a word of shared memory, so a warp does best with several runs.
    const bool interleaves = width == 1 && i == 0 && axis != out.axis[0] && axes.size[out.axis[0]] % 4 == 0 &&
                             whole.size > kMaxInRunBytes;
    if (const int most = kMaxInRunBytes / (interleaves ? 4 : inner * width); whole.size > most) {
      const int unit = kPackBytes / std::gcd(kPackBytes, inner * width);
      const int step = unit <= most ? unit : 1;
      const int cut = round_up(ceil_div(whole.size, ceil_div(whole.size, most / step * step)), step);
      cuts = {ceil_div(whole.size, cut), whole.shared_stride * cut, whole.global_stride * cut};
      tile.last_cut_elements = inner * (whole.size - (cuts.size - 1) * cut);
      whole.size = cut;
    }
    if (whole.size > 1) tile.in_elements.push(whole);
    if (whole.size < axes.size[axis]) break;
  }
  for (int axis = axes.rank - 1; axis >= 0; --axis) {
    if (unread[axis] > 1) tile.in_runs.push(tile_axis(axis, MoveProblem::kIn));
  }
  tile.last_cut_first_run = (cuts.size - 1) * tile.in_runs.count;
  if (cuts.size > 1) tile.in_runs.push(cuts);
  tile.swizzle_shift = choose_swizzle(tile, width);
  return tile;
}

/// Tiles that share sectors run close in time, so that the sectors meet in L2.
void order_tiles(const MoveProblem& problem, const Chain& in, const Chain& out, Extents extents,
                 TransposePlan& plan) {
  const Axes<2>& axes = problem.axes;
  const int along_out = out.first_open(axes, extents);
  const int run_bytes = plan.tile.out_run_bytes;
  constexpr int kOverlapFrom = 192;  // H100
  const bool overlap = along_out >= 0 && run_bytes >= kOverlapFrom && extents[along_out] >= 8 &&
                       is_ragged(problem, MoveProblem::kOut);
  plan.overlapping = -1;
  const auto add = [&](int axis) {
    if (axis < 0 || extents[axis] == axes.size[axis]) return;
    int64_t step = extents[axis];
    if (overlap && axis == along_out) {
      step -= ceil_div<int64_t>(kSectorBytes, run_bytes / step);
      plan.overlapping = plan.rank;
    }
    const int64_t last_start = axes.size[axis] - extents[axis];
    const int64_t count = ceil_div(last_start, step) + 1;
    plan.steps[plan.rank++] = {count, step, last_start, axes.stride[MoveProblem::kIn][axis] * problem.width,
                               axes.stride[MoveProblem::kOut][axis] * problem.width};
    plan.tiles *= count;
    extents[axis] = axes.size[axis];
  };
  const auto tiles_along = [&](int axis) { return axis < 0 ? 0 : axes.size[axis] / extents[axis]; };
  constexpr int kFarTiles = 256;  // H100
  const int along_in = in.first_open(axes, extents);
  if (tiles_along(along_out) > std::max<int64_t>(kFarTiles, tiles_along(along_in))) add(along_in);
  add(along_out);
  add(along_in);
  for (int axis = axes.rank - 1; axis >= 0; --axis) add(axis);
}

bool aligned(const TransposePlan& plan, const void* data, const TileAxes& runs, int64_t lengths,
             int64_t TransposePlan::Steps::* stride) {
  int64_t bits = reinterpret_cast<std::intptr_t>(data) | lengths;
  for (int i = 0; i < runs.rank; ++i) bits |= runs.axis[i].global_stride;
  for (int i = 0; i < plan.rank; ++i) {
    const TransposePlan::Steps& steps = plan.steps[i];
    bits |= steps.step * (steps.*stride) | steps.last_start * (steps.*stride);
  }
  return bits % kPackBytes == 0;
}

}  // namespace

std::optional<TransposePlan> plan_transpose(const MoveProblem& problem, const DeviceInfo& device) {
  const Axes<2>& axes = problem.axes;
  const int width = problem.width;
  const Chain in(axes, MoveProblem::kIn);
  const Chain out(axes, MoveProblem::kOut);
  if (axes.rank == 1 || std::min(in.elements, out.elements) * width < 2 * kSectorBytes) return std::nullopt;
  if (in.axis[0] == out.axis[0]) {
    const int64_t run = axes.size[in.axis[0]] * width;
    const bool sectors = width == kPackBytes && run % kSectorBytes == 0;
    if (run >= (sectors ? kLongAlignedRunBytes : kLongRunBytes) || in.length == 1) return std::nullopt;
  }

  const Extents extents = choose_extents(problem, in, out, device);
  TransposePlan plan{};
  plan.tile = lay_out(problem, in, out, extents);
  plan.tiles = 1;
  const TileShape& tile = plan.tile;
  if (tile.out_run_bytes < kPackBytes) return std::nullopt;
  order_tiles(problem, in, out, extents, plan);
  plan.in_aligned =
      aligned(plan, problem.in, tile.in_runs, (tile.in_elements.count | tile.last_cut_elements) * width,
              &TransposePlan::Steps::in_stride);
  plan.out_aligned =
      aligned(plan, problem.out, tile.out_runs, tile.out_run_bytes, &TransposePlan::Steps::out_stride);
  return plan;
}

}  // namespace eaves::cuda
