#include <gtest/gtest.h>

#include "cuda/linear/plan.h"
#include "plan/devices.h"

namespace eaves::cuda {
namespace {

constexpr ChunkFormat kHalves{.x_pitch = 128, .groups = 0, .zeros = false, .sum_bytes = 4, .x_tile_counts = 15};
constexpr ChunkFormat kNibbles{.x_pitch = 512, .groups = 2, .zeros = true, .sum_bytes = 4, .x_tile_counts = 15};
/// The most shared memory that any format asks for.
constexpr ChunkFormat kNarrowNibbles{
    .x_pitch = 512, .groups = 16, .zeros = true, .sum_bytes = 4, .x_tile_counts = 2};
constexpr ChunkFormat kDoubles{.x_pitch = 128, .groups = 0, .zeros = false, .sum_bytes = 8, .x_tile_counts = 1};

void expect_fits(const LinearShape& shape, const LinearPlan& plan, const DeviceInfo& device) {
  const bool fits = plan.grid.shared_bytes <= device.max_shared_bytes &&
                    plan.grid.cluster <= device.max_cluster &&
                    plan.grid.threads <= max_warps_for(plan.x_tiles) * kWarp &&
                    (shape.chunk.x_tile_counts & plan.x_tiles) != 0 && plan.early_bytes <= shape.row_bytes;
  const bool covers =
      int64_t{plan.steps} * plan.slices * kWeightChunkBytes >= shape.row_bytes &&
      plan.grid.blocks / plan.grid.cluster / plan.slots.value() * plan.tile_rows.value() >= shape.outputs &&
      (shape.routed || int64_t{plan.slots.value()} * plan.batch_rows >= shape.rows);
  EXPECT_TRUE(fits && covers) << plan;
}

TEST(LinearPlan, FitsTheDeviceAndSlicesAlikeForAnyNumberOfRows) {
  for (const DeviceInfo& device : kDevices) {
    for (const ChunkFormat& chunk : {kHalves, kNibbles, kNarrowNibbles, kDoubles}) {
      for (const int64_t outputs : {1, 100, 2880, 4096, 28672, 262144}) {
        for (const int64_t row_bytes : {0, 16, 1440, 8192, 1 << 24}) {
          for (const int64_t experts : {1, 128}) {
            LinearShape shape{chunk, outputs, row_bytes, 1, experts > 1, experts};
            const int slices = plan_linear(shape, device).slices;
            for (const int64_t rows : {1, 8, 9, 32, 33, 64, 1000, 100000}) {
              shape.rows = rows;
              const LinearPlan plan = plan_linear(shape, device);
              expect_fits(shape, plan, device);
              EXPECT_EQ(plan.slices, slices);
            }
          }
        }
      }
    }
  }
}

TEST(LinearPlan, FillsTheDeviceAndReadsOnlyAShortWeightTwiceUpTo64Rows) {
  for (const ChunkFormat& chunk : {kHalves, kNibbles}) {
    for (const int64_t outputs : {2048, 4096, 6144, 28672, 128256}) {
      for (const int64_t rows : {1, 16, 64}) {
        const LinearPlan plan = plan_linear({chunk, outputs, 8192, rows}, kH100);
        EXPECT_LE(plan.slots.value(), rows > 16 && outputs <= 4096 ? 2 : 1) << plan;
        EXPECT_GE(plan.grid.blocks, 64) << plan;
      }
    }
  }
}

TEST(LinearPlan, TakesFewerRowsAtATimeToKeepAClusterSmall) {
  const LinearPlan plan = plan_linear({kNibbles, 4096, 14336 / 2, 64}, kH200);
  EXPECT_EQ(plan.batch_rows, 32) << plan;
  EXPECT_EQ(plan.grid.cluster, 2) << plan;
}

TEST(LinearPlan, AMultiprocessorHasRoomForItsShareOfOneWaveAndNoMore) {
  constexpr int kMultiprocessorBytes = 228 << 10;
  constexpr int kReservedBytes = 1024;
  for (const int64_t outputs : {2048, 4096, 6144, 16384, 28672}) {
    const LinearPlan plan = plan_linear({kHalves, outputs, 8192, 1}, kH100);
    EXPECT_EQ(kMultiprocessorBytes / (plan.grid.shared_bytes + kReservedBytes),
              ceil_div<int64_t>(plan.grid.blocks, kH100.multiprocessors))
        << plan;
  }
}

}  // namespace
}  // namespace eaves::cuda
