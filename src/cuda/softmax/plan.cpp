#include "cuda/softmax/plan.h"

#include <limits>

#include "cuda/plan/banks.h"

namespace eaves::cuda {
namespace {

constexpr int kApplyThreads = 256;
constexpr int kCrowdedThreads = 512;  // H100

constexpr int kStagedBytes = 10000;  // H100
/// What a lane spends on a row, on a column, and on each bank conflict of a column, in instructions.
constexpr int kRowCost = 150;     // H100
constexpr int kColumnCost = 10;   // H100
constexpr int kConflictCost = 4;  // H100

/// Tries longer runs and a larger team, in case the lanes of the tightest fit meet in few banks.
void avoid_conflicts(int columns, int width, int longest_run, StagedPlan& plan) {
  int least = std::numeric_limits<int>::max();
  for (const int team : {plan.team, std::min(kWarp, 2 * plan.team)}) {
    const int shortest = ceil_div(columns, team);
    for (int run = shortest; run <= std::min(longest_run, shortest + 3); ++run) {
      const int conflicts = bank_conflicts(
          [&](int lane) { return ((lane >> log2_of(team)) * columns + (lane & (team - 1)) * run) * width; });
      const int cost = team * (kRowCost + round_up(run, 4) * kColumnCost + run * conflicts * kConflictCost);
      if (cost < least) plan = {team, run, 0};
      least = std::min(least, cost);
    }
  }
}

}  // namespace

int64_t apply_slice(const RowShape& shape, const DeviceInfo& device) {
  const int64_t most =
      int64_t{std::min(device.max_threads, kApplyThreads)} * shape.packs_per_thread * shape.lanes;
  const auto even = round_up<int64_t>(ceil_div(shape.columns, ceil_div(shape.columns, most)), shape.lanes);
  return shape.aligned ? even : std::min(even, most - shape.lanes);
}

bool is_crowded(const RowShape& shape, const RowPlan& plan, const DeviceInfo& device) {
  return plan.threads * plan.cluster > kCrowdedThreads && shape.rows >= device.multiprocessors;
}

bool is_snug(const RowShape& shape, const RowPlan& plan, bool plain, const DeviceInfo& device) {
  // With one pack of 16-bit data to a thread, the reductions take longer than the memory does.
  const bool long_running =
      shape.rows * plan.threads > int64_t{8} * device.max_threads * device.multiprocessors;
  if (plain && long_running && shape.packs_per_thread == 1 && shape.lanes == kPackBytes / 2) return false;
  return 4 * shape.columns >= int64_t{3} * plan.threads * plan.cluster * shape.packs_per_thread * shape.lanes;
}

bool is_better_sliced(int64_t rows, int64_t columns, int width, const DeviceInfo& device) {
  constexpr int64_t kColumnsPerThread = 16;  // H100
  constexpr int64_t kBytesPerThread = 256;   // H100
  return columns > kColumnsPerThread * device.max_threads &&
         rows * columns * width > kBytesPerThread * device.max_threads * device.multiprocessors;
}

StagedPlan plan_staged_rows(const RowShape& shape, int width, const DeviceInfo& device) {
  const auto columns = static_cast<int>(shape.columns);
  StagedPlan plan{power_of_two(ceil_div<int64_t>(shape.packs(columns), shape.packs_per_thread), 1, kWarp), 0,
                  0};
  plan.run = round_up(ceil_div(columns, plan.team), shape.lanes);
  const bool fills_device = shape.rows * plan.team > int64_t{kStagedThreads} * device.multiprocessors;
  if (shape.lanes == 1 && fills_device) avoid_conflicts(columns, width, shape.packs_per_thread, plan);

  const int batch = kStagedThreads / plan.team;
  const int64_t spread = ceil_div<int64_t>(shape.rows, 4 * batch * device.multiprocessors);
  plan.rows_per_block =
      batch * static_cast<int>(std::min<int64_t>(spread, ceil_div(kStagedBytes, batch * columns * width)));
  return plan;
}

}  // namespace eaves::cuda
