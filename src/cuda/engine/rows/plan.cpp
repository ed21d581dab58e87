#include "cuda/engine/rows/plan.h"

#include <ostream>
#include <span>

#include "cuda/engine/rows/staging.h"

namespace eaves::cuda {
namespace {

// Tuned on an H100, on softmax and rms_norm over 256 MB.

/// The least threads of a block that takes whole rows.
constexpr int kBlockThreads = 128;
/// A block that could be a cluster instead leaves room for so many on a multiprocessor.
constexpr int kResidentSlices = 3;
/// The staged bytes for each warp, where a block has whole rows and where it has a slice.
constexpr int kBytesPerWarp = 4300;
constexpr int kBytesPerSliceWarp = 8500;
/// With nothing to write, a warp's start weighs more: logsumexp of 24 columns went from 74% of a copy to 80%.
constexpr int kBytesPerReadingWarp = 6500;
/// A transposed operand is moved in runs of up to a cache line.
constexpr int kWidestRun = 128;
/// With fewer warps for each multiprocessor, a thread takes only one run.
constexpr int kBusyWarps = 32;
/// While blocks are few, a row is spread until each has this many segments.
constexpr int kSpreadSegments = 16;
/// A held row is spread over a cluster until its blocks have so many threads: where there are fewer blocks
/// than multiprocessors, and otherwise.
constexpr int kSparseHeldThreads = 256;
constexpr int kHeldThreads = 512;
/// Twice the usual lookahead took staged rows of 50257 from 297 us to 294. It cost held clusters 2 points of a
/// copy, and on an H200 gained them as many.
constexpr int kLongLookahead = 2 * kLookaheadBytes;
/// On an H200, prefetching spans of 512 bytes took f32 softmax_partials from 92% of a copy to 59%.
constexpr int kLeastPrefetch = 2048;
/// Any team is held up to so many elements for each multiprocessor, where that saves 1 to 2 us of waiting.
constexpr int64_t kMostSparseElements = 8192;
/// An operand of up to so many bytes is taken to stay in L2.
constexpr int kCachedBytes = 8 << 20;
/// With more bytes of streams for each thread, holding loses: a masked f32 softmax reached 95% of a copy, and
/// 99% staged (H200).
constexpr int kMostStreamedRun = 128;
/// Rows that are only reduced are read once even when they are split. From so many elements in all, that repays
/// two more launches if a cluster would be larger than this: cross_entropy of 200704 columns went from 86% of a
/// copy to 91%, and of 65536 from 94% to 89%.
constexpr int kLeastSplit = 1 << 24;
constexpr int kMostReadingCluster = 4;
/// The most cooperative blocks that share a row. With 16, f32 softmax of 262144 columns took 563 us, not 453.
constexpr int kMostCooperating = 32;
/// With less shared memory, too few staged slices are in flight: softmax of 50257 columns took 650 us where
/// reading it twice took 428.
constexpr int kLeastCooperativeBytes = 128 << 10;
/// The most threads of any block.
constexpr int kMostThreads = 1024;
/// The shared memory that CUDA keeps for each block.
constexpr int kReservedBytes = 1024;

/// The blocks that a multiprocessor is sure to hold.
int resident_blocks(const Grid& grid, const RowTraits& traits, const DeviceInfo& device) {
  constexpr int kMostBlocks = 16;  // on sm_86
  return std::clamp(std::min(device.pooled_shared_bytes() / (grid.shared_bytes + kReservedBytes),
                             resident_row_threads(traits.compute_width, device.architecture) / grid.threads),
                    1, kMostBlocks);
}

class Planner {
 public:
  Planner(const RowJob& job, const RowTraits& traits, const DeviceInfo& device, bool cooperates)
      : job_(job),
        traits_(traits),
        device_(device),
        rows_(job.rows.count()),
        cooperates_(cooperates),
        most_sharing_(cooperates ? std::min(kMostCooperating,
                                            static_cast<int>(std::bit_floor<unsigned>(device.multiprocessors)))
                                 : device.max_cluster) {
    for (int array = kMaxRowOperands - 1; array >= 0; --array) {
      if (runs_along_rows(job, array)) across_width_ = size_of(job.operands[array].type);
    }
    for (int array = 0; array < kMaxRowOperands; ++array) {
      if (job.operands[array].data != nullptr) read_ |= traits.read & 1U << array;
    }
    plan_.light = (read_ & ~traits.shared) == 1;
    const bool outer = runs_along_rows(job, 0) && job.rows.inner_size() >= kWarp / kOuterLanes;
    plan_.tree = plan_tree(job.columns, size_of(job.operands[0].type), traits, outer);
  }

