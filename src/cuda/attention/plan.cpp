#include "cuda/attention/plan.h"

#include <ostream>

namespace eaves::cuda {

MergePlan plan_merge(const MergeShape& shape, const DeviceInfo& device) {
  // The figures are shares of the copy on an H100, for 4 parts in bf16.
  // A warp writes whole sectors of transposed rows only if it takes two neighbouring packs: 78%, against 38%.
  constexpr int64_t kSectorPacks = kSectorBytes / kPackBytes;
  // Rows of 128 reach 98% with a thread for each pack of a line, and 94% with one for every pack.
  constexpr int64_t kLinePacks = kLineBytes / kPackBytes;
  // Rows of 4099 reach 82% in 4 turns, and 74% in 16.
  constexpr int64_t kMostTurns = 4;
  // Small blocks use up the registers of a multiprocessor more evenly: 256 threads lose 2 to 4%.
  constexpr int kUsualThreads = 128;
  const int part_threads = power_of_two(ceil_div(shape.parts, kMergeBatch), 1, kWarp);
  const int64_t packs = std::max<int64_t>(1, shape.packs);
  const int64_t block_packs = kUsualThreads / part_threads;
  int64_t most = std::max<int64_t>(block_packs, kMergeThreads / std::max(part_threads, kWarp / 2));
  // As far as the rows fill the GPU, a thread takes several packs, which spreads the cost of its weights.
  const int64_t to_fill = int64_t{device.max_threads} * device.multiprocessors / (shape.rows * part_threads);
  const int64_t least = shape.layout == MergeLayout::transposed
                            ? kSectorPacks
                            : std::max(kLinePacks, ceil_div(packs, kMostTurns));
  most = std::min(most, std::max(to_fill, least));
  const int64_t pack_threads = ceil_div(packs, ceil_div(packs, most));
  const int64_t rows =
      std::clamp<int64_t>(block_packs / pack_threads, 1, ceil_div(shape.rows, device.multiprocessors));
  const auto threads = static_cast<int>(round_up(rows * pack_threads * part_threads, kWarp));
  return {.part_threads = part_threads,
          .pack_threads = static_cast<int>(pack_threads),
          .rows_per_block = static_cast<int>(rows),
          .one_batch = shape.parts <= int64_t{kMergeBatch} * part_threads,
          .grid = {.blocks = ceil_div(shape.rows, rows), .threads = threads}};
}

std::ostream& operator<<(std::ostream& stream, const MergePlan& plan) {
  return stream << plan.grid.blocks << " blocks of " << plan.rows_per_block << " rows x " << plan.pack_threads
                << " packs x " << plan.part_threads << " parts" << (plan.one_batch ? ", one batch" : "");
}

}  // namespace eaves::cuda
