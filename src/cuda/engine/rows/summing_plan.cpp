#include "cuda/engine/rows/summing_plan.h"

#include "cuda/engine/rows/staging.h"

namespace eaves::cuda {
namespace {

constexpr int kFloatBytes = sizeof(float);
/// Several blocks in turn on a multiprocessor let the quicker ones take more rows, if each has enough to repay
/// its start. On an H100 three took rms_norm_backward of 805 MB from 312 us to 283; four took 142 MB from 58
/// to 77.
constexpr int kMostWaves = 3;
constexpr int kLeastTurns = 15;

/// The warps of a block whose strips fit in shared memory, if each had the longest run.
int most_warps(int64_t columns, int longest, const RowTraits& traits, const DeviceInfo& device) {
  const int64_t column_bytes = std::popcount(traits.shared) * kFloatBytes;
  const int64_t warp_bytes =
      kWarp * (std::popcount(traits.summed) * longest * kFloatBytes + column_bytes * kSummingChunk) +
      2 * int64_t{traits.state_bytes};
  return static_cast<int>(std::clamp<int64_t>((device.max_shared_bytes - column_bytes * columns) / warp_bytes,
                                              0, std::min(device.max_threads, kSummingThreads) / kWarp));
}

/// Runs are as long as can be held, and then shortened to give work to the warps that would be left over.
std::optional<RowTree> plan_summing_tree(int64_t columns, int longest, int warps) {
  const int lanes = power_of_two(ceil_div<int64_t>(columns, longest), 2, kWarp);
  const auto least = ceil_div<int64_t>(columns, int64_t{lanes} * longest);
  if (least > warps) return std::nullopt;
  const int64_t segments = least == 1 ? 1 : warps / (warps / least);
  const int run = round_up(static_cast<int>(ceil_div(columns, lanes * segments)), kSummingChunk);
  return RowTree{lanes, run, true, ceil_div<int64_t>(columns, int64_t{lanes} * run)};
}

/// Returns the bytes of shared memory.
int lay_out_strips(const RowJob& job, const RowTraits& traits, RowPlan& plan) {
  const int strip_bytes = plan.tree.run * kWarp * kFloatBytes;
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
  plan.states_offset = bytes;
  return bytes + 2 * plan.grid.threads / kWarp * traits.state_bytes;
}

/// Starting a block costs instructions, and more of them the wider its rows. Where those are already the bound,
/// three waves lost up to 11 points of a copy against one.
bool repays_waves(const RowPlan& plan, const RowTraits& traits, int longest) {
  const bool aligned = std::ranges::none_of(
      plan.operands, [](const Staging& of) { return of.mover == Mover::spans && !of.aligned_quads; });
  const bool meets_often = traits.reductions > 1 && plan.tree.segments > 1 && plan.tree.run < longest;
  return aligned && !meets_often && plan.tile_rows >= 2 * traits.reductions;
}

}  // namespace

std::optional<RowPlan> plan_summing(const RowJob& job, const RowTraits& traits, const DeviceInfo& device) {
  if (traits.summed == 0 || traits.compute_width != kFloatBytes) return std::nullopt;
  const DType type = job.operands[0].type;
  for (int array = 0; array < kMaxRowOperands; ++array) {
    const RowJob::Operand& operand = job.operands[array];
    if ((((traits.read | traits.written) & ~traits.shared) >> array & 1) == 0) continue;
    if (operand.type != type || (operand.column_stride != 1 && job.columns > 1)) return std::nullopt;
  }
  const int longest = kSummingRunBytes / size_of(type);
  const int warps = most_warps(job.columns, longest, traits, device);
  const std::optional<RowTree> tree = plan_summing_tree(job.columns, longest, warps);
  if (!tree) return std::nullopt;

  RowPlan plan{};
  plan.held = true;
  plan.tree = *tree;
  plan.driver = tree->segments > 1 ? RowDriver::block : RowDriver::warp;
  plan.slices = 1;
  plan.slice_segments = plan.row_teams = static_cast<int>(tree->segments);
  plan.band_rows = job.rows.count();
  const int row_threads = plan.row_teams * tree->lanes;
  const int64_t share = ceil_div<int64_t>(plan.band_rows, device.multiprocessors);
  const int rows = static_cast<int>(std::min<int64_t>(warps * kWarp / row_threads, share));
  plan.grid.threads = round_up(rows * row_threads, kWarp);
  plan.tile_rows = plan.rows_at_once = plan.sum_rows = plan.grid.threads / row_threads;
  plan.grid.shared_bytes = lay_out_strips(job, traits, plan);
  plan.tasks = ceil_div<int64_t>(plan.band_rows, plan.tile_rows);
  const int64_t all_turns = ceil_div<int64_t>(plan.tasks, device.multiprocessors);
  const int64_t waves = device.has_fast_memory() || !repays_waves(plan, traits, longest)
                            ? 1
                            : std::clamp<int64_t>(all_turns / kLeastTurns, 1, kMostWaves);
  const int64_t turns = std::min<int64_t>(ceil_div(all_turns, waves), kMostSummingTurns);
  plan.grid.blocks = ceil_div(plan.tasks, turns);
  return plan;
}

}  // namespace eaves::cuda
