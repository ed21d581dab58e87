#include "cuda/linear/plan.h"

#include <cmath>
#include <limits>
#include <ostream>

#include "cuda/plan/device_limits.h"

namespace eaves::cuda {
namespace {

// Tuned on an H100.

/// What is asked of L2 while the kernel before is still running. It saves 1 us. A large plain weight gets twice
/// as much.
constexpr int kEarlyBytes = 4 << 20;
constexpr int kMaxSlices = 8;
/// A row of so many chunks is worth two slices.
constexpr int kLeastHalvedChunks = 12;
/// Up to so many rows, Batches can tell which is the first to choose an expert.
constexpr int kMaxRowSlots = 1 << 12;

/// What a plan is free to choose.
struct Choice {
  int slices;
  int slice_warps;
  int x_tiles;
  int weight_warps;
  int stages;

  [[nodiscard]] int cluster() const { return slices / slice_warps; }
  [[nodiscard]] int warp_rows() const { return weight_tiles_for(x_tiles) * kWeightTileRows; }
};

int64_t chunks_of(const LinearShape& shape) { return ceil_div<int64_t>(shape.row_bytes, kWeightChunkBytes); }

int64_t steps_of(const LinearShape& shape, const Choice& choice) {
  return (chunks_of(shape) + choice.slices - 1) >> log2_of(choice.slices);
}

int batch_rows_of(const LinearShape& shape, const Choice& choice) {
  return static_cast<int>(std::min<int64_t>(shape.rows, int64_t{choice.x_tiles} * kXTileRows));
}

int x_slice_bytes_of(const LinearShape& shape, const Choice& choice) {
  return (choice.x_tiles == 1 ? batch_rows_of(shape, choice) : choice.x_tiles * kXTileRows) *
         shape.chunk.x_pitch;
}

int fewest_x_tiles(const ChunkFormat& chunk) { return chunk.x_tile_counts & -chunk.x_tile_counts; }

/// Enough for every multiprocessor to have some 16 warps. A batch is taken to choose 16 experts.
int slices_for(const LinearShape& shape, const DeviceInfo& device) {
  const int64_t tiles = ceil_div<int64_t>(shape.outputs, kWeightTileRows) * (shape.routed ? 16 : 1);
  int64_t wanted = std::min(int64_t{16} * device.multiprocessors / tiles, chunks_of(shape));
  // Two read the memory in longer runs, and let several waves end more evenly. But one wave of codes is bound
  // by arithmetic, and needs the tallest blocks.
  if (chunks_of(shape) >= kLeastHalvedChunks && wanted < (shape.chunk.groups == 0 ? 2 : 1)) wanted = 2;
  // The smallest block, with two stages, must fit in half of the shared memory.
  const int slice_bytes =
      kWeightTileRows * kWeightChunkBytes + fewest_x_tiles(shape.chunk) * kXTileRows * shape.chunk.x_pitch;
  const int most =
      std::min(kMaxSlices, device.max_cluster * std::max(1, device.max_shared_bytes / (4 * slice_bytes)));
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(std::clamp<int64_t>(wanted, 1, most))));
}

/// The most weight_warps with which so many blocks share a multiprocessor; 0 or less if none fit.
int most_weight_warps(const LinearShape& shape, const Choice& choice, int resident, const DeviceInfo& device) {
  constexpr int kHeaderBytes = 64 * sizeof(BatchRow) + 2 * kLineBytes;
  const int room =
      (resident == 1 ? device.max_shared_bytes : device.pooled_shared_bytes() / resident) - kHeaderBytes;
  const int stages = static_cast<int>(std::min<int64_t>(steps_of(shape, choice), choice.stages));
  const int sums = batch_rows_of(shape, choice) * shape.chunk.sum_bytes;
  const int per_row = std::max(stages * kWeightChunkBytes, sums) + table_row_bytes(shape.chunk, choice.x_tiles);
  const int per_slice = std::max(stages * x_slice_bytes_of(shape, choice), 4 * sums);
  return std::min(max_warps_for(choice.x_tiles) / (resident * choice.slice_warps),
                  (room / choice.slice_warps - per_slice) / (choice.warp_rows() * per_row));
}

/// The passes over a matrix: one for each batch, or for each expert that may be chosen.
int64_t passes_of(const LinearShape& shape, const Choice& choice) {
  const int64_t batches = ceil_div<int64_t>(shape.rows, batch_rows_of(shape, choice));
  return shape.routed ? std::max(batches, std::min(shape.rows, shape.experts)) : batches;
}

/// A cluster lies within one GPC, so large ones leave some multiprocessors over.
int usable_multiprocessors(const Choice& choice, const DeviceInfo& device) {
  return device.resident_clusters(choice.cluster()) * choice.cluster();
}