  RowPlan plan() {
    if (fits_registers()) hold();
    if (!plan_.held || !reaches_quads() || !holding_pays()) stage();
    const int64_t tiles = rows_ / plan_.band_rows * ceil_div<int64_t>(plan_.band_rows, plan_.tile_rows);
    plan_.tasks = tiles * plan_.slices;
    plan_.grid.cooperative = plan_.driver == RowDriver::cooperative;
    plan_.grid.blocks = ceil_div(tiles, tiles_per_block(tiles)) * plan_.slices;
    plan_.grid.cluster =
        plan_.driver == RowDriver::cluster || plan_.grid.cooperative ? static_cast<int>(plan_.slices) : 1;
    if (!plan_.grid.cooperative) look_ahead();
    return plan_;
  }

 private:
  /// Tests lower max_threads, so that short rows reach every driver.
  [[nodiscard]] int scaled(int bytes) const { return bytes / (kMostThreads / device_.max_threads); }

  [[nodiscard]] int most_threads() const {
    const unsigned resident = resident_row_threads(traits_.compute_width, device_.architecture);
    return std::min(device_.max_threads, static_cast<int>(std::bit_floor(resident)));
  }

  [[nodiscard]] int slice_bytes() const { return device_.pooled_shared_bytes() / kResidentSlices; }

  [[nodiscard]] int bytes_per_warp() const {
    // A staged weight leaves room for fewer warps. So rms_norm of 214530 columns went from 41% of a copy to
    // 58%.
    if (plan_.slices > 1 && (read_ & traits_.shared) == 0) return kBytesPerSliceWarp;
    return traits_.written == 0 ? kBytesPerReadingWarp : kBytesPerWarp;
  }

  /// Where blocks wait for each other, there are no more than can run at once.
  [[nodiscard]] int64_t tiles_per_block(int64_t tiles) const {
    if (!plan_.grid.cooperative) return 1;
    const int64_t at_once =
        resident_blocks(plan_.grid, traits_, device_) * device_.multiprocessors / plan_.slices;
    return ceil_div(tiles, std::max<int64_t>(1, at_once));
  }

  /// The widths, added up, of the operands that are read and are too large to stay in L2.
  [[nodiscard]] int streamed_width() const {
    int widths = 0;
    for (int array = 0; array < kMaxRowOperands; ++array) {
      int64_t bytes = job_.columns * plan_.operands[array].width;
      for (int axis = 0; axis < job_.rows.rank; ++axis) {
        if (job_.rows.stride[array][axis] != 0) bytes *= job_.rows.size[axis];
      }
      if ((traits_.read >> array & 1) != 0 && bytes > kCachedBytes) widths += plan_.operands[array].width;
    }
    return widths;
  }

  [[nodiscard]] bool has_second_stream() const {
    return !plan_.light && streamed_width() > plan_.operands[0].width;
  }

