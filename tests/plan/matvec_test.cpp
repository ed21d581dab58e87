#include <gtest/gtest.h>

#include <ostream>
#include <vector>

#include "cuda/matvec/plan.h"
#include "plan/devices.h"

namespace eaves::cuda {
namespace {

std::ostream& operator<<(std::ostream& out, const MatrixShape& matrix) {
  return out << matrix.rows << " x " << matrix.columns << " of " << matrix.width << " bytes, "
             << matrix.row_stride << " apart, " << matrix.misalignment << " bytes off";
}

constexpr MatrixShape dense(int64_t rows, int64_t columns, int width) {
  return {rows, columns, columns, width, 0};
}

/// Odd and round sizes up to 2^36 elements: dense, sliced and shifted.
std::vector<MatrixShape> matrices() {
  std::vector<MatrixShape> all;
  constexpr int64_t kMost = int64_t{1} << 36;
  for (const int width : {1, 2, 4, 8}) {
    for (int64_t rows = 1; rows < kMost; rows += 1 + rows) {
      for (int64_t size = 1; size < kMost / rows; size += 1 + size / 2) {
        for (const int64_t columns : {size, round_up(size, 16)}) {
          all.push_back(dense(rows, columns, width));
          all.push_back({rows + 1, columns, columns + size % 5, width, size % 2 == 0 ? 0 : width});
        }
      }
    }
  }
  return all;
}

/// Fails with the first matrix and device for which holds(matrix, device) is false.
template <class Holds>
void expect_for_all(Holds holds) {
  static const std::vector<MatrixShape> kMatrices = matrices();
  for (const DeviceInfo& device : kDevices) {
    for (const MatrixShape& matrix : kMatrices) {
      if (holds(matrix, device)) continue;
      std::ostringstream text;
      text << matrix << ", on " << device.multiprocessors << " multiprocessors";
      FAIL() << text.str();
    }
  }
}

RowSumPlan row_plan(const MatrixShape& matrix, const DeviceInfo& device) {
  return plan_row_sums(matrix, matrix.aligned() && matrix.columns % matrix.lanes() == 0, device);
}

TEST(RowSumPlan, TeamsCoverTheRowsAndSplitsCoverTheColumns) {
  expect_for_all([](const MatrixShape& matrix, const DeviceInfo& device) {
    const RowSumPlan plan = row_plan(matrix, device);
    const int64_t splits = plan.splits.value();
    const bool team_fits = plan.team > kWarp ? plan.team % kWarp == 0 && plan.team <= kMaxRowTeam
                                             : plan.team >= kRowsPerTeam && plan.team == 1 << plan.team_log2;
    return team_fits &&
           plan.grid.blocks / splits * (plan.grid.threads / plan.team) * kRowsPerTeam >= matrix.rows &&
           plan.last_columns > 0 &&
           (splits - 1) * plan.columns_per_split + plan.last_columns == matrix.columns &&
           plan.columns_per_split % matrix.lanes() == 0 && (splits == 1 || plan.team > kWarp);
  });
}

TEST(RowSumPlan, ChainsOfAdditionsStayShort) {
  expect_for_all([](const MatrixShape& matrix, const DeviceInfo& device) {
    const RowSumPlan plan = row_plan(matrix, device);
    return plan.columns_per_split / plan.team <= kMaxChain;
  });
}

TEST(RowSumPlan, OnlyFewLongRowsAreSplit) {
  EXPECT_EQ(row_plan(dense(4096, 4096, 2), kH100).splits.value(), 1);
  EXPECT_GE(row_plan(dense(2, 1 << 24, 4), kH100).grid.blocks, 2 * kH100.multiprocessors);
}

TEST(StagedRowPlan, ABlocksRowsFitBeforeTheVector) {
  expect_for_all([](const MatrixShape& matrix, const DeviceInfo& device) {
    const auto plan = plan_staged_rows(matrix);
    if (!plan) return true;
    const int64_t reach = kLineBytes - 1 + plan->rows_per_block * matrix.columns * matrix.width;
    return matrix.row_stride == matrix.columns && plan->team <= kWarp && reach <= plan->vector_offset &&
           plan->vector_offset + matrix.columns * std::max(4, matrix.width) <= plan->grid.shared_bytes &&
           plan->grid.shared_bytes <= device.max_shared_bytes &&
           plan->grid.blocks * plan->rows_per_block >= matrix.rows;
  });
}

TEST(ColumnSumPlan, StripsAndSplitsCoverTheMatrixInWholePeriods) {
  for (const bool weighted : {false, true}) {
    expect_for_all([&](const MatrixShape& matrix, const DeviceInfo& device) {
      const ColumnSumPlan plan = plan_column_sums(matrix, weighted, device);
      const int period = matrix.period() / plan.fold;
      const bool shifted = period > 1 || matrix.misalignment != 0;
      return (plan.fold == 1 || (!weighted && matrix.row_stride == matrix.columns)) &&
             plan.strips * plan.strip_packs * matrix.lanes() >= matrix.columns * plan.fold &&
             plan.splits * plan.rows_per_split * plan.fold >= matrix.rows &&
             plan.lanes == plan.strip_packs + (shifted ? 1 : 0) && plan.lanes * plan.depth <= kColumnThreads &&
             plan.depth > 0 && plan.depth % period == 0 && plan.rows_per_split % plan.depth == 0 &&
             plan.rows_per_split / plan.depth <= kMaxChain;
    });
  }
}

TEST(ColumnSumPlan, PartialSumsStaySmallBesideALargeMatrix) {
  expect_for_all([](const MatrixShape& matrix, const DeviceInfo& device) {
    const ColumnSumPlan plan = plan_column_sums(matrix, false, device);
    const int64_t partial_rows = plan.splits * plan.fold;
    return partial_rows == 1 || 50 * partial_rows * std::max(4, matrix.width) <= matrix.rows * matrix.width;
  });
}

TEST(ColumnSumPlan, AThreadTakesWholeColumnsOnlyOfFewRows) {
  for (const int64_t rows : {1, 2, 5, 16}) EXPECT_TRUE(has_few_rows(dense(rows, (1 << 24) - 1, 2), kH100));
  EXPECT_FALSE(has_few_rows(dense(40, 1000, 2), kH100));
  expect_for_all([](const MatrixShape& matrix, const DeviceInfo& device) {
    return matrix.rows <= kMaxChain || !has_few_rows(matrix, device);
  });
}

}  // namespace
}  // namespace eaves::cuda
