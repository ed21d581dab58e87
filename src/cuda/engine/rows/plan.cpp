#include "cuda/engine/rows/plan.h"

namespace eaves::cuda {
namespace {

/// A block of rows that each take a warp or less.
constexpr int kSharedBlockThreads = 128;  // H100
/// The largest block that a row gets before it is spread over a cluster.
constexpr int kPreferredThreads = 512;  // H100
/// Larger clusters are hard to place on a busy GPU.
constexpr int kBusyCluster = 8;  // H100

}  // namespace

Grid RowPlan::grid(int64_t rows, int rows_per_group) const {
  if (threads > kWarp || cluster > 1) return {rows * cluster, threads, kExchangeBytes, cluster};
  return {ceil_div<int64_t>(rows, kSharedBlockThreads / threads * rows_per_group), kSharedBlockThreads};
}

std::optional<RowPlan> plan_rows(const RowShape& shape, const DeviceInfo& device) {
  const auto slice_for = [&](int cluster) {
    return round_up<int64_t>(ceil_div<int64_t>(shape.columns, cluster), shape.lanes);
  };
  const auto threads_for = [&](int cluster) {
    return ceil_div<int64_t>(shape.packs(cluster == 1 ? shape.columns : slice_for(cluster)),
                             shape.packs_per_thread);
  };
  if (threads_for(1) <= kWarp)
    return RowPlan{power_of_two(threads_for(1), 1, kWarp), 1, static_cast<int>(slice_for(1))};
  if (threads_for(device.max_cluster) > device.max_threads) return std::nullopt;

  const int preferred = std::min<int>(kPreferredThreads, device.max_threads);
  const auto is_enough = [&](int cluster) {
    const int64_t threads = threads_for(cluster);
    if (threads > device.max_threads) return false;
    if (shape.rows * cluster < 4 * device.multiprocessors && threads > preferred) return false;
    if (shape.rows * cluster < device.multiprocessors) return threads <= preferred / 2;
    // One block that fills a multiprocessor beats two that must meet.
    return threads <= preferred || cluster >= kBusyCluster || (cluster == 1 && threads > 3 * preferred / 2);
  };
  int cluster = 1;
  while (cluster < device.max_cluster && !is_enough(cluster)) cluster *= 2;
  const auto threads =
      static_cast<int>(round_up<int64_t>(std::max<int64_t>(threads_for(cluster), kWarp + 1), kWarp));
  return RowPlan{threads, cluster, static_cast<int>(slice_for(cluster))};
}

}  // namespace eaves::cuda