/// A rough time in nanoseconds, fitted to some 5,000 plans for 50 problems on an H100.
double cost_of(const LinearShape& shape, const Choice& choice, int resident, const DeviceInfo& device) {
  constexpr double kL2BytesPerNs = 62;  // to one multiprocessor
  constexpr double kMemoryBytesPerNs = 25;
  constexpr double kBlockGap = 1500;
  constexpr double kClusterRank = 830;
  constexpr double kLatency = 750;
  constexpr double kBarrierShare = 0.005;  // for each warp
  const int tile_rows = choice.weight_warps * choice.warp_rows();
  const auto passes = static_cast<double>(passes_of(shape, choice));
  const double blocks =
      passes * static_cast<double>(ceil_div<int64_t>(shape.outputs, tile_rows) * choice.cluster());
  const double each = std::ceil(blocks / usable_multiprocessors(choice, device));
  const double together = std::min<double>(each, resident);
  const double rounds = std::ceil(each / together);
  const auto steps = static_cast<double>(steps_of(shape, choice));
  const double memory = 1.1 * passes * static_cast<double>(shape.outputs) *
                        static_cast<double>(shape.row_bytes) / device.bandwidth;
  const int x_bytes = x_slice_bytes_of(shape, choice);
  const double stage_bytes = choice.slice_warps * (tile_rows * kWeightChunkBytes + x_bytes);
  const double l2 = each * steps * stage_bytes / kL2BytesPerNs;
  const double waits = rounds * std::ceil(steps / (choice.stages - 1)) * kLatency;
  // One warp alone does not keep its scheduler busy.
  const double turns =
      std::max(std::ceil(each * choice.weight_warps * choice.slice_warps / kSchedulers), 1.4 * rounds);
  const int operands = weight_tiles_for(choice.x_tiles) * shape.chunk.x_pitch / 32;
  const int x_copies = ceil_div(x_bytes, kWarp * kPackBytes * choice.weight_warps);
  double arithmetic = turns * steps * (56 + operands * (12 + 4.9 * choice.x_tiles) + 7.8 * x_copies);
  if (choice.weight_warps > 1) arithmetic *= 1 + kBarrierShare * choice.weight_warps * choice.slice_warps;
  // The first stage arrives among the others, and codes have no time to make up for that.
  if (shape.chunk.groups > 0)
    arithmetic +=
        0.18 * std::min<double>(choice.stages - 1, steps) * together * stage_bytes / kMemoryBytesPerNs;
  const double exchanged =
      choice.cluster() > 1 ? tile_rows * batch_rows_of(shape, choice) * shape.chunk.sum_bytes : 0;
  return std::max({memory, l2, waits, arithmetic}) + 0.13 * (l2 + waits + arithmetic) +
         (kClusterRank * log2_of(choice.cluster()) + kBlockGap / together) * rounds +
         each * exchanged / kMemoryBytesPerNs;
}

/// With more, L1 has no room for the scales of codes, and with few rows the next kernel has none to start in.
/// Six took e2m1 from 29 us to 34, and a step of Llama 3.1 8B from 5.54 ms to 5.69.
int most_stages(const LinearShape& shape, const Choice& choice) {
  return shape.chunk.groups > 0 || choice.x_tiles == 1 ? 3 : kMaxLinearStages;
}

Choice choose(const LinearShape& shape, const DeviceInfo& device) {
  // An expert is given room for twice its share of the rows.
  const int64_t rows = shape.routed ? shape.rows / std::max<int64_t>(1, shape.experts / 2) : shape.rows;
  Choice choice{slices_for(shape, device), 0, fewest_x_tiles(shape.chunk), 0, 0};
  while (int64_t{choice.x_tiles} * kXTileRows < rows && (shape.chunk.x_tile_counts & 2 * choice.x_tiles) != 0)
    choice.x_tiles *= 2;
  Choice best{};
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](int resident) {
    const int most = most_weight_warps(shape, choice, resident, device);
    if (most < 1) return;
    // As tall as fits, but no taller than leaves the last round of blocks full.
    const int64_t warps = ceil_div<int64_t>(shape.outputs, choice.warp_rows());
    const int64_t places = std::max(1, usable_multiprocessors(choice, device) * resident / choice.cluster());
    const int64_t all = warps * passes_of(shape, choice);
    const int64_t even = ceil_div(all, places * ceil_div(all, places * most));
    choice.weight_warps = static_cast<int>(ceil_div(warps, ceil_div(warps, even)));
    if (const double cost = cost_of(shape, choice, resident, device); cost < least) {
      least = cost;
      best = choice;
    }
  };
  const auto consider_blocks = [&] {
    for (choice.slice_warps = choice.slices; choice.slice_warps > 0 && choice.cluster() <= device.max_cluster;
         choice.slice_warps /= 2) {
      for (choice.stages = most_stages(shape, choice); choice.stages >= 2; --choice.stages) {
        for (const int resident : {1, 2, 4}) consider(resident);
      }
    }
  };
  // Fewer rows at a time read the weight again, but that beats a block that x leaves no room in.
  const auto cramped = [&] {
    return best.stages == 0 ||
           (choice.x_tiles > 1 && device.max_shared_bytes < 4 * x_slice_bytes_of(shape, best));
  };
  for (; choice.x_tiles >= fewest_x_tiles(shape.chunk) && cramped(); choice.x_tiles /= 2) consider_blocks();
  // Half as many may also do with a smaller cluster: on an H200, 64 rows by a uint4 weight of 4096 x 14336 took
  // 43 us instead of 55. Where they are rated only a little better, they can lose.
  if (!shape.routed && choice.x_tiles >= std::max(2, fewest_x_tiles(shape.chunk))) {
    least /= 1.1;
    consider_blocks();
  }
  return best;
}

