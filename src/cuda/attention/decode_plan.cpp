#include "cuda/attention/decode_plan.h"

#include <ostream>

namespace eaves::cuda {
namespace {

// These constants are estimates for an H100, and were not measured.
constexpr int64_t kMostScratchBytes = 64 << 20;
/// Registers allow so many teams on a multiprocessor.
constexpr int kResidentTeams = 4;
/// A second kernel costs as much as so many tiles do a block.
constexpr int64_t kJoinTiles = 4;
constexpr int64_t kLongestPiece = 8;

struct Split {
  int64_t blocks;
  int64_t lead;
  int64_t piece;
};

/// Too few groups to fill the GPU: each is cut evenly, and into more blocks than that takes, in case only one
/// sequence is long.
Split split_evenly(int64_t tiles, int64_t groups, int64_t to_fill, const DeviceInfo& device) {
  const int64_t piece = std::clamp<int64_t>(kLongestPiece * groups / to_fill, 1, kLongestPiece);
  return {std::min(ceil_div(tiles, piece), ceil_div(4 * (to_fill + device.multiprocessors), groups)), piece,
          piece};
}

/// Enough groups: only the far ends of long sequences are cut off, to fill the GPU when the rest are done. A
/// chunk's slots cost traffic for each row, so more rows make that worth while later.
Split split_long_ends(int64_t tiles, int64_t groups, int64_t rows, const DeviceInfo& device) {
  const int64_t lead = std::max<int64_t>(32, 4 * rows);
  const int64_t piece = kLongestPiece;
  const int64_t most = int64_t{32} * device.multiprocessors / groups;
  return {tiles < 3 * lead ? 1 : std::min(most, 1 + (tiles - lead) / piece), lead, piece};
}

}  // namespace

AttentionPlan plan_attention(const DecodeAttentionProblem& problem, const AttentionNeeds& needs,
                             const DeviceInfo& device) {
  const int64_t heads = problem.query_heads / problem.cache_heads;
  const int64_t sequences = std::max<int64_t>(1, problem.sequences);
  const int64_t usual_rows = ceil_div(problem.queries, sequences) * heads;
  const int most_teams =
      std::min(needs.most_teams, (device.max_shared_bytes - needs.stage_bytes) / needs.team_bytes);
  const auto teams = static_cast<int>(std::min<int64_t>(ceil_div(usual_rows, needs.team_rows), most_teams));
  const int64_t rows = int64_t{teams} * needs.team_rows;
  // With offsets: the first group of each sequence and of the padding, then one for each further `rows`.
  const int64_t groups = problem.query_offsets.data != nullptr
                             ? problem.sequences + ceil_div(problem.queries * heads, rows)
                             : sequences * ceil_div(heads, rows);
  const int64_t columns =
      problem.cache_heads * std::max<int64_t>(1, ceil_div(problem.v.features, needs.features));
  const int64_t working = columns * sequences * ceil_div(usual_rows, rows);

  const KeyChunks chunks(problem.window);
  const int tiles =
      std::max(1, KeyRange{0, std::min(problem.capacity, problem.window + 2 * kTileKeys)}.tiles().end);
  const int64_t slot_bytes =
      problem.queries * problem.query_heads * (problem.v.features + 2) * size_of(compute_type(problem.type));
  const int64_t slots = std::min<int64_t>(chunks.chunk_of(tiles - 1) + 1, kMostScratchBytes / slot_bytes);
  const int64_t to_fill = int64_t{device.multiprocessors} * ceil_div(needs.teams_to_fill, teams);
  const Split split = 10 * working < 9 * to_fill
                          ? split_evenly(tiles, working, to_fill, device)
                          : split_long_ends(tiles, working, std::min(rows, usual_rows), device);
  int64_t blocks = std::max<int64_t>(1, std::min(split.blocks, slots));

  // A cluster's blocks keep their places until the last is done, so all must fit at once.
  const int64_t room = std::max<int64_t>(1, ceil_div(2, teams) * device.multiprocessors / working);
  auto cluster = static_cast<int>(
      std::bit_floor(static_cast<uint64_t>(std::min({blocks, room, int64_t{device.max_cluster}}))));
  if (columns > problem.cache_heads || tiles / cluster - tiles / blocks > kJoinTiles) cluster = 1;
  if (cluster > 1) blocks = cluster;

  const int64_t resident = std::min<int64_t>(
      kResidentTeams / teams, std::max<int64_t>(2, ceil_div(working * blocks, device.multiprocessors)));
  const auto stages_in = [&](int64_t bytes) {
    return std::min<int64_t>(kMostStages, (bytes - teams * needs.team_bytes) / std::max(1, needs.stage_bytes));
  };
  const int64_t wanted = std::max<int64_t>(2, stages_in((device.max_shared_bytes + 12288) / resident));
  const auto stages = static_cast<int>(std::min(wanted, stages_in(device.max_shared_bytes)));
  return {.teams = teams,
          .stages = stages,
          .groups = groups,
          .columns = columns,
          .split = {.chunks = chunks,
                    .blocks = SmallDivisor(blocks),
                    .helpers = SmallDivisor(std::max<int64_t>(1, blocks - 1)),
                    .lead = static_cast<int>(split.lead),
                    .piece = static_cast<int>(split.piece),
                    .slots = blocks > 1 ? static_cast<int>(slots) : 0},
          .grid = {.blocks = groups * columns * blocks,
                   .threads = teams * kTeamThreads,
                   .shared_bytes = teams * needs.team_bytes + stages * needs.stage_bytes,
                   .cluster = cluster}};
}

std::ostream& operator<<(std::ostream& stream, const AttentionPlan& plan) {
  return stream << plan.groups << " groups x " << plan.columns << " columns x " << plan.split.blocks.value()
                << (plan.grid.cluster > 1 ? " clustered" : "") << " blocks of " << plan.teams << " teams, "
                << plan.stages << " stages, " << plan.split.slots << " slots";
}

}  // namespace eaves::cuda
