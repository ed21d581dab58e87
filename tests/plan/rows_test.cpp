#include <gtest/gtest.h>

#include <random>
#include <sstream>
#include <tuple>

#include "cuda/engine/rows/plan.h"
#include "cuda/engine/rows/summing_plan.h"
#include "plan/devices.h"

namespace eaves::cuda {
namespace {

/// As softmax: it reads operand 0 and writes operand 1.
constexpr RowTraits kTraits{
    .compute_width = 4, .reductions = 1, .state_bytes = 8, .run_bytes = 128, .read = 1, .written = 2};

struct Matrix {
  int64_t rows;
  int64_t columns;
  DType type = DType::bf16;
  int64_t padding = 0;
  int shift = 0;
  bool transposed = false;
};

/// The result is contiguous. A plan reads no element, so only the addresses' low bits matter.
RowJob job_of(const Matrix& x) {
  alignas(kLineBytes) static std::byte memory[kLineBytes];
  RowJob job;
  job.columns = x.columns;
  job.operands[0] = {&memory[x.shift * size_of(x.type)], x.type, x.transposed ? x.rows + x.padding : 1};
  job.operands[1] = {memory, x.type, 1};
  push_axis(job.rows, x.rows, {x.transposed ? 1 : x.columns + x.padding, x.columns});
  return job;
}

RowPlan plan_of(const Matrix& x, const DeviceInfo& device = kH100) {
  return plan_rows(job_of(x), kTraits, device);
}

auto order(const RowTree& tree) { return std::tuple(tree.lanes, tree.run, tree.interleaved, tree.segments); }

class RandomRowPlans : public testing::Test {
 protected:
  int64_t any_size(int most_bits) {
    return 1 + static_cast<int64_t>(random_() % (1ULL << random_() % most_bits));
  }

  Matrix any_matrix() {
    return {any_size(20), any_size(24), random_() % 2 == 0 ? DType::bf16 : DType::f32, any_size(6) - 1,
            static_cast<int>(random_() % 8)};
  }