  [[nodiscard]] int lookahead_bytes() const {
    // Bulk copies keep more in flight. The long lookahead cost them up to 6 points of a copy. On an H200,
    // logsumexp gained up to 10 with none at all.
    if (plan_.operands[0].bulk) return traits_.written == 0 && device_.has_fast_memory() ? 0 : kLookaheadBytes;
    if (!plan_.held) return kLongLookahead;
    // Two streams already crowd L2: rms_norm with a residual took 275 us with a lookahead, and 259 without.
    if (has_second_stream()) return 0;
    return plan_.slices > 1 && device_.has_fast_memory() ? kLongLookahead : kLookaheadBytes;
  }

  void look_ahead() {
    int64_t tile_bytes = 0;
    for (int array = 0; array < kMaxRowOperands; ++array) {
      const Staging& staging = plan_.operands[array];
      if ((traits_.read >> array & 1) == 0 || staging.mover == Mover::strided || staging.pitch == 0) continue;
      tile_bytes += int64_t{plan_.tile_rows} * staging.pitch;
      const bool pays = plan_.held || staging.mover == Mover::transpose
                            ? staging.linear
                            : staging.contiguous || staging.pitch >= kLeastPrefetch;
      if (pays && !job_.ragged) plan_.prefetched |= 1U << array;
    }
    plan_.blocks_ahead = ceil_div<int64_t>(lookahead_bytes(), std::max<int64_t>(1, tile_bytes));
    plan_.rows_ahead = ceil_div(plan_.blocks_ahead, plan_.slices) * plan_.tile_rows;
    if (plan_.blocks_ahead == 0 || plan_.blocks_ahead >= plan_.tasks) plan_.prefetched = 0;
  }

  [[nodiscard]] int most_held_segments() const {
    return traits_.reductions == 0 ? kLongestHeldRow / plan_.tree.segment()
                                   : most_sharing_ * most_threads() / kWarp;
  }

  /// Whether the largest cluster would stage a row with one block to a multiprocessor. Such f32 rows of
  /// softmax_backward reached 75% of a copy, and 91% held.
  [[nodiscard]] bool outgrows_staging() const {
    const int64_t slice = ceil_div<int64_t>(plan_.tree.segments, most_sharing_) * plan_.tree.segment();
    return device_.has_hopper_features() && slice * streamed_width() > device_.pooled_shared_bytes() / 2;
  }

  /// Whether registers have room for the tree's runs.
  [[nodiscard]] bool fits_registers() const {
    const RowTree& tree = plan_.tree;
    const DType type = job_.operands[0].type;
    return traits_.compute_width == sizeof(float) && (type != DType::f32 || traits_.holds_f32) &&
           tree.interleaved && tree.run <= held_columns(plan_.light ? traits_.held_bytes : 0, size_of(type)) &&
           tree.segments <= (tree.lanes == kWarp ? most_held_segments() : 1);
  }

  /// Whether the layouts let threads access their own quads. Only the first operand's may be unaligned.
  [[nodiscard]] bool reaches_quads() const {
    const Staging& first = plan_.operands[0];
    const auto is_plain = [&](const Staging& of) {
      return of.mover == Mover::absent ||
             (of.mover == Mover::spans && of.aligned_quads &&
              (of.type == first.type || of.type == DType::f32 || of.type == DType::boolean));
    };
    return first.mover == Mover::spans && (first.aligned_quads || (traits_.written & 1) == 0) &&
           std::ranges::all_of(std::span(plan_.operands).subspan(1), is_plain);
  }

  [[nodiscard]] bool holding_pays() const {
    // L2 loses a stream between two passes: softmax_backward reached 86% of a copy, and 98% staged.
    if (has_second_stream() && (traits_.reads_again || plan_.tree.run * streamed_width() > kMostStreamedRun))
      return outgrows_staging();
    const int least_lanes = plan_.operands[0].aligned_quads ? least_held_lanes(traits_) : kWarp;
    return plan_.tree.lanes >= least_lanes ||
           rows_ * job_.columns <= kMostSparseElements * device_.multiprocessors;
  }

