#include <gtest/gtest.h>

#include <random>

#include "cuda/attention/decode_plan.h"
#include "plan/devices.h"

namespace eaves::cuda {
namespace {

constexpr int64_t kLongest = DecodeAttentionProblem::kLongest;
/// As for bf16 heads of 128.
constexpr AttentionNeeds kUsual{
    .team_rows = 16, .most_teams = 4, .features = 128, .team_bytes = 6272, .stage_bytes = 32768};

/// 32 heads of 128 on 8.
DecodeAttentionProblem batch_of(int64_t sequences, int64_t capacity, int64_t queries_each = 1) {
  static constexpr int kOffsets = 0;
  DecodeAttentionProblem problem{};
  problem.type = DType::bf16;
  problem.v.features = 128;
  problem.sequences = sequences;
  problem.queries = sequences * queries_each;
  problem.query_heads = 32;
  problem.cache_heads = 8;
  problem.capacity = capacity;
  problem.query_offsets.data = queries_each > 1 ? &kOffsets : nullptr;
  problem.window = kLongest;
  return problem;
}

std::string planned(const DecodeAttentionProblem& problem) {
  return testing::PrintToString(plan_attention(problem, kUsual, kH100));
}

TEST(KeyChunks, CoverTheTilesAndGrowNoLargerThanTheWindowNeeds) {
  for (const int64_t window : {int64_t{1}, int64_t{4096}, int64_t{5000}, kLongest}) {
    const KeyChunks chunks(window);
    int chunk = 0;
    for (int tile = 0; tile < 1 << 17; ++chunk) {
      ASSERT_EQ(chunks.first_tile(chunk), tile);
      const int end = chunks.chunk_end(tile);
      ASSERT_TRUE(window > 4096 || end - tile <= 4) << tile;
      for (; tile < end; ++tile)
        ASSERT_TRUE(chunks.chunk_of(tile) == chunk && chunks.chunk_end(tile) == end) << tile;
    }
  }
  EXPECT_EQ(KeyChunks(kLongest).chunk_of(131072 / kTileKeys), 124);
}

/// Whether the blocks take whole chunks, each once, and those after block 0 fill the slots from 1 on.
bool shares_out(const KeyChunks& chunks, const TileRange& tiles, int blocks, int slots) {
  const KeyShare first = share_keys(chunks, tiles, 0, blocks, slots);
  int next = first.tiles.end;
  int slot = 1;
  for (int rank = 1; rank < blocks; ++rank) {
    const KeyShare share = share_keys(chunks, tiles, rank, blocks, slots);
    if (share.parts != first.parts) return false;
    if (share.tiles.begin == share.tiles.end) continue;
    if (share.tiles.begin != next || chunks.chunk_end(next - 1) != next) return false;
    for (; next < share.tiles.end; next = std::min(chunks.chunk_end(next), tiles.end)) {
      if (chunks.chunk_of(next) - share.slot_origin != slot++) return false;
    }
  }
  return first.tiles.begin == tiles.begin && next == std::max(tiles.end, tiles.begin + 1) &&
         first.parts == (slot > 1 ? slot : 0) && first.parts <= slots;
}

TEST(AttentionPlan, CanBeLaunchedAndSharesOutAnyKeys) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto size = [&](int bits) { return static_cast<int64_t>(1 + random() % (2ULL << random() % bits)); };
  for (int i = 0; i < 20000; ++i) {
    const DeviceInfo& device = kDevices[i % kDevices.size()];
    DecodeAttentionProblem problem = batch_of(size(10), size(22), i % 3 == 0 ? size(10) : 1);
    if (i % 5 == 0) problem.window = size(16);
    const AttentionPlan plan = plan_attention(problem, kUsual, device);
    const KeySplit& split = plan.split;
    const bool fits =
        plan.teams >= 1 && plan.teams <= kUsual.most_teams && plan.stages >= 1 && plan.stages <= kMostStages &&
        plan.grid.shared_bytes <= device.max_shared_bytes && split.even_helpers <= split.helpers &&
        split.slots * 130 * 4 <= 64 << 20 &&
        (plan.sharers == 1 || (split.helpers == 0 && split.slots == split.row_slots * problem.queries * 32));
    const KeyRange keys = problem.seen(static_cast<int64_t>(random() % (problem.capacity + 1)), size(6));
    ASSERT_TRUE(fits && shares_out(split.chunks, keys.tiles(), size(8), size(8)))
        << "case " << i << ": " << plan;
  }
}

TEST(AttentionPlan, AnEvenBatchThatFillsTheGpuHasNoHelpers) {
  for (const int sequences : {32, 500}) {
    const AttentionPlan plan = plan_attention(batch_of(sequences, 4096), kUsual, kH100);
    EXPECT_EQ(plan.split.even_helpers, 0) << plan;
  }
}

TEST(AttentionPlan, ShortSequencesThatFillTheGpuNeedNoScratch) {
  EXPECT_EQ(planned(batch_of(32, 1024)),
            "32 groups and 0 helpers x 8 columns x 1 blocks of 2 teams, 3 stages, 0 slots a row");
  EXPECT_EQ(planned(batch_of(16, 1024)),
            "16 groups and 0 helpers x 8 columns x 1 blocks of 2 teams, 4 stages, 0 slots a row");
}

TEST(AttentionPlan, ADraftReadsItsKeysOnce) {
  EXPECT_EQ(plan_attention(batch_of(16, 8192, 16), kUsual, kH100).teams * kUsual.team_rows, 16 * 4);
}

TEST(AttentionPlan, AShortSequenceIsSharedWithoutDealing) {
  const AttentionPlan plan = plan_attention(batch_of(1, 1024), kUsual, kH100);
  EXPECT_TRUE(plan.sharers == 8 && plan.split.helpers == 0) << plan;
}

TEST(AttentionPlan, OneLongSequenceSpreadsOverTheGpuAloneOrInABatch) {
  for (const int sequences : {1, 8, 64}) {
    const AttentionPlan plan = plan_attention(batch_of(sequences, 131072), kUsual, kH100);
    EXPECT_GE(plan.columns * (plan.sharers + plan.split.helpers), 128) << plan;
  }
}

}  // namespace
}  // namespace eaves::cuda
