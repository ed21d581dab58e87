#include "cuda/engine/map/transpose_plan.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include "cuda/plan/banks.h"

namespace eaves::cuda {
namespace {

/// Shared runs this long may be gathered directly: if they are whole sectors, if they are not, and if they are
/// of bytes and lie along several axes.
constexpr int kLongAlignedRunBytes = 256;  // H100
constexpr int kLongRunBytes = 2048;        // H100
constexpr int kLongRunOfBytes = 6144;      // H200
/// Tiles took runs of 25 bytes two to seven times as fast as packs did (H200).
constexpr int kLeastRunBytes = 20;
constexpr int kMaxInRunBytes = kWarp * kPackBytes;
/// What the kernel keeps in shared memory about each run.
constexpr int kRunRecordBytes = 16;

using SharedStrides = std::array<int, kMaxAxes>;

/// Lays the output's runs out in shared memory, each as misaligned as it is in the output.
SharedStrides lay_out_output(const MoveProblem& problem, const ContiguousAxes& in, const ContiguousAxes& out,
                             const Extents& extents, TileShape& tile) {
  const Axes<2>& axes = problem.axes;
  SharedStrides shared_stride{};
  int span = problem.width;
  for (int i = 0; i < out.length; ++i) {
    const int axis = out.axis[i];
    shared_stride[axis] = span;
    span *= static_cast<int>(extents[axis]);
    if (extents[axis] < axes.size[axis]) break;
  }
  tile.out_run_bytes = span;
  const auto repeat_along = [&](int axis) {
    if (extents[axis] == 1 || shared_stride[axis] != 0) return;
    const int64_t stride = axes.stride[MoveProblem::kOut][axis] * problem.width;
    int pitch = span + static_cast<int>((stride - span) & (kPackBytes - 1));
    if (pitch % (2 * kPackBytes) == 0) pitch += kPackBytes;  // so that neighbouring runs start in other banks
    shared_stride[axis] = pitch;
    span = pitch * static_cast<int>(extents[axis]);
    tile.out_runs.push(extents[axis], pitch, stride);
  };
  for (int i = 0; i < in.length; ++i) repeat_along(in.axis[i]);
  for (int axis = axes.rank - 1; axis >= 0; --axis) repeat_along(axis);
  tile.shared_bytes = round_up(span + kPackBytes, kLineBytes);
  return shared_stride;
}

/// Finds the input's runs, and cuts them to at most a pack for each lane of a warp.
void lay_out_input(const MoveProblem& problem, const ContiguousAxes& in, Extents unread,
                   const SharedStrides& shared_stride, TileShape& tile) {
  const Axes<2>& axes = problem.axes;
  const auto stride = [&](int axis) { return axes.stride[MoveProblem::kIn][axis] * problem.width; };
  int cut_axis = 0;
  int cuts = 1;
  int cut = 0;
  int excess = 0;
  for (int i = 0; i < in.length && unread[in.axis[i]] > 1; ++i) {
    cut_axis = in.axis[i];
    const auto extent = static_cast<int>(std::exchange(unread[cut_axis], 1));
    const int inner_bytes = tile.in_elements.count * problem.width;
    const int most = kMaxInRunBytes / inner_bytes;
    cut = extent;
    if (extent > most) {
      const int unit = kPackBytes / std::gcd(kPackBytes, inner_bytes);
      const int step = unit <= most ? unit : 1;
      cut = round_up(ceil_div(extent, ceil_div(extent, most / step * step)), step);
      cuts = ceil_div(extent, cut);
      excess = cuts * cut - extent;
    }
    if (cut > 1) tile.in_elements.push(cut, shared_stride[cut_axis], stride(cut_axis));
    if (cut < axes.size[cut_axis]) break;
  }
  // In the output's order, so that neighbouring runs meet in the tile.
  for (int axis = axes.rank - 1; axis >= 0; --axis) {
    if (unread[axis] > 1) tile.in_runs.push(unread[axis], shared_stride[axis], stride(axis));
  }
  tile.last_cut_first_run = (cuts - 1) * tile.in_runs.count;
  tile.last_cut_shift = {-excess * stride(cut_axis), -excess * shared_stride[cut_axis]};
  if (cuts > 1) tile.in_runs.push(cuts, cut * shared_stride[cut_axis], cut * stride(cut_axis));
}

/// Simulates the first warp's first store in each way, and keeps the cheapest.
Scatter plan_scatter(const TileShape& tile, int width, int threads) {
  Scatter scatter{};
  scatter.lanes = kPackBytes / width;
  const int packs = ceil_div(tile.in_elements.count, scatter.lanes);
  scatter.packs = SmallDivisor(packs);
  const bool runs_meet = tile.in_runs.rank > 0 && tile.in_runs.axis[0].shared_stride < kPackBytes / 2;
  scatter.interleave_log2 = runs_meet && width < 4 ? 2 : 0;
  scatter.run_step = threads / (packs << scatter.interleave_log2) << scatter.interleave_log2;
  scatter.swizzle_shift = Scatter::kNoSwizzle;

  std::array<int, kWarp> addresses{};
  const auto simulate = [&](int skew) {
    scatter.skew = skew;
    for (int lane = 0; lane < kWarp; ++lane) {
      const auto [run, pack] = scatter.coordinates(lane);
      addresses[lane] =
          tile.in_runs.locate(run).shared + tile.in_elements.locate(scatter.element(tile, pack, 0)).shared;
    }
  };
  const auto conflicts = [&](int shift) {
    return bank_conflicts([&](int lane) { return packs_traded(addresses[lane], shift); });
  };
  simulate(0);
  const int plain = conflicts(Scatter::kNoSwizzle);
  if (plain == 1) return scatter;
  const int shift = std::ranges::min({Scatter::kNoSwizzle, 3, 4, 5, 6, 7, 8}, {}, conflicts);
  if (width == 1) {
    const int tolerated = std::max(2, conflicts(shift));
    simulate(Scatter::kSkew);
    const int skewed = conflicts(Scatter::kNoSwizzle);
    if (skewed < plain && skewed <= tolerated) return scatter;
    scatter.skew = 0;
    if (plain <= tolerated) return scatter;
  }
  scatter.swizzle_shift = shift;
  return scatter;
}

/// Tiles that share sectors run close in time, so that the sectors meet in L2.
void order_tiles(const MoveProblem& problem, const ContiguousAxes& in, const ContiguousAxes& out,
                 const Tiling& tiling, TransposePlan& plan) {
  const Axes<2>& axes = problem.axes;
  Extents extents = tiling.extents;
  const int along_out = out.first_split(axes, extents);
  const int along_in = in.first_split(axes, extents);
  plan.overlapping = -1;
  plan.grid.blocks = 1;
  const auto add = [&](int axis) {
    if (axis < 0 || extents[axis] == axes.size[axis]) return;
    auto step = static_cast<int>(extents[axis]);
    if (tiling.overlap > 0 && axis == along_out) {
      step -= tiling.overlap;
      plan.overlapping = plan.rank;
    }
    const int64_t last_start = axes.size[axis] - extents[axis];
    const int64_t count = ceil_div<int64_t>(last_start, step) + 1;
    plan.steps[plan.rank++] = {SmallDivisor(count), step, last_start,
                               axes.stride[MoveProblem::kIn][axis] * problem.width,
                               axes.stride[MoveProblem::kOut][axis] * problem.width};
    plan.grid.blocks *= count;
    extents[axis] = axes.size[axis];
  };
  if (tiling.follows_input) add(along_in);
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

std::optional<TransposePlan> plan_for_tiling(const MoveProblem& problem, const ContiguousAxes& in,
                                             const ContiguousAxes& out, const Tiling& tiling) {
  const int width = problem.width;
  TransposePlan plan{};
  TileShape& tile = plan.tile;
  lay_out_input(problem, in, tiling.extents, lay_out_output(problem, in, out, tiling.extents, tile), tile);
  const int in_run_bytes = tile.in_elements.count * width;
  if (std::min(in_run_bytes, tile.out_run_bytes) < kPackBytes) return std::nullopt;
  plan.scatter = plan_scatter(tile, width, tiling.threads);
  // An even number, so that a sector's two packs go in one store.
  plan.out_packs = SmallDivisor(round_up(tile.out_run_bytes / kPackBytes, 2));
  order_tiles(problem, in, out, tiling, plan);
  plan.in_aligned = aligned(plan, problem.in, tile.in_runs, in_run_bytes | tile.last_cut_shift.global,
                            &TransposePlan::Steps::in_stride);
  plan.out_aligned =
      aligned(plan, problem.out, tile.out_runs, tile.out_run_bytes, &TransposePlan::Steps::out_stride);
  plan.in_end = width;
  for (int axis = 0; axis < problem.axes.rank; ++axis) {
    const int64_t reach = (tiling.extents[axis] - 1) * problem.axes.stride[MoveProblem::kIn][axis] * width;
    (reach < 0 ? plan.in_begin : plan.in_end) += reach;
  }
  plan.grid.threads = tiling.threads;
  plan.grid.shared_bytes = tile.shared_bytes + (tile.in_runs.count + tile.out_runs.count) * kRunRecordBytes +
                           plan.scatter.packs.value() * plan.scatter.lanes * static_cast<int>(sizeof(int));
  return plan;
}

bool is_broadcast(const Axes<2>& axes) {
  return std::ranges::count(std::span(axes.stride[MoveProblem::kIn]).first(axes.rank), 0) > 0;
}

/// Whether runs that both arrays share are best copied directly. On an H200, long bf16 runs reached 21% of a
/// copy so without `stores_packs`, and 48 to 73% along several axes. Tiles reached about 78%.
bool copying_pays(const MoveProblem& problem, const ContiguousAxes& in, const ContiguousAxes& out,
                  DirectCopy direct) {
  const int width = problem.width;
  const int64_t run = problem.axes.size[in.axis[0]] * width;
  if (width == kPackBytes)
    return in.length == 1 || run >= (run % kSectorBytes == 0 ? kLongAlignedRunBytes : kLongRunBytes);
  // Tiles took a repeated row of five f32 at a quarter of the speed.
  if (in.length == 1 && is_broadcast(problem.axes)) return true;
  // Between two dense arrays, a tile joins short runs into long ones.
  if (direct.scatters_runs && std::min(in.length, out.length) == 1) return true;
  if (!direct.stores_packs) return false;
  if (run >= kLongRunBytes) return problem.axes.rank == 2 || (width == 1 && run >= kLongRunOfBytes);
  // A pack that spans two runs is gathered by element, which costs little if it has just two.
  return in.length == 1 && (run % kPackBytes == 0 || (2 * width == kPackBytes && problem.axes.rank == 2));
}

}  // namespace

std::optional<TransposePlan> plan_transpose(const MoveProblem& problem, DirectCopy direct,
                                            const DeviceInfo& device) {
  const Axes<2>& axes = problem.axes;
  const int width = problem.width;

  const ContiguousAxes in(axes, MoveProblem::kIn);
  const ContiguousAxes out(axes, MoveProblem::kOut);
  const int least_run = width == kPackBytes || is_broadcast(axes) ? 2 * kSectorBytes : kLeastRunBytes;
  if (axes.rank == 1 || std::min(in.elements, out.elements) * width < least_run) return std::nullopt;
  if (in.axis[0] == out.axis[0] && copying_pays(problem, in, out, direct)) return std::nullopt;
  const std::optional<Tiling> tiling = choose_tiling(problem, in, out, device);
  std::optional<TransposePlan> plan = tiling ? plan_for_tiling(problem, in, out, *tiling) : std::nullopt;
  if (plan && plan->grid.shared_bytes > device.max_shared_bytes) plan.reset();
  return plan;
}

}  // namespace eaves::cuda