  std::mt19937_64 random_{13};  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
};

TEST_F(RandomRowPlans, FitTheDeviceAndCoverEveryElement) {
  for (const DeviceInfo& device : kDevices) {
    for (int i = 0; i < 3000; ++i) {
      Matrix x = any_matrix();
      x.transposed = i % 3 == 0;
      const RowPlan plan = plan_of(x, device);
      const bool fits = plan.grid.threads % kWarp == 0 &&
                        plan.grid.threads <= resident_row_threads(4, device.architecture) &&
                        plan.grid.shared_bytes <= device.max_shared_bytes &&
                        (plan.grid.cooperative || plan.grid.cluster <= device.max_cluster) &&
                        plan.grid.blocks % plan.grid.cluster == 0;
      const bool covers = plan.tasks / plan.slices * plan.tile_rows >= x.rows &&
                          (plan.grid.cooperative || plan.grid.blocks == plan.tasks) &&
                          plan.slices * plan.slice_segments * plan.tree.segment() >= x.columns;
      ASSERT_TRUE(fits && covers) << x.rows << " x " << x.columns << ": " << plan;
    }
  }
}

TEST_F(RandomRowPlans, CooperateOnlyWhereAllBlocksRunAtOnce) {
  int cooperative = 0;
  for (const DeviceInfo& device : kDevices) {
    for (int i = 0; i < 3000; ++i) {
      const RowPlan plan = plan_of(any_matrix(), device);
      if (!plan.grid.cooperative) continue;
      ++cooperative;
      const auto each = ceil_div<int64_t>(plan.grid.blocks, device.multiprocessors);
      ASSERT_TRUE(!device.has_hopper_features() && std::has_single_bit<unsigned>(plan.grid.cluster)) << plan;
      ASSERT_LE(each * plan.grid.threads, resident_row_threads(4, device.architecture)) << plan;
      ASSERT_LE(each * (plan.grid.shared_bytes + 1024), device.pooled_shared_bytes()) << plan;
    }
  }
  EXPECT_GT(cooperative, 100);
}

TEST(RowPlan, AVocabularyIsReadOnceOnEveryCardWithTheSharedMemoryOfAnA100) {
  for (const DeviceInfo& device : {kH100, kA100}) {
    for (const int64_t columns : {50257, 128256, 151936, 201088, 262144}) {
      for (const DType type : {DType::bf16, DType::f32})
        EXPECT_NE(plan_of({1024, columns, type}, device).driver, RowDriver::split) << columns;
    }
  }
}

TEST_F(RandomRowPlans, SumInAnOrderThatIgnoresBatchAddressAndPitch) {
  for (int i = 0; i < 3000; ++i) {
    const Matrix x = any_matrix();
    const RowPlan alone = plan_of({1, x.columns, x.type});
    ASSERT_EQ(order(plan_of(x).tree), order(alone.tree)) << plan_of(x) << "\nalone " << alone;
  }
}

TEST_F(RandomRowPlans, CallQuadsAlignedOnlyIfThoseOfEveryRowAre) {
  for (int i = 0; i < 3000; ++i) {
    Matrix x = any_matrix();
    x.columns = round_up<int64_t>(x.columns, kQuad);
    RowJob job = job_of(x);
    const int64_t gap = any_size(4);
    push_axis(job.rows, 3, {x.rows * (x.columns + x.padding) + gap, x.rows * x.columns});
    swap_axes(job.rows, 0, 1);
    const RowPlan plan = plan_rows(job, kTraits, kH100);
    if (!plan.held && plan.operands[0].mover != Mover::spans) continue;
    ASSERT_EQ(plan.operands[0].aligned_quads, (x.shift | x.padding | gap) % kQuad == 0) << plan;
  }
}

TEST(RowPlan, LongerRowsTakeWiderDrivers) {
  EXPECT_EQ(plan_of({4096, 3}).driver, RowDriver::thread);
  EXPECT_EQ(plan_of({4096, 1024}).driver, RowDriver::warp);
  EXPECT_EQ(plan_of({4096, 8192}).driver, RowDriver::block);
  EXPECT_EQ(plan_of({4096, 131072}).driver, RowDriver::cluster);
  EXPECT_EQ(plan_of({4096, 131072}, kA100).driver, RowDriver::cooperative);
  EXPECT_EQ(plan_of({4, 1 << 24}).driver, RowDriver::split);
}

TEST(RowPlan, AThreadTakesTwoChunksOnlyOfOne16BitType) {
  constexpr int64_t kRows = 1 << 20;
  EXPECT_EQ(plan_of({kRows, 32}).driver, RowDriver::thread);
  EXPECT_EQ(plan_of({kRows, 33}).driver, RowDriver::warp);
  EXPECT_EQ(plan_of({kRows, 17, DType::f32}).driver, RowDriver::warp);
  EXPECT_EQ(plan_of({kRows, 0}).driver, RowDriver::warp);
  RowJob widening = job_of({kRows, 32});
  widening.operands[1].type = DType::f32;
  EXPECT_EQ(plan_rows(widening, kTraits, kH100).driver, RowDriver::warp);
}

TEST(RowPlan, OneLongRowSpreadsOverAWholeCluster) {
  EXPECT_EQ(plan_of({1, 151936, DType::f32}).grid.cluster, kH100.max_cluster);
}

TEST(RowPlan, AClusterHasNoEmptyBlocks) {
  for (const Matrix& x : {Matrix{.rows = 32768, .columns = 4224, .transposed = true}, Matrix{4096, 94208}}) {
    const RowPlan plan = plan_of(x);
    EXPECT_EQ(plan.driver, RowDriver::cluster) << plan;
    EXPECT_LT((plan.slices - 1) * plan.slice_segments, plan.tree.segments) << plan;
  }
}

TEST(RowPlan, RowsOfWholeQuadsWaitInRegistersAndOthersInSharedMemory) {
  EXPECT_TRUE(plan_of({8192, 4096}).held);
  EXPECT_FALSE(plan_of({8192, 4095}).held);
  EXPECT_TRUE(plan_of({.rows = 8192, .columns = 4096, .padding = 8, .shift = 1}).held);
  EXPECT_FALSE(plan_of({.rows = 8192, .columns = 4096, .transposed = true}).held);
}

TEST(RowPlan, LongSpansAreCopiedInBulkFromHopperOn) {
  EXPECT_TRUE(plan_of({4096, 197}).operands[0].bulk);
  EXPECT_FALSE(plan_of({4096, 197}).operands[1].bulk);
  EXPECT_TRUE(plan_of({4096, 197}, kH200).operands[1].bulk);
  EXPECT_TRUE(plan_of({4096, 50257}).operands[0].bulk);
  EXPECT_FALSE(plan_of({.rows = 4096, .columns = 197, .padding = 3}).operands[0].bulk);
  EXPECT_FALSE(plan_of({4096, 197}, kA100).operands[0].bulk);
}

TEST(RowPlan, TheNarrowestTeamsAreHeldOnlyWhereRowsAreFew) {
  EXPECT_TRUE(plan_of({256, 32}).held);
  EXPECT_EQ(plan_of({256, 32}).grid.threads, kWarp);
  EXPECT_FALSE(plan_of({1 << 20, 32}).held);
  EXPECT_TRUE(plan_of({1 << 20, 128}).held);
}

TEST(RowPlan, ShortRowsThatEndWithinASectorAreStaged) {
  RowTraits traits = kTraits;
  traits.held_bytes = 128;
  EXPECT_FALSE(plan_rows(job_of({1 << 20, 200}), traits, kH100).held);
  EXPECT_TRUE(plan_rows(job_of({1 << 20, 208}), traits, kH100).held);
}

TEST(RowPlan, RowsThatAreOnlyReducedTakeNoLargeCluster) {
  RowTraits traits = kTraits;
  traits.written = 0;
  RowJob job = job_of({1024, 262144});
  job.operands[1] = {};
  EXPECT_EQ(plan_rows(job, traits, kH100).driver, RowDriver::split);
  job.columns = 128256;
  EXPECT_EQ(plan_rows(job, traits, kH100).driver, RowDriver::cluster);
  for (const DeviceInfo& device : {kH200, kA100})
    EXPECT_EQ(plan_rows(job, traits, device).driver, RowDriver::split);
}

TEST(RowPlan, ASecondOperandThatOutgrowsL2IsStaged) {
  RowTraits traits = kTraits;
  traits.read = 3;
  traits.written = 0;
  EXPECT_TRUE(plan_rows(job_of({64, 4096, DType::f32}), traits, kH100).held);
  EXPECT_FALSE(plan_rows(job_of({8192, 4096, DType::f32}), traits, kH100).held);
  EXPECT_TRUE(plan_rows(job_of({8192, 4096}), traits, kH100).held);
  traits.reads_again = true;
  EXPECT_FALSE(plan_rows(job_of({8192, 4096}), traits, kH100).held);
}

TEST(RowPlan, RowsTooLongForTwoStagedBlocksAreHeldAgain) {
  RowTraits traits = kTraits;
  traits.read = 3;
  EXPECT_FALSE(plan_rows(job_of({512, 212992, DType::f32}), traits, kH100).held);
  EXPECT_TRUE(plan_rows(job_of({512, 217088, DType::f32}), traits, kH100).held);
}

TEST(RowPlan, RowsThatWouldLeaveTheirWarpsHalfEmptyTakeLongerRuns) {
  RowTraits traits = kTraits;
  traits.least_fill = 75;
  for (const int64_t columns : {128, 384, 768, 1024, 1536, 2880})
    EXPECT_EQ(plan_rows(job_of({4096, columns}), traits, kH100).tree.run, kHeldColumns) << columns;
  for (const int64_t columns : {176, 576, 1152, 2176})
    EXPECT_GT(plan_rows(job_of({4096, columns}), traits, kH100).tree.run, kHeldColumns) << columns;
}

TEST(RowPlan, AWeightIsLoadedEarlyOnlyWhereBlocksAreFew) {
  RowTraits traits = kTraits;
  traits.read = 0b101;
  traits.shared = 0b100;
  const auto warms = [&](const Matrix& x) {
    RowJob job = job_of(x);
    job.operands[2] = job.operands[0];
    return plan_rows(job, traits, kH100).warms;
  };
  EXPECT_TRUE(warms({32, 4096}));
  EXPECT_FALSE(warms({1024, 131072}));
  EXPECT_FALSE(warms({32768, 4096}));
}

TEST(RowPlan, LongRunsAreHeldOnlyWhereTheReadsAreLight) {
  RowTraits traits = kTraits;
  traits.read = 0b101;
  traits.held_bytes = 128;
  RowJob job = job_of({8, 32768});
  EXPECT_TRUE(plan_rows(job, traits, kH100).held);
  job.operands[2] = job.operands[0];
  EXPECT_FALSE(plan_rows(job, traits, kH100).held);
  traits.shared = 0b100;
  EXPECT_TRUE(plan_rows(job, traits, kH100).held);
}

TEST(RowPlan, AVeryLongRowWithAWeightIsHeldByAClusterOfAtMostEight) {
  RowTraits traits = kTraits;
  traits.read = 0b101;
  traits.shared = 0b100;
  traits.held_bytes = 128;
  for (const int64_t columns : {16388, 32768, 65536, 200704, 262144}) {
    RowJob job = job_of({1024, columns});
    job.operands[2] = job.operands[0];
    const RowPlan plan = plan_rows(job, traits, kH100);
    EXPECT_TRUE(plan.held && plan.grid.cluster <= (columns > 32768 ? 8 : 1)) << plan;
  }
}

TEST(RowPlan, OnlyBlocksThatHaveSuccessorsPrefetch) {
  EXPECT_EQ(plan_of({8192, 4096}).prefetched, 1U);
  EXPECT_EQ(plan_of({8, 4096}).prefetched, 0U);
}

TEST(RowPlan, OddAndShiftedRowsMoveInPacks) {
  for (const Matrix& x :
       {Matrix{4096, 4095}, Matrix{.rows = 4096, .columns = 4096, .padding = 8, .shift = 1}}) {
    EXPECT_EQ(plan_of(x).operands[0].mover, Mover::spans) << plan_of(x);
    EXPECT_EQ(plan_of(x).operands[1].mover, Mover::spans) << plan_of(x);
  }
}

TEST(RowPlan, ATransposedMatrixIsReadInWholeSectors) {
  for (const int64_t columns : {24, 1024, 4096, 8192}) {
    const RowPlan plan = plan_of({.rows = 32768, .columns = columns, .transposed = true});
    EXPECT_EQ(plan.operands[0].mover, Mover::transpose) << plan;
    EXPECT_GE(plan.tile_rows * 2, kSectorBytes) << plan;
  }
}

TEST(RowPlan, TwoTransposedOperandsLeaveRoomForASecondBlock) {
  RowTraits traits = kTraits;
  traits.read = 0b101;
  for (int64_t columns = 1152; columns <= 8192; columns += 128) {
    RowJob job = job_of({.rows = 16384, .columns = columns, .transposed = true});
    job.operands[2] = job.operands[0];
    job.rows.stride[2][0] = 1;
    const RowPlan plan = plan_rows(job, traits, kH100);
    EXPECT_LE(2 * plan.grid.shared_bytes, kH100.pooled_shared_bytes()) << plan;
  }
}

TEST(RowPlan, PrintsItsDriverAndMovers) {
  const std::string text = (std::ostringstream() << plan_of({4096, 1024})).str();
  EXPECT_TRUE(text.starts_with("warp, held: 1 segments of 32 lanes by 32")) << text;
  EXPECT_TRUE(text.ends_with("movers: spans spans")) << text;
}

/// As layer_norm's backward pass: operand 2 is a weight, and the next two are sums.
RowPlan summing_plan_of(const Matrix& x, const DeviceInfo& device = kH100) {
  RowTraits traits = kTraits;
  traits.read = 0b101;
  traits.summed = 0b11000;
  RowJob job = job_of(x);
  job.operands[2] = job.operands[3] = job.operands[4] = job.operands[1];
  traits.shared = 0b100;
  return plan_summing(job, traits, device);
}

TEST_F(RandomRowPlans, WithSumsFitTheDeviceInOneOrderForAnyBatch) {
  for (const DeviceInfo& device : kDevices) {
    for (int i = 0; i < 2000; ++i) {
      const Matrix x = any_matrix();
      const RowPlan plan = summing_plan_of(x, device);
      const RowPlan alone = summing_plan_of({1, x.columns, x.type}, device);
      ASSERT_EQ(order(plan.tree), order(alone.tree)) << plan;
      ASSERT_LE(plan.grid.shared_bytes, device.max_shared_bytes) << plan;
      ASSERT_LE(ceil_div(plan.tasks, plan.grid.blocks), kMostSummingTurns) << plan;
      ASSERT_GE(plan.tree.segments * plan.tree.segment(), x.columns) << plan;
      ASSERT_LT((plan.slices - 1) * plan.slice_segments * plan.tree.segment(), x.columns) << plan;
      ASSERT_LE(plan.grid.cluster, device.max_cluster) << plan;
    }
  }
}

TEST(RowPlan, RowsWithSumsAreHeldAtAnyAlignmentByOneBlockOnEachMultiprocessor) {
  for (const int64_t columns : {64, 333, 2880, 4095, 9000, 16384}) {
    const RowPlan plan = summing_plan_of({.rows = 65536, .columns = columns, .shift = 1});
    EXPECT_TRUE(plan.held && plan.grid.blocks <= kH100.multiprocessors && plan.grid.threads >= 384) << plan;
  }
}

TEST(RowPlan, LongRowsWithSumsTakeOnlyTheClustersThatRunAtOnce) {
  DeviceInfo device = kH100;
  device.stranded[8] = 12;
  const RowPlan plan = summing_plan_of({1500, 131072}, device);
  EXPECT_TRUE(plan.grid.cluster == 8 && plan.grid.blocks == 120) << plan;
  EXPECT_EQ(summing_plan_of({1500, 262145}).driver, RowDriver::split);
  EXPECT_EQ(summing_plan_of({1500, 32768}, kA100).driver, RowDriver::split);
}

}  // namespace
}  // namespace eaves::cuda
