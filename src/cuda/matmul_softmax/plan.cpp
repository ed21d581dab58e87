#include "cuda/matmul_softmax/plan.h"

#include <limits>

namespace eaves::cuda {

int64_t split_columns_for(int64_t columns, int64_t bands, const DeviceInfo& device) {
  // So many keep the partials under 2% of the output.
  constexpr int64_t kFewest = 256;
  constexpr int64_t kMost = 1 << 20;
  // Every block reads what all the splits of its rows measured.
  constexpr int64_t kMostSplits = 128;
  const int64_t splits = std::clamp<int64_t>(2 * int64_t{device.multiprocessors} / bands, 1,
                                             std::clamp<int64_t>(columns / kFewest, 1, kMostSplits));
  return std::min(kMost, round_up(ceil_div(columns, splits), kScoreTileColumns));
}

std::optional<OnePassPlan> plan_one_pass(const OnePassShape& shape, const DeviceInfo& device) {
  // Measured on an H100: reading b takes as long as so many steps.
  constexpr int64_t kStartSteps = 3;
  constexpr int64_t kMostWaves = 16;
  constexpr int64_t kMostSteps = 1 << 16;
  const int64_t cluster = ceil_div(shape.warps, kOnePassWarps);
  if (cluster > std::min(kOnePassWarps, device.max_cluster)) return std::nullopt;
  const int64_t warps = ceil_div(shape.warps, cluster);
  // A cluster stays within one group of multiprocessors, and large ones leave some of each group idle.
  const int64_t usable = cluster > 2 ? device.multiprocessors * 15 / 16 : device.multiprocessors;
  const int64_t resident = std::max<int64_t>(1, usable * (kOnePassWarps / warps) / cluster);

  const int64_t steps = ceil_div(shape.rows, shape.step);
  int64_t best_steps = 0;
  int64_t best_time = std::numeric_limits<int64_t>::max();
  for (int64_t waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t band_steps =
        std::min(kMostSteps, ceil_div(steps, std::max<int64_t>(1, waves * resident / shape.batches)));
    const int64_t time =
        ceil_div(shape.batches * ceil_div(steps, band_steps), resident) * (kStartSteps + band_steps);
    if (time < best_time) {
      best_time = time;
      best_steps = band_steps;
    }
  }
  // A cluster's exchange costs most of what the second pass would. So it must have little else against it:
  // hidden columns that it cannot skip, a b that is read for few rows, or products that already fill the time.
  const bool brief = best_time <= 2 * kStartSteps;
  const bool handicapped = shape.causal || best_steps < 3 * kStartSteps || (shape.depth > 64 && cluster > 4);
  if (cluster > 1 && handicapped && !brief) return std::nullopt;
  return OnePassPlan{static_cast<int>(warps), static_cast<int>(cluster),
                     static_cast<int>(best_steps * shape.step)};
}

}  // namespace eaves::cuda
