#include "cuda/attention/decode_plan.h"

#include <ostream>

namespace eaves::cuda {
namespace {

constexpr int64_t kMostScratchBytes = 64 << 20;
/// Registers allow so many teams on a multiprocessor.
constexpr int kResidentTeams = 4;
/// Each helper reads every length.
constexpr int64_t kMostDealtSequences = 1024;

// Tuned on an H100.

/// A second team that only copies takes a lone block from 1.55 us a tile to 1.23.
constexpr int kLeastTeams = 2;
/// Where fp8 is widened by bit operations, every team is needed for that: 81% of a copy against 72%.
constexpr int kFirstWithFp8 = 89;
constexpr int kLargeStageBytes = 32 << 10;
/// A piece has at least so many tiles where the groups fill the GPU, and otherwise one chunk's.
constexpr int kLeastPiece = 8;
constexpr int kShortestChunk = 2;
/// Cutting up to so many tiles saves less than the second kernel costs: where the groups fill half the GPU, and
/// otherwise.
constexpr int64_t kBusyShortTiles = 32;
constexpr int64_t kShortTiles = 4;
/// A sharer may take so many tiles while others have fewer.
constexpr int64_t kSharedTiles = 16;
/// A ragged batch is cut into two pieces a group, within so many times the blocks that run at once. With one
/// time, batches of 7 to 70 sequences took 7 to 16% longer.
constexpr int64_t kLeastWaves = 4;
constexpr int64_t kMostWaves = 6;

struct Residence {
  /// On a multiprocessor.
  int blocks;
  int stages;
};

/// As many blocks as still have a tile in flight beside the one in use.
Residence residence_of(int teams, bool alone, const AttentionNeeds& needs, const DeviceInfo& device) {
  const auto stages_in = [&](int bytes) {
    return std::min(kMostStages, (bytes - teams * needs.team_bytes) / std::max(1, needs.stage_bytes));
  };
  for (int blocks = alone ? 1 : kResidentTeams / teams; blocks > 1; blocks /= 2) {
    const int stages = stages_in(device.pooled_shared_bytes() / blocks);
    if (stages >= 2) return {blocks, stages};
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
  const int least_teams =
      size_of(problem.k.array.type) == 1 && device.architecture < kFirstWithFp8 ? 1 : kLeastTeams;
  const auto teams = static_cast<int>(
      std::min<int64_t>(std::max<int64_t>(least_teams, ceil_div(usual_rows, needs.team_rows)), most_teams));
  const int64_t rows = int64_t{teams} * needs.team_rows;
  // With offsets: the first group of each sequence and of the padding, then one for each further `rows`.
  const int64_t groups = problem.query_offsets.data != nullptr
                             ? problem.sequences + ceil_div(problem.queries * heads, rows)
                             : sequences * ceil_div(heads, rows);
  const int64_t columns =
      problem.cache_heads * std::max<int64_t>(1, ceil_div(problem.v.features, needs.features));
  const int64_t working = columns * sequences * ceil_div(usual_rows, rows);

  const KeyChunks chunks(problem.window);
  const int64_t tiles =
      std::max(1, KeyRange{0, std::min(problem.capacity, problem.window + 2 * kTileKeys)}.tiles().end);
  const int64_t all_rows = problem.queries * problem.query_heads;
  const int64_t most_slots =
      kMostScratchBytes / ((round_up(problem.v.features, 4) + 2) * size_of(compute_type(problem.type)));
  const int64_t row_slots = std::min<int64_t>(chunks.chunk_of(static_cast<int>(tiles) - 1) + 1,
                                              most_slots / (usual_rows * problem.cache_heads));

  // A block for each multiprocessor is enough if that spares short sequences the join (16 of 520 tokens
  // take 17.6 us instead of 20.4), or if its tiles are large and all the work is even.
  const bool nearly_fills = working <= device.multiprocessors && 4 * working >= 3 * device.multiprocessors;
  const bool alone =
      (nearly_fills && tiles <= kBusyShortTiles) ||
      (sequences == 1 && working < device.multiprocessors && needs.stage_bytes >= kLargeStageBytes);
  const Residence residence = residence_of(teams, alone, needs, device);
  const int64_t places = int64_t{residence.blocks} * device.multiprocessors;
  const bool fills = 10 * working >= 9 * places;

  const bool splits = row_slots > 1 && tiles > (2 * working > places ? kBusyShortTiles : kShortTiles);
  // Helpers follow the lengths, which matters little if there is only one, or if none can be long.
  int64_t sharers = std::clamp<int64_t>(places / working, 1, splits ? row_slots : 1);
  if (all_rows * row_slots > most_slots || (sequences > 1 && tiles > sharers * kSharedTiles)) sharers = 1;
  // In an even batch they only take the free places. A ragged one is cut finer, for its blocks to pack well.
  const bool deals = splits && sharers == 1 && problem.sequences <= kMostDealtSequences;
  const int64_t helpers =
      deals ? std::clamp(2 * working, kLeastWaves * places, kMostWaves * places) / columns : 0;
  const int64_t even_helpers = deals && !fills ? (places - working) / columns : 0;
  const bool has_slots = sharers > 1 || helpers > 0;
  return {.teams = teams,
          .stages = residence.stages,
          .groups = groups,
          .columns = columns,
          .split = {.chunks = chunks,
                    .helpers = static_cast<int>(helpers),
                    .even_helpers = static_cast<int>(even_helpers),
                    .least_piece = fills ? kLeastPiece : kShortestChunk,
                    .row_slots = has_slots ? static_cast<int>(row_slots) : 0,
                    .slots = has_slots ? static_cast<int>(std::min(most_slots, all_rows * row_slots)) : 0},
          .sharers = static_cast<int>(sharers),
          .grid = {.blocks = (groups + helpers) * columns * sharers,
                   .threads = teams * kTeamThreads,
                   .shared_bytes = teams * needs.team_bytes + residence.stages * needs.stage_bytes}};
}

std::ostream& operator<<(std::ostream& stream, const AttentionPlan& plan) {
  return stream << plan.groups << " groups and " << plan.split.helpers << " helpers x " << plan.columns
                << " columns x " << plan.sharers << " blocks of " << plan.teams << " teams, " << plan.stages
                << " stages, " << plan.split.row_slots << " slots a row";
}

}  // namespace eaves::cuda
