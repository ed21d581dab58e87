#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "core/axes.h"
#include "cuda/engine/map/plan.h"
#include "cuda/move/plan.h"
#include "plan/devices.h"

namespace eaves::cuda {
namespace {

using enum DType;
using enum MapPath;
using Sizes = std::vector<int64_t>;

/// Plans look only at an address's alignment.
std::byte* address(int64_t misalignment = 0) {
  alignas(kLineBytes) static std::array<std::byte, 2 * kLineBytes> memory;
  return &memory.at(misalignment);
}

Sizes strides_for(const Sizes& shape) {
  Sizes strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t{1}, std::multiplies());
  return strides;
}

struct Operand {
  DType type;
  Sizes strides;
  int offset = 0;
};

/// With a contiguous output.
MapArrays arrays_for(const Sizes& shape, DType out, const std::vector<Operand>& inputs) {
  MapArrays arrays;
  arrays.out[0] = {address(), out};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    PerArray<MapArrays::kArrays> strides{strides_for(shape)[axis]};
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      arrays.in[i] = {address(int64_t{inputs[i].offset} * size_of(inputs[i].type)), inputs[i].type};
      strides[MapArrays::kIn + i] = inputs[i].strides[axis];
    }
    add_axis(arrays.axes, shape[axis], strides);
  }
  collapse(arrays.axes, MapArrays::kOut);
  return arrays;
}

MoveProblem permutation(int width, const Sizes& shape, const std::vector<int>& order) {
  Sizes moved;
  for (const int axis : order) moved.push_back(shape[axis]);
  MoveProblem problem{};
  problem.in = problem.out = address();
  problem.width = width;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    PerArray<2> strides{};
    strides[MoveProblem::kOut] = strides_for(moved)[axis];
    strides[MoveProblem::kIn] = strides_for(shape)[order[axis]];
    add_axis(problem.axes, moved[axis], strides);
  }
  collapse(problem.axes, MoveProblem::kOut);
  return problem;
}

bool can_launch(const Grid& grid, int max_threads, const DeviceInfo& device) {
  return grid.blocks >= 1 && grid.blocks <= std::numeric_limits<int>::max() && grid.threads >= kWarp &&
         grid.threads <= max_threads && grid.threads % kWarp == 0 &&
         grid.shared_bytes <= device.max_shared_bytes;
}

/// Spread evenly over the orders of magnitude.
int64_t draw_size(std::mt19937& random, double most) {
  return static_cast<int64_t>(std::pow(most, std::uniform_real_distribution(0.0, 1.0)(random)));
}

TEST(MapPlan, NamesThePathOfEachKindOfView) {
  constexpr int64_t kRows = 8192;
  const auto path = [](int64_t columns, const Operand& second) {
    const MapArrays arrays = arrays_for({kRows, columns}, bf16, {{bf16, {columns, 1}}, second});
    return plan_map(arrays, MapKernels::packs, kH100).path;
  };
  EXPECT_EQ(path(4096, {bf16, {4096, 1}}), dense);
  EXPECT_EQ(path(4096, {bf16, {4608, 1}}), aligned);
  EXPECT_EQ(path(4096, {bf16, {0, 1}}), aligned);
  EXPECT_EQ(path(4096, {bf16, {1, 0}}), aligned);
  EXPECT_EQ(path(4096, {bf16, {4096, 1}, 1}), strided);
  EXPECT_EQ(path(4096, {bf16, {4104, 1}, 1}), tiled);
  EXPECT_EQ(path(4099, {bf16, {0, 1}}), periodic);
  EXPECT_EQ(path(4099, {bf16, {1, 0}}), tiled);
  EXPECT_EQ(path(4096, {bf16, {1, kRows}}), tiled);
  EXPECT_EQ(path(7, {bf16, {1, kRows}}), elements);
}

