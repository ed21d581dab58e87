#include <gtest/gtest.h>

#include "cuda/matmul_softmax/plan.h"
#include "plan/devices.h"

namespace eaves::cuda {
namespace {

TEST(MatmulSoftmaxPlan, SplitsAreWholeTilesWhoseColumnsFitAnInt) {
  for (const DeviceInfo& device : kDevices) {
    for (int64_t columns = 1; columns < int64_t{1} << 34; columns += 1 + columns / 3) {
      for (int64_t bands = 1; bands < 1 << 20; bands += 1 + bands / 2) {
        const int64_t split = split_columns_for(columns, bands, device);
        ASSERT_TRUE(split > 0 && split % kScoreTileColumns == 0 && split <= 1 << 20)
            << columns << " columns, " << bands << " bands: " << split;
        // Each split costs a pair of partials for each row.
        ASSERT_TRUE(split >= std::min<int64_t>(columns, 256)) << columns << " columns: " << split;
      }
    }
  }
}

TEST(MatmulSoftmaxPlan, ColumnsAreSplitOnlyToFillTheGpu) {
  EXPECT_GE(ceil_div(131072, split_columns_for(131072, 2, kH100)) * 2, kH100.multiprocessors);
  EXPECT_EQ(split_columns_for(131072, 2 * kH100.multiprocessors, kH100), 131072);
}

/// What the one-pass kernel assumes.
bool is_sound(const OnePassPlan& plan, const OnePassShape& shape, const DeviceInfo& device) {
  const bool holds_b =
      plan.warps * plan.cluster >= shape.warps && plan.warps * (plan.cluster - 1) < shape.warps;
  // Each of a row's four lanes in each warp sends its block's total to one other block.
  const bool reaches_all = plan.cluster <= std::min({4 * plan.warps, kOnePassWarps, device.max_cluster});
  return holds_b && reaches_all && plan.warps <= kOnePassWarps && plan.band_rows > 0 &&
         plan.band_rows % shape.step == 0;
}

TEST(MatmulSoftmaxPlan, OnePassHoldsAllOfBInOneCluster) {
  for (const DeviceInfo& device : kDevices) {
    for (int64_t warps = 1; warps <= 70; ++warps) {
      for (const int64_t batches : {1, 7, 128, 100000}) {
        for (int64_t rows = 1; rows < int64_t{1} << 33; rows = 7 * rows + 1) {
          const int depth = rows % 2 == 0 ? 64 : 128;
          const OnePassShape shape{batches, rows, warps, depth / 4, depth, batches == 7};
          const auto plan = plan_one_pass(shape, device);
          ASSERT_TRUE(plan ? is_sound(*plan, shape, device) : warps > kOnePassWarps)
              << batches << " x " << rows << " rows, " << warps << " warps";
        }
      }
    }
  }
}

TEST(MatmulSoftmaxPlan, AClusterIsUsedOnlyWhereItsExchangePays) {
  const OnePassShape plain{.batches = 32, .rows = 2048, .warps = 16, .step = 16, .depth = 64, .causal = false};
  const auto plan = plan_one_pass(plain, kH100);
  ASSERT_TRUE(plan);
  EXPECT_EQ(plan->cluster, 2);
  EXPECT_FALSE(plan_one_pass(plain, kA100));
  OnePassShape causal = plain;
  causal.causal = true;
  EXPECT_FALSE(plan_one_pass(causal, kH100));
}

}  // namespace
}  // namespace eaves::cuda
