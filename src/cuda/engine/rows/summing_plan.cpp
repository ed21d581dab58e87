#include "cuda/engine/rows/summing_plan.h"

#include "cuda/engine/rows/staging.h"

namespace eaves::cuda {
namespace {

/// Several blocks in turn on a multiprocessor let the quicker ones take more rows, if each has enough to repay
/// its start. On an H100 three took rms_norm_backward of 805 MB from 312 us to 283; four took 142 MB from 58
/// to 77.
constexpr int kMostWaves = 3;
constexpr int kLeastTurns = 15;

/// The warps of a block that fit beside so many bytes of shared memory, if each had the longest run.
int most_warps(int64_t taken, int64_t warp_bytes, const RowTraits& traits, const DeviceInfo& device) {
  const int threads = std::min(device.max_threads, summing_threads(traits.compute_width));
  const int exchanged = kMailboxBytes + 2 * device.max_cluster * traits.state_bytes;
  return at_most((device.max_shared_bytes - exchanged - taken) / warp_bytes, threads / kWarp);
}

/// Fits whole rows into a block, if they do, and returns how many. Runs are as long as can be held, and then
/// shortened to give work to the warps that would be left over.
int take_whole_rows(int64_t columns, int longest, const RowTraits& traits, const DeviceInfo& device,
                    RowPlan& plan) {
  const int64_t column_bytes = std::popcount(traits.shared) * traits.compute_width;
  const int64_t lane_bytes =
      std::popcount(traits.summed) * longest * traits.compute_width + column_bytes * kSummingChunk;
  const int warps =
      most_warps(column_bytes * columns, kWarp * lane_bytes + 2 * traits.state_bytes, traits, device);
  const int lanes = power_of_two(ceil_div<int64_t>(columns, longest), 2, kWarp);
  const auto least = ceil_div<int64_t>(columns, int64_t{lanes} * longest);
  if (least > warps) return 0;
  const int64_t segments = least == 1 ? 1 : warps / (warps / least);
  const int run = round_up(static_cast<int>(ceil_div(columns, lanes * segments)), kSummingChunk);
  plan.tree = {lanes, run, true, ceil_div<int64_t>(columns, int64_t{lanes} * run)};
  plan.slices = 1;
  plan.slice_segments = static_cast<int>(plan.tree.segments);
  return warps * kWarp / (plan.slice_segments * lanes);
}

/// Shares a row among the fewest blocks. The last one's last segments may be empty.
void take_slices(int64_t columns, int longest, const RowTraits& traits, const DeviceInfo& device,
                 RowPlan& plan) {
  const int lane_bytes = std::popcount(traits.summed | traits.shared) * longest * traits.compute_width;
  const int lanes = kWarp * most_warps(0, kWarp * lane_bytes + 2 * traits.state_bytes, traits, device);
  const auto slices = ceil_div<int64_t>(columns, lanes * longest);
  const int run = round_up(static_cast<int>(ceil_div(columns, slices * lanes)), kSummingChunk);
  plan.slice_segments = static_cast<int>(ceil_div(columns, slices * kWarp * run));
  plan.slices = slices;
  plan.tree = {kWarp, run, true, slices * plan.slice_segments};
}

/// Returns the bytes of shared memory.
int lay_out_strips(const RowJob& job, const RowTraits& traits, RowPlan& plan) {
  const int strip_bytes = plan.tree.run * kWarp * traits.compute_width;
  int bytes = 0;
  for (int array = 0; array < kMaxRowOperands; ++array) {
    const RowJob::Operand& operand = job.operands[array];
    const bool is_summed = (traits.summed >> array & 1) != 0;
    const bool is_shared = (traits.shared >> array & 1) != 0;
    Staging& staging = plan.operands[array];
    staging.offset = bytes;
    bytes += strip_bytes * (is_summed ? plan.grid.threads / kWarp : is_shared ? plan.row_teams : 0);
    if (operand.data == nullptr) continue;
    staging.type = operand.type;
    staging.width = size_of(operand.type);
    staging.column_stride = operand.column_stride * staging.width;
    staging.aligned_quads = true;
    if (is_summed) {
      staging.mover = Mover::sums;
    } else if (is_shared) {
      staging.mover = Mover::strided;
    } else {
      staging.mover = Mover::spans;
      staging.aligned_quads =
          job.columns % kQuad == 0 && row_start_bits(job, array) % (kQuad * staging.width) == 0;
    }
  }
  plan.states_offset = bytes + kMailboxBytes;
  return plan.states_offset + 2 * (plan.grid.threads / kWarp + plan.grid.cluster) * traits.state_bytes;
}

/// Starting a block costs instructions, and more of them the wider its rows. Where those are already the bound,
/// three waves lost up to 11 points of a copy against one.
bool repays_waves(const RowPlan& plan, const RowTraits& traits, int longest) {
  const bool aligned = std::ranges::none_of(
      plan.operands, [](const Staging& of) { return of.mover == Mover::spans && !of.aligned_quads; });
  const bool meets_often = traits.reductions > 1 && plan.tree.segments > 1 && plan.tree.run < longest;
  return aligned && !meets_often && plan.tile_rows >= 2 * traits.reductions;
}

/// How many blocks, or sets of a row's blocks, should share the tiles.
int64_t tile_takers(int64_t tiles, const RowPlan& plan, const RowTraits& traits, int longest,
                    const DeviceInfo& device) {
  if (plan.driver == RowDriver::cluster) return device.resident_clusters(plan.grid.cluster);
  // In a single wave, up to half the multiprocessors would have no slice.
  if (plan.driver == RowDriver::split)
    return std::max<int64_t>(1, kMostWaves * device.multiprocessors / plan.slices);
  if (device.has_fast_memory() || !repays_waves(plan, traits, longest)) return device.multiprocessors;
  const auto turns = ceil_div<int64_t>(tiles, device.multiprocessors);
  return device.multiprocessors * std::clamp<int64_t>(turns / kLeastTurns, 1, kMostWaves);
}

}  // namespace

RowPlan plan_summing(const RowJob& job, const RowTraits& traits, const DeviceInfo& device) {
  const int longest = kSummingRunBytes / size_of(job.operands[0].type);
  RowPlan plan{};
  plan.held = true;
  const int most_rows = take_whole_rows(job.columns, longest, traits, device, plan);
  if (most_rows == 0) take_slices(job.columns, longest, traits, device, plan);
  plan.driver = plan.slices > device.max_cluster ? RowDriver::split
                : plan.slices > 1                ? RowDriver::cluster
                : plan.tree.segments > 1         ? RowDriver::block
                                                 : RowDriver::warp;
  if (plan.driver == RowDriver::cluster) plan.grid.cluster = static_cast<int>(plan.slices);
  plan.row_teams = plan.slice_segments;
  plan.band_rows = job.rows.count();
  const int row_threads = plan.row_teams * plan.tree.lanes;
  const int rows = at_most(ceil_div<int64_t>(plan.band_rows, device.multiprocessors), std::max(1, most_rows));
  plan.grid.threads = round_up(rows * row_threads, kWarp);
  plan.tile_rows = plan.rows_at_once = plan.grid.threads / row_threads;
  plan.grid.shared_bytes = lay_out_strips(job, traits, plan);
  const auto tiles = ceil_div<int64_t>(plan.band_rows, plan.tile_rows);
  plan.tasks = tiles * plan.slices;
  const int64_t turns = ceil_div(tiles, tile_takers(tiles, plan, traits, longest, device));
  plan.grid.blocks = ceil_div(tiles, std::min<int64_t>(turns, kMostSummingTurns)) * plan.slices;
  return plan;
}

}  // namespace eaves::cuda