TEST(MapPlan, ShortRowsWithGapsInTheOutputGoElementByElement) {
  for (const MapKernels kernels : {MapKernels::untyped, MapKernels::dense, MapKernels::packs}) {
    const auto path = [&](int64_t columns, int64_t gap, bool transposes = false) {
      constexpr int64_t kRows = 1 << 20;
      const Operand input{bf16, transposes ? Sizes{1, kRows} : Sizes{columns + 3, 1}};
      MapArrays arrays = arrays_for({kRows, columns}, bf16, {input, input});
      arrays.axes.stride[MapArrays::kOut][0] += gap;
      return plan_map(arrays, kernels, kH100).path;
    };
    EXPECT_EQ(path(3, 1), scattered);
    EXPECT_EQ(path(3, 13), scattered);
    EXPECT_EQ(path(49, 1), scattered);
    EXPECT_EQ(path(13, 1, true), scattered);
    EXPECT_EQ(path(3, 0), tiled);
    EXPECT_EQ(path(48, 16), tiled);
    EXPECT_EQ(path(49, 1, true), tiled);
    EXPECT_EQ(path(101, 1), tiled);
    // The last row lies too far for an int.
    EXPECT_EQ(path(3, 4096), tiled);
  }
}

TEST(MapPlan, ReadsAnImageOnceInWholePixels) {
  constexpr int64_t kPixels = int64_t{384} * 384;
  const Operand channels{f32, {0, 1, 0}};
  const MapArrays arrays = arrays_for({256, 3, kPixels}, f16, {{u8, {3 * kPixels, 1, 3}}, channels, channels});
  const MapPlan plan = plan_map(arrays, MapKernels::untyped, kH100);
  ASSERT_EQ(plan.path, tiled);
  const MapTile& tile = plan.tiles.value().tile;
  EXPECT_EQ(tile.rows, 3);
  EXPECT_EQ(tile.halo, 0);
  EXPECT_EQ(tile.in[0].runs, StagedInput::Runs::one);
  EXPECT_TRUE(testing::PrintToString(plan).starts_with("tiled: ")) << plan;
}

TEST(MapPlan, TilesCanBeLaunchedAndCoverEveryElement) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat
  for (int trial = 0; trial < 2000; ++trial) {
    const DeviceInfo& device = kDevices.at(trial % kDevices.size());
    const Sizes shape{draw_size(random, 50), 1 + draw_size(random, 1e5), 1 + draw_size(random, 1e5)};
    const auto operand = [&]() -> Operand {
      const int64_t gap = draw_size(random, 20) - 1;
      const std::array<Sizes, 4> views{Sizes{shape[1] * (shape[2] + gap), shape[2] + gap, 1},
                                       {shape[2] * (shape[1] + gap), 1, shape[1] + gap},
                                       {0, 1, 0},
                                       {0, 0, -3}};
      return {std::array{u8, bf16, f32}.at(random() % 3), views.at(random() % 4),
              static_cast<int>(random() % 4)};
    };
    const MapArrays arrays =
        arrays_for(shape, std::array{e4m3, bf16, f32}.at(random() % 3), {operand(), operand(), operand()});
    const MapPlan plan = plan_map(arrays, MapKernels::untyped, device);
    ASSERT_TRUE(can_launch(plan.grid, kMapThreads, device)) << trial << ", " << plan;
    const int lone = plan.grid.threads * (plan.path == scattered ? kScatteredUnroll : 1);
    const int64_t each = plan.tiles ? plan.tiles->tile.rows * plan.tiles->tile.columns : lone;
    ASSERT_GE(plan.grid.blocks * each, arrays.axes.count()) << trial << ", " << plan;
    // Only small problems and short rows do without tiles.
    ASSERT_TRUE(plan.tiles || (plan.path == scattered && shape[2] < 96) || shape[1] * shape[2] < 256 ||
                arrays.axes.count() <= int64_t{device.max_threads} * device.multiprocessors)
        << trial << ", " << plan;
  }
}

