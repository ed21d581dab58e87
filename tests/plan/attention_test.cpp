#include <gtest/gtest.h>

#include "cuda/attention/plan.h"
#include "plan/devices.h"

namespace eaves::cuda {
namespace {

TEST(AttentionPlan, SplitsCanBeLaunchedAndLeaveNoBlockWithoutTokens) {
  for (const DeviceInfo& device : kDevices) {
    for (int64_t runs = 1; runs < int64_t{1} << 28; runs += 1 + runs / 3) {
      for (int64_t blocks = 1; blocks < 1 << 20; blocks += 1 + blocks / 3) {
        const auto [parts, cluster] = split_tokens(runs, blocks, device);
        const bool valid = parts >= 1 && std::has_single_bit(static_cast<unsigned>(cluster)) &&
                           cluster <= std::min(device.max_cluster, kAttentionWarps) &&
                           (parts == 1 || cluster == 1) && parts * cluster <= runs;
        ASSERT_TRUE(valid) << runs << " runs, " << blocks << " blocks: " << parts << " x " << cluster;
      }
    }
  }
}

TEST(AttentionPlan, OneLongSequenceSpreadsOverHalfTheGpu) {
  for (const DeviceInfo& device : {kH100, kA100}) {
    const auto [parts, cluster] = split_tokens(8192, 1, device);
    EXPECT_GE(parts * cluster, device.multiprocessors / 2);
  }
}

TEST(AttentionPlan, ShortSequencesNeedNoMerge) {
  for (int64_t blocks = 1; blocks <= 4096; blocks *= 2) EXPECT_EQ(split_tokens(64, blocks, kH100).parts, 1);
}

TEST(AttentionPlan, ALargeBatchIsNotSplit) {
  const auto [parts, cluster] = split_tokens(256, 4096, kH100);
  EXPECT_EQ(parts * cluster, 1);
}

}  // namespace
}  // namespace eaves::cuda
