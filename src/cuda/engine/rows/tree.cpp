#include "cuda/engine/rows/tree.h"

#include "cuda/plan/banks.h"

namespace eaves::cuda {
namespace {

/// Runs are so many times longer in rows that are read by element. On an H100 that took bf16 softmax of 197
/// columns from 179 us to 146. Past so many bytes, a row has too few threads.
constexpr int kOddRuns = 2;
constexpr int kLongestRunBytes = 256;
/// Along an outer axis, past the length of a short row. With 128, a masked softmax of a transposed bf16 matrix
/// fell from 63% of a copy to 46%; with 32, rms_norm in f32 from 81% to 70% (H100).
constexpr int kOuterRun = 64;
constexpr int kShortOuterRow = 1024;
/// Up to this length, a row that fills its warps is held in registers whatever its type. A weight would take
/// much of a staged tile, so rows that have one are held until their cluster is better served by longer runs:
/// bf16 rms_norm of 200704 columns reached 94% of a copy with those, and 66% without (H100).
constexpr int kLongestShortRow = 8192;
constexpr int kLongestShortWeighedRow = 32768;
/// Past this, a staged weight leaves room for few rows, which need more threads each.
constexpr int kLongestWeighedRowBytes = 16384;
constexpr int kHeldSegment = kWarp * kHeldColumns;

/// Whether a row of whole quads keeps to runs that any operation can hold.
bool takes_held_runs(int64_t columns, const RowTraits& traits) {
  if (columns > kLongestShortRow) return traits.shared != 0 && columns <= kLongestShortWeighedRow;
  const int segment = power_of_two(columns, least_held_lanes(traits) * kHeldColumns, kHeldSegment);
  // Narrow teams cannot afford a chunk that is mostly empty: layer_norm of 200 columns fell from 72% of a copy
  // to 54% (H200).
  const int64_t filled = segment < kHeldSegment && columns % (segment / 4) != 0 ? 0 : columns;
  return 100 * filled >= traits.least_fill * round_up<int64_t>(columns, segment);
}

/// Narrow teams hold such 16-bit rows badly: layer_norm of 200 columns reached 67% of a copy, and 96% staged in
/// long runs (H100).
bool cuts_sectors(int64_t columns, int width) {
  return width == 2 && columns < kHeldSegment / 2 && columns * width % kSectorBytes != 0;
}

/// Of a few runs from the shortest up, the first with the fewest bank conflicts where rows lie end to end.
/// Lengths beside a power of two, such as 513, need a longer search.
int conflict_free_run(int64_t columns, int width, int lanes, int shortest) {
  const int pitch = lanes < kWarp ? static_cast<int>(columns) : 0;
  int best = shortest;
  int fewest = kWarp + 1;
  for (int run = shortest; run <= shortest + (fewest > 2 ? 16 : 3) && fewest > 1; ++run) {
    const int conflicts = bank_conflicts([&](int lane) {
      return ((lane >> log2_of(lanes)) * pitch + (lane & (lanes - 1)) * run) * std::min(width, 4);
    });
    if (conflicts < fewest) best = run;
    fewest = std::min(fewest, conflicts);
  }
  return best;
}

}  // namespace

RowTree plan_tree(int64_t columns, int width, const RowTraits& traits, bool outer) {
  const bool interleaved = columns % kQuad == 0;
  const int chunk = kChunkBytes / traits.compute_width;
  int longest = traits.run_bytes / width;
  if (outer) {
    longest = columns > kShortOuterRow ? kOuterRun : std::min(longest, kOuterRun);
  } else if (interleaved && !cuts_sectors(columns, width) && takes_held_runs(columns, traits)) {
    longest = std::min(longest, kHeldColumns);
  } else if (traits.shared != 0 && columns * width > kLongestWeighedRowBytes) {
    longest = std::min(longest, held_columns(traits.held_bytes, width));
  } else if (!interleaved || cuts_sectors(columns, width)) {
    longest *= kOddRuns;
  }
  longest = std::clamp(longest, chunk, kLongestRunBytes / width);
  // A few columns more than a power of two should not halve every run, unless it could then not be held, or
  // would narrow a transposed tile: masked softmax of 5248 columns reached 38% of a copy, not 65% (H100).
  const bool holds =
      interleaved && (longest == kHeldColumns || (longest == traits.held_bytes / width &&
                                                  2 * columns > least_held_lanes(traits) * longest));
  const int spare = (outer ? columns > kShortOuterRow : holds) ? 0 : longest / 4;
  const int lanes = power_of_two(ceil_div<int64_t>(columns, longest + spare), 1, outer ? kOuterLanes : kWarp);
  const int64_t segments = ceil_div<int64_t>(std::max<int64_t>(1, columns - lanes * spare), lanes * longest);
  const auto even = static_cast<int>(ceil_div(columns, lanes * segments));
  const int run = interleaved ? round_up(even, chunk) : conflict_free_run(columns, width, lanes, even);
  return {lanes, run, interleaved, ceil_div<int64_t>(columns, lanes * run)};
}

}  // namespace eaves::cuda