/// Blocks that start early take whatever room the kernel before leaves, and pile up there. With so much shared
/// memory, none gets more than its share: one row by 4096 x 4096 took 11.9 us instead of 14.3.
int evening_bytes(int64_t blocks, const Choice& choice, const DeviceInfo& device) {
  constexpr int64_t kMostShare = 12;
  const auto share = ceil_div<int64_t>(blocks, usable_multiprocessors(choice, device));
  if (!device.has_hopper_features() || share > kMostShare) return 0;
  return static_cast<int>((device.max_shared_bytes + kStaticSharedBytes) / (share + 1));
}

LinearPlan laid_out(const LinearShape& shape, const Choice& choice, const DeviceInfo& device) {
  const ChunkFormat& chunk = shape.chunk;
  const int warps = choice.weight_warps * choice.slice_warps;
  const int tile_rows = choice.weight_warps * choice.warp_rows();
  LinearPlan plan{};
  plan.x_tiles = choice.x_tiles;
  plan.slices = choice.slices;
  plan.weight_warps = SmallDivisor(choice.weight_warps);
  plan.slice_warps_log2 = log2_of(choice.slice_warps);
  plan.cluster_log2 = log2_of(choice.cluster());
  plan.tile_rows = SmallDivisor(tile_rows);
  plan.batch_rows = batch_rows_of(shape, choice);
  plan.slot_is_row = shape.routed && shape.rows <= std::min<int64_t>(shape.experts + 2, kMaxRowSlots);
  int64_t slots = ceil_div<int64_t>(shape.rows, plan.batch_rows);
  if (shape.routed) slots = plan.slot_is_row ? shape.rows : shape.experts + 2;
  plan.slots = SmallDivisor(std::min<int64_t>(slots, std::numeric_limits<int>::max()));
  plan.steps = static_cast<int>(steps_of(shape, choice));
  plan.stages = choice.stages;
  plan.admit_step = std::max(0, plan.steps - choice.stages);

  plan.tables_offset = round_up(plan.batch_rows * static_cast<int>(sizeof(BatchRow)) + warps * 4, kPackBytes);
  plan.stages_offset = round_up(
      plan.tables_offset + warps * choice.warp_rows() * table_row_bytes(chunk, choice.x_tiles), kLineBytes);
  plan.x_offset = warps * choice.warp_rows() * kWeightChunkBytes;
  plan.x_slice_bytes = x_slice_bytes_of(shape, choice);
  plan.stage_bytes = plan.x_offset + choice.slice_warps * plan.x_slice_bytes;
  plan.sums_pitch = tile_rows + 4;
  const int pipeline = std::min(plan.steps, choice.stages) * plan.stage_bytes;
  const int sums = choice.slice_warps * plan.batch_rows * plan.sums_pitch * chunk.sum_bytes;
  const int64_t blocks = ceil_div<int64_t>(shape.outputs, tile_rows) * slots * choice.cluster();
  const int bytes =
      std::max(plan.stages_offset + std::max(pipeline, sums), evening_bytes(blocks, choice, device));
  plan.grid = {blocks, warps * kWarp, bytes, choice.cluster()};

  if (device.has_hopper_features() && (!shape.routed || plan.slot_is_row) && shape.row_bytes >= kPackBytes) {
    const int resident = std::clamp(device.pooled_shared_bytes() / plan.grid.shared_bytes, 1,
                                    max_warps_for(choice.x_tiles) / warps);
    plan.early_blocks =
        static_cast<int>(std::min(plan.grid.blocks, int64_t{device.multiprocessors} * resident));
    const bool doubles = chunk.groups == 0 && shape.outputs * shape.row_bytes >= int64_t{6} * kEarlyBytes;
    const int early_rows = std::max(1, plan.early_blocks / choice.cluster()) * tile_rows;
    plan.early_bytes = static_cast<int>(std::min<int64_t>(
        round_up((doubles ? 2 : 1) * kEarlyBytes / early_rows, 2 * kLineBytes), shape.row_bytes & -kPackBytes));
  }
  return plan;
}

}  // namespace

LinearPlan plan_linear(const LinearShape& shape, const DeviceInfo& device) {
  return laid_out(shape, choose(shape, device), device);
}

std::ostream& operator<<(std::ostream& stream, const LinearPlan& plan) {
  return stream << plan.grid.blocks << " blocks of " << plan.tile_rows.value() << " x " << plan.batch_rows
                << " rows, " << plan.slices << " slices over " << plan.grid.cluster << ", " << plan.stages
                << " stages, " << plan.grid.threads << " threads, " << plan.grid.shared_bytes
                << " shared bytes";
}

}  // namespace eaves::cuda