  void hold() {
    const int64_t segments = plan_.tree.segments;
    int64_t slices = traits_.reductions == 0 ? ceil_div<int64_t>(segments, kBlockThreads / kWarp) : 1;
    const auto wants_more_blocks = [&] {
      const int64_t threads = ceil_div(segments, slices) * kWarp;
      if (threads > most_threads()) return true;
      if (cooperates_ || rows_ * slices < device_.multiprocessors) return threads > scaled(kSparseHeldThreads);
      // A norm of 32768 columns reached 99% of a copy in one block, and 95% in two.
      return threads > scaled(kHeldThreads) && (slices > 1 || !plan_.light);
    };
    while (traits_.reductions > 0 && slices < std::min<int64_t>(most_sharing_, segments) && wants_more_blocks())
      slices *= 2;
    // A full device is best served by blocks that fill a multiprocessor between them.
    if (traits_.reductions > 0 && slices > 2 && !cooperates_ && rows_ * slices >= 4 * device_.multiprocessors)
      slices = ceil_div<int64_t>(segments, power_of_two(ceil_div(segments, slices), 1, most_threads() / kWarp));
    plan_.held = true;
    plan_.row_teams = static_cast<int>(ceil_div(segments, slices));
    const int row_threads = plan_.row_teams * plan_.tree.lanes;
    // Few rows are spread over the multiprocessors, in whole warps.
    const int most_rows = slices > 1 ? 1 : std::max(1, kBlockThreads / row_threads);
    plan_.rows_at_once = round_up(at_most(ceil_div<int64_t>(rows_, device_.multiprocessors), most_rows),
                                  kWarp / plan_.tree.lanes);
    plan_.grid.threads = plan_.rows_at_once * row_threads;
    shape(plan_.rows_at_once, slices, traits_.reductions == 0);
    // Only a block that is alone gains. On a full H100, layer_norm took 205 us instead of 187.
    plan_.warms =
        read_ > 1 && !job_.ragged && rows_ * slices <= int64_t{device_.multiprocessors} * plan_.rows_at_once;
  }

  /// Even a small set of blocks loses to splitting if it is cooperative, its rows transposed, or the memory
  /// fast.
  [[nodiscard]] bool splitting_pays() const {
    const bool shares_well = !cooperates_ && across_width_ == 0 && !device_.has_fast_memory();
    return traits_.written == 0 && traits_.reductions == 1 && rows_ * job_.columns >= kLeastSplit &&
           plan_.slices > (shares_well ? kMostReadingCluster : 1);
  }

  void stage() {
    plan_.held = plan_.warms = false;
    plan_.row_teams = plan_.rows_at_once = 0;
    const int64_t segments = plan_.tree.segments;
    const bool whole = segments > 1 && traits_.reductions > 0 && segments <= joined_at_once(device_) &&
                       (try_sharing_weights() || try_staging(2 * kSectorBytes, scaled(slice_bytes())) ||
                        try_staging(kSectorBytes, scaled(device_.max_shared_bytes)));
    if (!whole || splitting_pays()) cut_into_slices();
    assign_threads();
    form_crews(job_, traits_, device_, plan_);
  }

  /// The rows that a tile needs for an operand that runs along them to be moved in runs of so many bytes.
  [[nodiscard]] int rows_for_runs_of(int bytes) const {
    return across_width_ == 0 ? 1 : power_of_two(job_.rows.inner_size(), 1, bytes / across_width_);
  }

  /// A thread takes one chunk of any types, or two of one 16-bit type. On an H200, the second took bf16 softmax
  /// of 25 columns from 56% of a copy to 80%, and of 32 from 80% to 89%.
  [[nodiscard]] bool suits_one_thread() const {
    const int chunks = size_of(job_.operands[0].type) == 2 && job_.has_one_type() ? 2 : 1;
    return traits_.short_rows && traits_.compute_width == sizeof(float) && plan_.tree.lanes == 1 &&
           job_.columns * traits_.compute_width <= chunks * kChunkBytes;
  }

