#include "cuda/engine/rows/tree.h"

#include "cuda/engine/rows/knob.h"
#include "cuda/plan/banks.h"

namespace eaves::cuda {
namespace {

/// Of a few runs from the shortest up, the first with the fewest bank conflicts where rows lie end to end.
int conflict_free_run(int64_t columns, int width, int lanes, int shortest) {
  const int pitch = lanes < kWarp ? static_cast<int>(columns) : 0;
  int best = shortest;
  int fewest = kWarp + 1;
  for (int run = shortest; run <= shortest + 3 && fewest > 1; ++run) {
    const int conflicts = bank_conflicts([&](int lane) {
      return ((lane >> log2_of(lanes)) * pitch + (lane & (lanes - 1)) * run) * std::min(width, 4);
    });
    if (conflicts < fewest) best = run;
    fewest = std::min(fewest, conflicts);
  }
  return best;
}

}  // namespace

RowTree plan_tree(int64_t columns, int width, const RowTraits& traits, int most_lanes) {
  const int chunk = kChunkBytes / traits.compute_width;
  const int longest = std::max(chunk, knob("K_RUN", traits.run_bytes) / width);
  const bool interleaved = columns % kQuad == 0;
  // A few columns more than a power of two should not halve every run.
  const int lanes = power_of_two(ceil_div<int64_t>(columns, longest * 5 / 4), 1, most_lanes);
  const int64_t segments =
      ceil_div<int64_t>(std::max<int64_t>(1, columns - lanes * longest / 4), lanes * longest);
  const auto even = static_cast<int>(ceil_div(columns, lanes * segments));
  const int run = interleaved ? round_up(even, chunk) : conflict_free_run(columns, width, lanes, even);
  return {lanes, run, interleaved, ceil_div<int64_t>(columns, lanes * run)};
}

}  // namespace eaves::cuda
