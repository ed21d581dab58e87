#include <gtest/gtest.h>

#include <random>

#include "cuda/rope/plan.h"
#include "plan/devices.h"

namespace eaves::cuda {
namespace {

using enum HeadOrder;

RopeShape packed_tokens(int64_t heads, int64_t features, HeadOrder in = feature_head_token) {
  return {.batches = 1,
          .tokens = 1 << 15,
          .heads = heads,
          .features = features,
          .width = 2,
          .pairs = 12,
          .shared_angles = true,
          .in = in,
          .out = feature_head_token};
}

TEST(RopePlan, TilesFitTheArrayAndSharedMemory) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto size = [&](int bits) { return static_cast<int64_t>(1 + random() % (2ULL << random() % bits)); };
  const auto order = [&] { return static_cast<HeadOrder>(random() % 3); };
  for (int i = 0; i < 20000; ++i) {
    const DeviceInfo& device = kDevices[i % kDevices.size()];
    const int64_t features = size(14);
    const RopeShape shape{.batches = size(20),
                          .tokens = size(33),
                          .heads = size(12),
                          .features = features,
                          .width = 2 << random() % 3,
                          .pairs = std::min<int64_t>(features / 4 * 2, 64),
                          .shared_angles = random() % 2 == 0,
                          .in = order(),
                          .out = order()};
    const auto tile = plan_rope_tile(shape, device);
    ASSERT_TRUE(tile || features * shape.width > 32 * 1024) << "case " << i;
    if (!tile) continue;
    const bool valid = tile->rows() >= 1 && tile->batches <= (shape.shared_angles ? shape.batches : 1) &&
                       tile->tokens <= shape.tokens && tile->heads <= shape.heads &&
                       int64_t{tile->pitch} * kPackBytes >= features * shape.width &&
                       tile->offset + (tile->rows() * tile->pitch + 1) * kPackBytes <= tile->shared_bytes &&
                       tile->shared_bytes <= device.max_shared_bytes;
    ASSERT_TRUE(valid) << "case " << i << ": " << *tile;
  }
}

TEST(RopePlan, UsualHeadsShareTheirAngles) {
  EXPECT_EQ(testing::PrintToString(plan_rope_tile(packed_tokens(32, 128), kH100)),
            "(1 batches x 4 tokens x 8 heads x 16 packs)");
}

TEST(RopePlan, OddAndNarrowRowsAreTiled) {
  for (const int64_t features : {24, 37, 1027, 8195}) {
    const RopeTile tile = plan_rope_tile(packed_tokens(1, features), kH100).value_or(RopeTile{});
    EXPECT_GE(tile.rows() * features * 2, 8192) << tile;
  }
}

TEST(RopePlan, TransposedTilesReadWholeLinesAndAvoidBankConflicts) {
  const RopeTile tile = plan_rope_tile(packed_tokens(32, 128, token_feature_head), kH100).value_or(RopeTile{});
  EXPECT_GE(tile.tokens * 2, kLineBytes) << tile;
  EXPECT_EQ(tile.pitch % 2, 1) << tile;
}

TEST(RopePlan, OddPairsAndDecodingStepsGoByElement) {
  RopeShape shape = packed_tokens(32, 128);
  shape.pairs = 9;
  EXPECT_FALSE(plan_rope_tile(shape, kH100));
  EXPECT_FALSE(worth_rope_tiles(int64_t{32} * 40 * 128, kH100));
  EXPECT_TRUE(worth_rope_tiles(int64_t{512} * 40 * 128, kH100));
}

TEST(RopePlan, TheOrderFollowsTheStrides) {
  EXPECT_EQ(order_of({.batch = 0, .token = 4096, .head = 128, .feature = 1}), feature_head_token);
  EXPECT_EQ(order_of({.batch = 0, .token = 128, .head = 4096, .feature = 1}), feature_token_head);
  EXPECT_EQ(order_of({.batch = 0, .token = 1, .head = 4096, .feature = 32}), token_feature_head);
}

}  // namespace
}  // namespace eaves::cuda
