#include <gtest/gtest.h>

#include "cuda/select/plan.h"
#include "plan/devices.h"

namespace eaves::cuda {
namespace {

TopKProblem top_k_of(DType type, int64_t rows, int64_t columns, int k) {
  TopKProblem problem{};
  problem.x.type = type;
  problem.k = k;
  problem.columns = columns;
  problem.column_stride[TopKProblem::kX] = 1;
  problem.rows = {1, {rows}, {{columns}, {k}, {k}}};
  return problem;
}

bool can_run(const SelectPlan& plan, const TopKProblem& problem, const DeviceInfo& device) {
  const Grid& grid = plan.grid;
  if (plan.driver == SelectDriver::warp_list) {
    const int width = size_of(problem.x.type);
    const int entries = plan.warp_bytes / (2 * width);
    return plan.form == RowForm::packed && grid.shared_bytes <= device.max_shared_bytes &&
           entries <= 1 << kWarpListBits && problem.columns <= entries * kPackBytes / width &&
           kept_packs(problem.k) * kPackBytes / width < entries;
  }
  if (plan.driver == SelectDriver::warp_registers) {
    const int lanes = plan.form == RowForm::packed ? kPackBytes / size_of(problem.x.type) : 2;
    return problem.k <= kWarp && problem.columns <= plan.lane_packs * kWarp * lanes;
  }
  return grid.threads >= kWarp && grid.threads <= std::min(device.max_threads, most_crew_threads(plan.form)) &&
         grid.cluster <= device.max_cluster && grid.shared_bytes <= device.max_shared_bytes &&
         grid.blocks == problem.rows.count() * grid.cluster && plan.capacity >= problem.k &&
         plan.most_bounded <= grid.threads && 1 << plan.digit_bits <= grid.threads &&
         (problem.columns - 1) >> plan.column_bits == 0;
}

TEST(SelectPlan, EveryPlanCanRun) {
  for (const DeviceInfo& device : kDevices) {
    for (const DType type : {DType::bf16, DType::f32, DType::f64}) {
      for (int64_t columns = 1; columns < int64_t{1} << 34; columns += 1 + columns / 2) {
        for (const int64_t rows : {1, 7, 64, 600, 1 << 20}) {
          for (int k = 1; k <= std::min<int64_t>(columns, 2048); k += 1 + k / 2) {
            const TopKProblem problem = top_k_of(type, rows, columns, k);
            const SelectPlan plan = plan_top_k(problem, device);
            ASSERT_TRUE(can_run(plan, problem, device))
                << rows << " x " << columns << ", k " << k << ": " << plan;
          }
        }
      }
    }
  }
}

TEST(SelectPlan, OneVocabularyGetsAllTheThreadsThatCanMeet) {
  const TopKProblem problem = top_k_of(DType::f32, 1, 128256, 50);
  EXPECT_EQ(plan_top_k(problem, kH100).grid.cluster, kH100.max_cluster);
  EXPECT_EQ(plan_top_k(problem, kA100).grid.threads, kA100.max_threads);
}

TEST(SelectPlan, ManyRowsAreReadOnceByABlockEach) {
  for (const int64_t columns : {32000, 260000}) {
    const SelectPlan plan = plan_top_k(top_k_of(DType::bf16, (1 << 27) / columns, columns, 64), kH100);
    EXPECT_EQ(plan.grid.cluster, 1) << plan;
    EXPECT_EQ(plan.most_bounded, 64) << plan;
  }
}

TEST(SelectPlan, OnlyManyRowsOfMiddlingLengthGetAWarpEach) {
  EXPECT_EQ(plan_top_k(top_k_of(DType::bf16, 30000, 4000, 64), kH100).driver, SelectDriver::warp_list);
  EXPECT_EQ(plan_top_k(top_k_of(DType::bf16, 3, 4000, 64), kH100).driver, SelectDriver::crew);
}

TEST(SelectPlan, ARouterRowIsHeldByAWarp) {
  EXPECT_EQ(plan_top_k(top_k_of(DType::bf16, 4096, 256, 8), kH100).lane_packs, 1);
}

TEST(TakePlan, LongRowsMoveInPacksAtAnyAlignment) {
  for (const int64_t bytes : {8192, 8190, 777}) {
    TakeProblem problem{};
    problem.index_bytes = problem.run_bytes = bytes;
    problem.runs = {1, {100}, {{bytes}, {0}, {1}}};
    const TakePlan plan = plan_take(problem);
    EXPECT_EQ(plan.width, kPackBytes) << plan;
    EXPECT_EQ(plan.shifted, bytes % kPackBytes != 0) << plan;
    EXPECT_GE(plan.grid.blocks * kTakeThreads * kTakeUnroll * kPackBytes, 100 * bytes) << plan;
  }
}

TEST(TakePlan, ATransposedTableIsTakenInStripsOfColumns) {
  TakeProblem problem{};
  problem.index_bytes = problem.run_bytes = 2;
  problem.runs = {2, {500, 4000}, {{8000, 2}, {0, 60000}, {1, 0}}};
  const Axes<3> runs = plan_take(problem).runs;
  ASSERT_EQ(runs.rank, 3);
  EXPECT_EQ(std::vector(runs.size, runs.size + 3), (std::vector<int64_t>{125, 500, 32}));
  EXPECT_EQ(runs.stride[TakeProblem::kX][0], 32 * 60000);
}

}  // namespace
}  // namespace eaves::cuda