  [[nodiscard]] RowDriver driver(bool split) const {
    if (plan_.slices > 1) {
      if (split) return RowDriver::split;
      return cooperates_ ? RowDriver::cooperative : RowDriver::cluster;
    }
    const bool shared = plan_.row_teams != 1 || plan_.tree.segments > plan_.tree.lanes;
    if (plan_.tree.segments > 1 && shared) return RowDriver::block;
    return suits_one_thread() ? RowDriver::thread : RowDriver::warp;
  }

  /// Adopts a tile, and returns the shared memory that it needs.
  int64_t shape(int rows, int64_t slices, bool split) {
    plan_.tile_rows = rows;
    plan_.slices = slices;
    plan_.slice_segments = static_cast<int>(ceil_div(plan_.tree.segments, slices));
    plan_.driver = driver(split);
    const int64_t bytes = lay_out_tile(job_, traits_, plan_);
    plan_.grid.shared_bytes = static_cast<int>(bytes);
    return bytes;
  }

  /// Takes the smallest cluster whose slices fit.
  bool try_tile(int rows, int most_bytes) {
    int blocks = 1;
    while (blocks <= most_sharing_ && shape(rows, blocks, false) > most_bytes) blocks *= 2;
    if (blocks > most_sharing_) return false;
    // With few rows, more blocks shorten the wait for each.
    const auto is_sparse = [&] {
      const int64_t grid = ceil_div<int64_t>(rows_, rows) * blocks;
      return grid < 4 * device_.multiprocessors &&
             plan_.slice_segments > (grid < device_.multiprocessors ? kSpreadSegments / 2 : kSpreadSegments);
    };
    while (blocks < most_sharing_ && is_sparse()) shape(rows, blocks *= 2, false);
    // A cluster, unlike a cooperative group, may have any size, so no block need be empty.
    if (!cooperates_) shape(rows, ceil_div<int64_t>(plan_.tree.segments, plan_.slice_segments), false);
    return true;
  }

  /// Takes the widest tile that fits.
  bool try_staging(int least_run, int most_bytes) {
    for (int rows = rows_for_runs_of(kWidestRun); rows >= rows_for_runs_of(least_run); rows /= 2) {
      if (try_tile(rows, most_bytes)) return true;
    }
    return false;
  }

  /// Takes enough rows that the operands which they share fill only a third of the tile. That took bf16
  /// layer_norm of 40001 columns from 31% of a copy to 49%.
  bool try_sharing_weights() {
    if (across_width_ != 0 || !plan_.light || rows_ < device_.multiprocessors) return false;
    for (int rows = 2 * std::popcount(read_ & traits_.shared); rows > 1; rows /= 2) {
      if (try_tile(rows, scaled(slice_bytes()))) return true;
    }
    return false;
  }

  void cut_into_slices() {
    const int64_t segments = plan_.tree.segments;
    int rows = rows_for_runs_of(kWidestRun);
    while (shape(rows, segments, true) > slice_bytes() && rows > 1) rows /= 2;
    const int64_t longest =
        std::max(1, scaled(kBlockThreads / kWarp * bytes_per_warp()) / plan_.grid.shared_bytes);
    if (segments > 1 && longest > 1) shape(rows, ceil_div(segments, longest), true);
  }

  /// How many runs each thread should take. More spread the cost of setting up, and fewer keep more warps
  /// resident.
  [[nodiscard]] int runs_per_thread() const {
    int widths = 0;
    for (const Staging& operand : plan_.operands) {
      const bool replaces_first = &operand != plan_.operands && operand.offset == plan_.operands[0].offset;
      if (operand.pitch != 0 && !replaces_first) widths += operand.width;
    }
    const RowTree& tree = plan_.tree;
    const int64_t run = ceil_div(job_.columns, tree.segments * tree.lanes);
    const int64_t busy_threads = int64_t{kBusyWarps} * kWarp * device_.multiprocessors;
    return static_cast<int>(
        std::max<int64_t>(1, std::min(bytes_per_warp() / (kWarp * run * std::max(1, widths)),
                                      rows_ * tree.segments * tree.lanes / busy_threads)));
  }

