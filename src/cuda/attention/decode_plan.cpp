#include "cuda/attention/decode_plan.h"

#include <ostream>

namespace eaves::cuda {
namespace {

// Where no figure is given, a constant is an estimate for an H100.
constexpr int64_t kMostScratchBytes = 64 << 20;
/// Registers allow so many teams on a multiprocessor.
constexpr int kResidentTeams = 4;
/// Each helper reads every length.
constexpr int64_t kMostDealtSequences = 1024;
/// Dealing and a second kernel cost as much as so many tiles do a block.
constexpr int64_t kJoinTiles = 4;
/// One block may take so many tiles while others have fewer.
constexpr int64_t kShortTiles = 16;
/// With 16, one sequence of 4096 takes 15 us instead of 12.5 (H100).
constexpr int kLargestCluster = 8;

struct Residence {
  /// On a multiprocessor.
  int blocks;
  int stages;
};

/// As many blocks as still have a tile in flight beside the one in use. Several teams take longer over theirs,
/// and need two.
Residence residence_of(int teams, const AttentionNeeds& needs, const DeviceInfo& device) {
  const auto stages_in = [&](int bytes) {
    return std::min(kMostStages, (bytes - teams * needs.team_bytes) / std::max(1, needs.stage_bytes));
  };
  for (int blocks = kResidentTeams / teams; blocks > 1; blocks /= 2) {
    const int stages = stages_in(device.pooled_shared_bytes() / blocks);
    if (stages >= (teams > 1 ? 3 : 2)) return {blocks, stages};
  }
  return {1, stages_in(device.max_shared_bytes)};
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

  const Residence residence = residence_of(teams, needs, device);
  const int64_t places = int64_t{residence.blocks} * device.multiprocessors;
  const int64_t to_fill = int64_t{device.multiprocessors} * ceil_div(needs.teams_to_fill, teams);
  const bool fills = 10 * working >= 9 * to_fill;

  const KeyChunks chunks(problem.window);
  const int64_t tiles =
      std::max(1, KeyRange{0, std::min(problem.capacity, problem.window + 2 * kTileKeys)}.tiles().end);
  const int64_t all_rows = problem.queries * problem.query_heads;
  const int64_t most_slots =
      kMostScratchBytes / ((round_up(problem.v.features, 4) + 2) * size_of(compute_type(problem.type)));
  const int64_t row_slots = std::min<int64_t>(chunks.chunk_of(static_cast<int>(tiles) - 1) + 1,
                                              most_slots / (usual_rows * problem.cache_heads));

  // A cluster's blocks keep their places until the last is done, so all must fit at once.
  const int64_t room = all_rows * row_slots <= most_slots ? std::min(places / working, row_slots) : 1;
  auto cluster = static_cast<int>(std::bit_floor(static_cast<uint64_t>(
      std::clamp<int64_t>(room, 1, std::min<int64_t>(device.max_cluster, kLargestCluster)))));
  const int64_t dealt_tiles = std::max<int64_t>(2, tiles / std::max<int64_t>(1, places / working));
  if (fills || columns > problem.cache_heads ||
      tiles / cluster > std::min(kShortTiles, dealt_tiles + kJoinTiles))
    cluster = 1;

  // Helpers take the free places. Where the groups fill the GPU, there are fewer helpers than groups, so that
  // only sequences longer than the average are cut.
  const int64_t for_long = std::min(working * 85 / 100, places * 5 / 2);
  int64_t helpers = (fills ? for_long : std::max(for_long, places - working)) / columns;
  if (cluster > 1 || row_slots < 2 || problem.sequences > kMostDealtSequences ||
      tiles <= (fills ? 2 * kShortTiles : 2 + kJoinTiles))
    helpers = 0;
  const bool splits = cluster > 1 || helpers > 0;
  return {.teams = teams,
          .stages = residence.stages,
          .groups = groups,
          .columns = columns,
          .split = {.chunks = chunks,
                    .helpers = static_cast<int>(helpers),
                    .least_piece = static_cast<int>(fills ? kShortTiles : 2),
                    .row_slots = splits ? static_cast<int>(row_slots) : 0,
                    .slots = splits ? static_cast<int>(std::min(most_slots, all_rows * row_slots)) : 0},
          .grid = {.blocks = (groups + helpers) * columns * cluster,
                   .threads = teams * kTeamThreads,
                   .shared_bytes = teams * needs.team_bytes + residence.stages * needs.stage_bytes,
                   .cluster = cluster}};
}

std::ostream& operator<<(std::ostream& stream, const AttentionPlan& plan) {
  return stream << plan.groups << " groups and " << plan.split.helpers << " helpers x " << plan.columns
                << " columns x " << plan.grid.cluster << " blocks of " << plan.teams << " teams, "
                << plan.stages << " stages, " << plan.split.row_slots << " slots a row";
}

}  // namespace eaves::cuda
