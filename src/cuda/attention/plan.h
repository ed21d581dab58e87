#pragma once

#include <iosfwd>

#include "cuda/plan/device_info.h"
#include "cuda/plan/integers.h"

namespace eaves::cuda {

/// The parts of which a thread of merge_attention has a pack in flight.
inline constexpr int kMergeBatch = 4;
inline constexpr int kMergeThreads = 512;

/// Unless all rows are whole `aligned` packs, a pack is read element by element, and neighbouring threads read
/// neighbouring elements: of one row if it is `ragged`, and of neighbouring rows if it is `transposed`.
enum class MergeLayout : std::uint8_t { aligned, ragged, transposed };

struct MergeShape {
  int64_t rows;
  int64_t parts;
  /// Of one row.
  int64_t packs;
  MergeLayout layout;
};

/// A row stays within one block, so that its outputs may replace a part.
struct MergePlan {
  /// The threads of a warp that share a pack's parts, in turn. This fixes the order of every sum, so it
  /// follows from the number of parts alone.
  int part_threads;
  /// The packs of a row that are merged at a time.
  int pack_threads;
  int rows_per_block;
  /// Whether a thread has only one batch of parts, and so finds them and their weights once.
  bool one_batch;
  Grid grid;
};

MergePlan plan_merge(const MergeShape& shape, const DeviceInfo& device);

std::ostream& operator<<(std::ostream& stream, const MergePlan& plan);

}  // namespace eaves::cuda
