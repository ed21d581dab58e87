#include "cuda/linear/plan.h"

#include <cmath>
#include <limits>
#include <ostream>

namespace eaves::cuda {
namespace {

/// What is asked of L2 while the kernel before is still running. A plain stream of 33 MB took 12.0 us with
/// this, and 12.7 without (H100).
constexpr int kEarlyBytes = 4 << 20;
constexpr int kMaxSlices = 8;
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

/// Enough for every multiprocessor to have some 16 warps. A token is taken to choose four experts.
int slices_for(const LinearShape& shape, const DeviceInfo& device) {
  const int64_t tiles = ceil_div<int64_t>(shape.outputs, kWeightTileRows) * (shape.routed ? 4 : 1);
  const int64_t wanted = std::min(int64_t{16} * device.multiprocessors / tiles, chunks_of(shape));
  // The smallest block, with two stages, must fit in half of the shared memory.
  const int slice_bytes =
      kWeightTileRows * kWeightChunkPitch + fewest_x_tiles(shape.chunk) * kXTileRows * shape.chunk.x_pitch;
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
  const int per_row = std::max(stages * kWeightChunkPitch, sums) + table_row_bytes(shape.chunk, choice.x_tiles);
  const int per_slice = std::max(stages * x_slice_bytes_of(shape, choice), 4 * sums);
  return std::min(max_warps_for(choice.x_tiles) / (resident * choice.slice_warps),
                  (room / choice.slice_warps - per_slice) / (choice.warp_rows() * per_row));
}

/// The passes over a matrix: one for each batch, or for each expert that may be chosen.
int64_t passes_of(const LinearShape& shape, const Choice& choice) {
  const int64_t batches = ceil_div<int64_t>(shape.rows, batch_rows_of(shape, choice));
  return shape.routed ? std::max(batches, std::min(shape.rows, shape.experts)) : batches;
}

/// A cluster lies within one GPC, so large ones leave some multiprocessors over. The share is an estimate.
int usable_multiprocessors(const Choice& choice, const DeviceInfo& device) {
  return device.multiprocessors - (choice.cluster() > 2 ? device.multiprocessors / 11 : 0);
}

/// A rough time in nanoseconds. The arithmetic is fitted to this kernel on an H100 with its copies left out,
/// and the cost of a cluster to a plain stream there. The other constants are estimates.
double cost_of(const LinearShape& shape, const Choice& choice, int resident, const DeviceInfo& device) {
  constexpr double kL2BytesPerNs = 38;  // to one multiprocessor
  constexpr double kBlockGap = 1500;
  constexpr double kClusterRank = 700;
  constexpr double kLatency = 650;
  const int tile_rows = choice.weight_warps * choice.warp_rows();
  const auto passes = static_cast<double>(passes_of(shape, choice));
  const double blocks =
      passes * static_cast<double>(ceil_div<int64_t>(shape.outputs, tile_rows) * choice.cluster());
  const double each = std::ceil(blocks / usable_multiprocessors(choice, device));
  const double rounds = std::ceil(each / resident);
  const auto steps = static_cast<double>(steps_of(shape, choice));
  const double memory =
      passes * static_cast<double>(shape.outputs) * static_cast<double>(shape.row_bytes) / device.bandwidth;
  const double l2 = each * steps * choice.slice_warps *
                    (tile_rows * kWeightChunkBytes + x_slice_bytes_of(shape, choice)) / kL2BytesPerNs;
  const double waits = rounds * std::ceil(steps / (choice.stages - 1)) * kLatency;
  // Four schedulers share the warps, and one warp alone keeps its scheduler half busy. The warps of a single
  // block all stall at the same time.
  const int operands = weight_tiles_for(choice.x_tiles) * shape.chunk.x_pitch / 36;
  const double turns = std::max(std::ceil(each * choice.weight_warps * choice.slice_warps / 4), 1.7 * rounds);
  const double arithmetic = turns * steps * (80 + operands * (6 + 5.5 * choice.x_tiles)) *
                            (std::min<double>(each, resident) > 1 ? 1 : 1.12);
  return std::max({memory, l2, waits, arithmetic}) + 0.1 * (l2 + waits + arithmetic) +
         kClusterRank * log2_of(choice.cluster()) * rounds + (resident == 1 ? kBlockGap * (rounds - 1) : 0);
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
  for (; best.stages == 0; choice.x_tiles /= 2) {
    for (choice.slice_warps = choice.slices; choice.slice_warps > 0 && choice.cluster() <= device.max_cluster;
         choice.slice_warps /= 2) {
      for (choice.stages = kMaxLinearStages; choice.stages >= 2; --choice.stages) {
        consider(1);
        consider(2);
      }
    }
  }
  return best;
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
  plan.x_offset = warps * choice.warp_rows() * kWeightChunkPitch;
  plan.x_slice_bytes = x_slice_bytes_of(shape, choice);
  plan.stage_bytes = plan.x_offset + choice.slice_warps * plan.x_slice_bytes;
  plan.sums_pitch = tile_rows + 4;
  const int pipeline = std::min(plan.steps, choice.stages) * plan.stage_bytes;
  const int sums = choice.slice_warps * plan.batch_rows * plan.sums_pitch * chunk.sum_bytes;
  plan.grid = {ceil_div<int64_t>(shape.outputs, tile_rows) * slots * choice.cluster(), warps * kWarp,
               plan.stages_offset + std::max(pipeline, sums), choice.cluster()};

  if (device.has_hopper_features() && !shape.routed && shape.row_bytes >= kPackBytes) {
    const int resident = choice.weight_warps <= most_weight_warps(shape, choice, 2, device) ? 2 : 1;
    plan.early_blocks =
        static_cast<int>(std::min(plan.grid.blocks, int64_t{device.multiprocessors} * resident));
    const int early_rows = std::max(1, plan.early_blocks / choice.cluster()) * tile_rows;
    plan.early_bytes = static_cast<int>(
        std::min<int64_t>(round_up(kEarlyBytes / early_rows, 2 * kLineBytes), shape.row_bytes & -kPackBytes));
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
