#include <gtest/gtest.h>

#include "cuda/attention/plan.h"
#include "plan/devices.h"

namespace eaves::cuda {
namespace {

/// Whether the blocks can be launched, cover the rows, and have a thread for each share of them.
bool covers(const MergePlan& plan, const MergeShape& shape) {
  return plan.grid.threads <= kMergeThreads && plan.grid.threads % kWarp == 0 &&
         kWarp % plan.part_threads == 0 && plan.pack_threads >= 1 &&
         plan.rows_per_block * plan.pack_threads * plan.part_threads <= plan.grid.threads &&
         plan.grid.blocks == ceil_div(shape.rows, plan.rows_per_block) &&
         plan.one_batch == (shape.parts <= int64_t{kMergeBatch} * plan.part_threads);
}

TEST(MergePlan, CoversAnyShapeInAnOrderThatOnlyThePartsDecide) {
  for (const DeviceInfo& device : kDevices) {
    for (int64_t parts = 0; parts < int64_t{1} << 33; parts += 1 + parts) {
      const int part_threads = plan_merge({1, parts, 1, MergeLayout::aligned}, device).part_threads;
      for (int64_t rows = 1; rows < int64_t{1} << 31; rows += 1 + 4 * rows) {
        for (int64_t packs = 0; packs < 1 << 30; packs += 1 + 2 * packs) {
          for (const auto layout : {MergeLayout::aligned, MergeLayout::ragged, MergeLayout::transposed}) {
            const MergeShape shape{rows, parts, packs, layout};
            const MergePlan plan = plan_merge(shape, device);
            ASSERT_TRUE(covers(plan, shape) && plan.part_threads == part_threads)
                << rows << " rows, " << parts << " parts, " << packs << " packs: " << plan;
          }
        }
      }
    }
  }
}

TEST(MergePlan, FewRowsGetABlockEachAndNoLoop) {
  EXPECT_EQ(testing::PrintToString(plan_merge({32, 64, 16, MergeLayout::aligned}, kH100)),
            "32 blocks of 1 rows x 16 packs x 16 parts, one batch");
}

TEST(MergePlan, AWarpReadsWholeSectorsOfTransposedParts) {
  const MergePlan plan = plan_merge({1 << 20, 4, 16, MergeLayout::transposed}, kH100);
  EXPECT_GE(plan.rows_per_block * sizeof(std::uint16_t), kSectorBytes) << plan;
  EXPECT_GE(plan.pack_threads * kPackBytes, kSectorBytes) << plan;
}

}  // namespace
}  // namespace eaves::cuda