  void assign_threads() {
    const int lanes = plan_.tree.lanes;
    const int segments = plan_.slice_segments;
    const int runs = runs_per_thread();
    // A skewed tile is computed in whole groups of four rows, so that each turn lies a fixed distance on.
    const int group = across_width_ != 0 ? kQuad : 1;
    const int most_teams = lanes < kWarp ? 1 : std::max(1, most_threads() / kWarp / group);
    const int teams = std::min(most_teams, ceil_div(segments, runs));
    plan_.row_teams = ceil_div(segments, ceil_div(segments, teams));
    const int row_threads = plan_.row_teams * lanes;
    const int turns = std::max(1, runs / ceil_div(segments, plan_.row_teams));
    const int least = (plan_.slices > 1 ? kWarp : kBlockThreads) / row_threads;
    const int wanted =
        power_of_two(ceil_div(plan_.tile_rows, turns), 1, std::max(1, most_threads() / 2 / row_threads));
    plan_.rows_at_once = round_up(std::max(least, wanted), group);
    plan_.grid.threads = plan_.rows_at_once * row_threads;
    if (plan_.slices > 1) return;

    int rows = std::max(plan_.tile_rows, plan_.rows_at_once * turns);
    const int fitting = plan_.tile_rows;
    while (shape(rows, 1, false) > slice_bytes() && rows > fitting) rows = std::max(fitting, rows / 2);
  }

  const RowJob& job_;
  const RowTraits& traits_;
  const DeviceInfo& device_;
  int64_t rows_;
  bool cooperates_;
  /// The most blocks that exchange the states of a row.
  int most_sharing_;
  /// The element width of the first operand that runs along the rows; 0 if none does.
  int across_width_ = 0;
  /// A bit for each operand that is present, and read.
  unsigned read_ = 0;
  RowPlan plan_{};
};

}  // namespace

RowPlan plan_rows(const RowJob& job, const RowTraits& traits, const DeviceInfo& device) {
  // An empty row still has statistics, and only the teams' drivers can do without a column.
  if (job.columns == 0) {
    RowJob padded = job;
    padded.columns = int64_t{2} * kWarp;
    return plan_rows(padded, traits, device);
  }
  const RowPlan plan = Planner(job, traits, device, false).plan();
  if (device.has_hopper_features() || traits.reductions == 0) return plan;
  // Cooperation costs a second launch, to clear counters. It pays where rows would be read twice.
  if (plan.driver != RowDriver::split) return plan;
  const RowPlan shared = Planner(job, traits, device, true).plan();
  return shared.held || device.max_shared_bytes >= kLeastCooperativeBytes / (kMostThreads / device.max_threads)
             ? shared
             : plan;
}

std::ostream& operator<<(std::ostream& stream, const RowPlan& plan) {
  constexpr const char* kDrivers[] = {"thread", "warp", "block", "cluster", "cooperative", "split"};
  constexpr const char* kMovers[] = {"absent", "spans", "transpose", "strided", "sums"};
  stream << kDrivers[static_cast<int>(plan.driver)] << (plan.held ? ", held: " : ", staged: ")
         << plan.tree.segments << " segments of " << plan.tree.lanes << " lanes by " << plan.tree.run
         << ", tiles of " << plan.tile_rows << " rows in " << plan.slices << " slices, " << plan.grid.blocks
         << " blocks of " << plan.grid.threads << " threads and " << plan.grid.shared_bytes
         << " bytes; movers:";
  for (const Staging& operand : plan.operands) {
    if (operand.mover != Mover::absent) stream << ' ' << kMovers[static_cast<int>(operand.mover)];
  }
  return stream;
}

}  // namespace eaves::cuda