TEST(MovePlan, TransposesOnlyWhereRunsAreShort) {
  EXPECT_EQ(plan_move(permutation(16, {1 << 20}, {0}), kH100).path, dense);
  EXPECT_EQ(plan_move(permutation(16, {4096, 32, 16}, {1, 0, 2}), kH100).path, aligned);
  EXPECT_EQ(plan_move(permutation(2, {64, 64}, {1, 0}), kH100).path, elements);
  EXPECT_EQ(plan_move(permutation(2, {8192, 8192}, {1, 0}), kH100).path, transposed);
  EXPECT_EQ(plan_move(permutation(1, {256, 1 << 18, 3}, {0, 2, 1}), kH100).path, transposed);
}

/// Rows of so many elements, each array's with a gap after it.
MoveProblem between_slices(int width, int64_t columns, int64_t in_gap, int64_t out_gap) {
  MoveProblem problem{};
  problem.in = problem.out = address();
  problem.width = width;
  PerArray<2> pitches{};
  pitches[MoveProblem::kIn] = columns + in_gap;
  pitches[MoveProblem::kOut] = columns + out_gap;
  add_axis(problem.axes, 1 << 16, pitches);
  add_axis(problem.axes, columns, {1, 1});
  return problem;
}

TEST(MovePlan, GathersOddRunsOnlyIntoAlignedPacksAlongOneAxis) {
  EXPECT_EQ(plan_move(between_slices(2, 4095, 3, 0), kH100).path, strided);
  EXPECT_EQ(plan_move(between_slices(2, 4096, 3, 8), kH100).path, strided);
  EXPECT_EQ(plan_move(between_slices(2, 128, 3, 0), kH100).path, strided);
  EXPECT_EQ(plan_move(between_slices(2, 127, 3, 0), kH100).path, transposed);
  EXPECT_EQ(plan_move(between_slices(2, 4095, 0, 1), kH100).path, transposed);
  EXPECT_EQ(plan_move(between_slices(2, 4096, 0, 3), kH100).path, transposed);
  EXPECT_EQ(plan_move(permutation(4, {34, 8, 100001}, {1, 0, 2}), kH100).path, transposed);
}

TEST(MovePlan, GathersShortRunsOfWholePacksAlongAnyAxes) {
  MoveProblem problem = permutation(1, {8, 1 << 16, 51}, {1, 0, 2});
  problem.axes.size[2] = 48;
  std::ranges::copy(strides_for({1 << 16, 8, 48}), problem.axes.stride[MoveProblem::kOut]);
  EXPECT_EQ(plan_move(problem, kH100).path, strided);
}

TEST(MovePlan, TakesLoneElementsWhereRunsAreTooShortForTiles) {
  EXPECT_EQ(plan_move(between_slices(2, 3, 0, 1), kH100).path, scattered);
  EXPECT_EQ(plan_move(between_slices(2, 3, 1, 0), kH100).path, scattered);
  EXPECT_EQ(plan_move(between_slices(2, 13, 0, 1), kH100).path, scattered);
  EXPECT_EQ(plan_move(between_slices(4, 13, 0, 1), kH100).path, scattered);
  EXPECT_EQ(plan_move(between_slices(2, 49, 1, 0), kH100).path, scattered);
  EXPECT_EQ(plan_move(between_slices(1, 49, 0, 1), kH100).path, scattered);
  EXPECT_EQ(plan_move(between_slices(8, 13, 1, 0), kH100).path, scattered);
  EXPECT_EQ(plan_move(between_slices(1, 49, 1, 0), kH100).path, transposed);
  EXPECT_EQ(plan_move(between_slices(2, 48, 1, 0), kH100).path, strided);
  // Rows too far apart for an int.
  EXPECT_EQ(plan_move(between_slices(2, 49, 0, 1 << 16), kH100).path, transposed);
  EXPECT_EQ(plan_move(between_slices(2, 49, -(1 << 16), 1), kH100).path, transposed);
  // A broadcast row.
  EXPECT_EQ(plan_move(between_slices(4, 101, -101, 0), kH100).path, strided);
}

