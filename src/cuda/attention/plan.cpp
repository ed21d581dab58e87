#include "cuda/attention/plan.h"

namespace eaves::cuda {

// Tuned on an H100.
TokenSplit split_tokens(int64_t runs, int64_t blocks, const DeviceInfo& device) {
  // More blocks than a cluster holds need a merge, which pays if it spares each over so many runs.
  constexpr int64_t kMergeRuns = 64;
  // No block gets more while the blocks are few, lest one long sequence hold up the rest.
  constexpr int64_t kLongRuns = 512;
  const int64_t multiprocessors = device.multiprocessors;
  const int64_t most = std::max<int64_t>(1, runs / 4);
  // Two blocks fit a multiprocessor. Halving them evens out the last of a few waves.
  const bool halve =
      blocks <= multiprocessors || (blocks > 2 * multiprocessors && blocks < 6 * multiprocessors);
  // Half the multiprocessors can keep the memory busy.
  const int64_t to_fill = std::min(most, std::max<int64_t>(multiprocessors / 2 / blocks, halve ? 2 : 1));
  const int64_t wanted = std::max(to_fill, std::min(runs / kLongRuns, 16 * multiprocessors / blocks));
  const int64_t largest_cluster = std::min(device.max_cluster, kAttentionWarps);
  const auto cluster =
      static_cast<int>(std::bit_floor(static_cast<unsigned>(std::min(to_fill, largest_cluster))));
  if (runs / cluster - runs / wanted > kMergeRuns) return {wanted, 1};
  return {1, cluster};
}

}  // namespace eaves::cuda