TEST(MovePlan, ATileBetweenTwoSlicesHoldsManyShortRuns) {
  for (const DeviceInfo& device : kDevices) {
    const MapPlan plan = plan_move(between_slices(2, 101, 3, 5), device);
    EXPECT_GE(plan.transpose.value().tile.out_runs.count, 32) << plan;
  }
}

TEST(MovePlan, TransposesCanBeLaunchedAndRepeatLittle) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): the cases must repeat
  int transposes = 0;
  for (int trial = 0; trial < 500; ++trial) {
    const DeviceInfo& device = kDevices.at(trial % kDevices.size());
    Sizes shape{1 + draw_size(random, 200), 1 + draw_size(random, 200), draw_size(random, 200)};
    shape.push_back((int64_t{1} << (24 + random() % 10)) / (shape[0] * shape[1] * shape[2]));
    std::vector order{0, 1, 2, 3};
    std::ranges::shuffle(shape, random);
    std::ranges::shuffle(order, random);
    const MoveProblem problem = permutation(1 << random() % 5, shape, order);
    const MapPlan plan = plan_move(problem, device);
    ASSERT_TRUE(can_launch(plan.grid, kMaxTransposeThreads, device)) << trial << ", " << plan;
    if (!plan.transpose) continue;
    ++transposes;
    const TileShape& tile = plan.transpose->tile;
    const int64_t written = plan.grid.blocks * tile.out_runs.count * tile.out_run_bytes;
    ASSERT_GE(written, problem.axes.count() * problem.width) << trial << ", " << plan;
    ASSERT_LE(written, 3 * problem.axes.count() * problem.width / 2) << trial << ", " << plan;
  }
  EXPECT_GT(transposes, 250);
}

TEST(ConcatPlan, MovesEachPieceOnlyIntoManyRowsThatStartWithinPacks) {
  const auto moves = [](int64_t rows, int64_t first_columns, int64_t pitch) {
    const int64_t rest = 1024 - first_columns;
    const std::array<ConcatProblem::Piece, 2> pieces{
        {{address(), first_columns, first_columns}, {address(), rest, rest}}};
    return moves_each_piece({pieces, address(), 2, rows, 1024, pitch}, kH100);
  };
  EXPECT_TRUE(moves(65536, 511, 1025));
  EXPECT_FALSE(moves(65536, 511, 1024));
  EXPECT_FALSE(moves(65536, 511, 1032));
  EXPECT_FALSE(moves(65536, 1, 1025));
  EXPECT_FALSE(moves(64, 511, 1025));
}

TEST(ConcatPlan, StagesShortRowsInWholePacks) {
  for (const DeviceInfo& device : kDevices) {
    for (const int width : {1, 2, 4}) {
      for (int64_t columns = 2; columns < 3000; columns += 1 + columns / 5) {
        const std::array<ConcatProblem::Piece, 2> pieces{
            {{address(), 1, 1}, {address(), columns - 1, columns - 1}}};
        ConcatProblem problem{};
        problem.pieces = pieces;
        problem.out = address();
        problem.width = width;
        problem.rows = 1'000'003;
        problem.columns = problem.out_row_stride = columns;
        const auto staged = plan_staged_concat(problem, device);
        ASSERT_EQ(staged.has_value(), columns <= 1280 && columns * width <= 2560) << columns;
        if (!staged) continue;
        const StagedConcatPlan& plan = *staged;
        ASSERT_TRUE(can_launch(plan.grid, kConcatThreads, device)) << plan;
        ASSERT_EQ(plan.pass_rows * columns * width % kPackBytes, 0) << plan;
        ASSERT_EQ(plan.block_rows % plan.pass_rows, 0) << plan;
        ASSERT_GE(plan.grid.blocks * plan.block_rows, problem.rows) << plan;
        ASSERT_GE(plan.grid.shared_bytes, plan.block_rows * columns * width) << plan;
      }
    }
  }
}

}  // namespace
}  // namespace eaves::cuda
