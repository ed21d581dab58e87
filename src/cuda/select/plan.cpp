#include "cuda/select/plan.h"

#include <cstdlib>
#include <ostream>

#include "core/axes.h"

namespace eaves::cuda {
namespace {

constexpr int kMostListBytes = 32 * 1024;
constexpr int kMostWarpListBytes = 8 * 1024;
static_assert(kMostWarpListBytes / 4 <= 1 << kWarpListBits);

struct Rows {
  RowForm form;
  int64_t count;
  int64_t columns;
  /// The most that a row touches.
  int64_t packs;
  int column_bits;

  template <int Arrays>
  Rows(const Input& x, int64_t length, int64_t stride, const Axes<Arrays>& axes)
      : count(axes.count()), columns(length) {
    const int width = size_of(x.type);
    const bool packed = width <= 4 && stride == 1 && columns <= 1 << 30;
    form = packed ? RowForm::packed : RowForm::general;
    const int lanes = packed ? kPackBytes / width : 2;
    auto starts = reinterpret_cast<std::uintptr_t>(x.data);
    for (int axis = 0; axis < axes.rank; ++axis) starts |= axes.stride[0][axis] * width;
    packs = ceil_div(columns + (packed && starts % kPackBytes != 0 ? lanes - 1 : 0), lanes);
    column_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(packs * lanes - 1)));
  }
};

int power_below(int64_t value, int low, int high) {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(std::clamp<int64_t>(value, low, high))));
}

/// For shortlists of up to k.
SelectPlan plan_crew(const Rows& rows, int k, const DeviceInfo& device) {
  const int most = std::min(device.max_threads, most_crew_threads(rows.form));
  const int half = std::max(most / 2, kWarp);
  const int cluster = power_below(std::min(device.multiprocessors / rows.count, rows.packs / half), 1,
                                  std::min(device.max_cluster, kMostCrewBlocks));
  // Many rows go to small blocks, so that one's selection hides behind the loads of the others. H100, k = 64:
  // 128 threads read rows of 2,048 packs fastest (156 us, against 161 and 258), and 512 those of 28,000.
  int threads = rows.packs >= 32 * half ? half : power_below(rows.packs / 16, kWarp, std::max(most / 4, kWarp));
  // A few rows share out the GPU, whose multiprocessors each have the registers for `most` threads. Full blocks
  // in larger clusters may not all find a place at once.
  const int64_t share = std::min(most * device.multiprocessors / rows.count, rows.packs / 3) / cluster;
  threads = std::max(
      {threads, power_below(share, kWarp, cluster > 2 ? half : most), power_of_two(2 * k, kWarp, most)});

  const int rank_bytes = rows.form == RowForm::packed ? 8 : 16;
  SelectPlan plan{};
  plan.form = rows.form;
  plan.cluster_log2 = log2_of(cluster);
  plan.column_bits = rows.column_bits;
  plan.most_bounded = static_cast<int>(std::min<int64_t>(std::min<int64_t>(threads, rows.packs) / 2, k));
  // Where all values tie, the bound lets through a pack for each of the k.
  plan.capacity = power_of_two(16 * k, threads, kMostListBytes / rank_bytes);
  plan.digit_bits = std::min(log2_of(threads), 8);
  plan.copies_log2 = log2_of(threads * kCrewWorkBytes / sizeof(Mass)) - plan.digit_bits;
  plan.totals_offset = kCrewHeaderBytes + threads * kCrewWorkBytes;
  plan.list_offset = plan.totals_offset + (cluster > 1 ? 2 * sizeof(Mass) << plan.digit_bits : 0);
  plan.grid = {rows.count * cluster, threads, plan.list_offset + plan.capacity * rank_bytes, cluster};
  return plan;
}

/// Where x is transposed, each run shares its sector with other rows'. Taking a strip of all the rows at a time
/// lets them find it in L2.
Axes<3> in_strips(const TakeProblem& problem) {
  using enum TakeProblem::Array;
  const Axes<3>& runs = problem.runs;
  if (std::abs(problem.index_bytes) >= kSectorBytes || std::abs(runs.inner_stride(kX)) < kSectorBytes)
    return runs;
  int64_t strip = 2 * int64_t{kSectorBytes} / problem.run_bytes;
  while (strip > 1 && runs.inner_size() % strip != 0) --strip;
  if (strip * problem.run_bytes < kPackBytes) return runs;
  Axes<3> strips;
  add_axis(strips, runs.inner_size() / strip,
           {strip * runs.inner_stride(kOut), strip * runs.inner_stride(kX), 0});
  for (int axis = 0; axis < runs.rank; ++axis) {
    push_axis(strips, axis == runs.rank - 1 ? strip : runs.size[axis],
              {runs.stride[kOut][axis], runs.stride[kX][axis], runs.stride[kIndices][axis]});
  }
  return strips;
}

}  // namespace

SelectPlan plan_top_k(const TopKProblem& problem, const DeviceInfo& device) {
  const Rows rows(problem.x, problem.columns, problem.column_stride[TopKProblem::kX], problem.rows);
  constexpr int kWarps = kWarpRowThreads / kWarp;
  SelectPlan plan{};
  plan.form = rows.form;
  plan.grid = {ceil_div<int64_t>(rows.count, kWarps), kWarpRowThreads};
  if (rows.packs <= 2 * kWarp && problem.k <= kWarp) {
    plan.driver = SelectDriver::warp_registers;
    plan.lane_packs = static_cast<int>(ceil_div<int64_t>(rows.packs, kWarp));
    return plan;
  }
  // The list holds first all packs, and then the kept ones with their elements.
  const int width = size_of(problem.x.type);
  const int64_t entries = std::max<int64_t>(rows.packs, kept_packs(problem.k) * (1 + kPackBytes / width) + 4);
  const int64_t bytes = round_up<int64_t>(entries * 2 * width, kPackBytes);
  // H100, k = 64: a list takes 171 us against a crew's 242 in bf16 rows of 4,000, and 155 against 160 at 8,191.
  // It loses at 16,000 (152, 126), in f32 rows of 4,001 (316, 258), and just loses with only 600 rows.
  const bool pays = rows.packs * width <= 2048 && rows.count >= int64_t{8} * device.multiprocessors;
  if (rows.form != RowForm::packed || !pays || bytes > kMostWarpListBytes) {
    return plan_crew(rows, problem.k, device);
  }
  plan.driver = SelectDriver::warp_list;
  plan.warp_bytes = static_cast<int>(bytes);
  plan.grid.shared_bytes = kWarps * plan.warp_bytes;
  return plan;
}

SelectPlan plan_sample(const SampleProblem& problem, const DeviceInfo& device) {
  const Rows rows(problem.logits, problem.columns, problem.column_stride, problem.rows);
  // A larger top_k goes by radix selection. One from an array is not known here.
  int64_t listed = problem.top_k.number <= kMostCompared ? static_cast<int64_t>(problem.top_k.number) : 0;
  if (problem.top_k.array.data != nullptr) listed = kMostCompared / 2;
  return plan_crew(rows, static_cast<int>(std::min(listed, rows.packs / 2)), device);
}

TakePlan plan_take(const TakeProblem& problem) {
  auto bits = reinterpret_cast<std::uintptr_t>(problem.x) | reinterpret_cast<std::uintptr_t>(problem.out) |
              problem.index_bytes | problem.run_bytes | kPackBytes;
  for (int axis = 0; axis < problem.runs.rank; ++axis) {
    bits |= problem.runs.stride[TakeProblem::kOut][axis] | problem.runs.stride[TakeProblem::kX][axis];
  }
  const int width = 1 << std::countr_zero(bits);
  // In shorter runs the partial pieces would cost more than whole packs save (by count, not measured).
  const bool shifted = width < 8 && problem.run_bytes >= 64 * width;
  const int64_t pieces =
      shifted ? ceil_div(problem.run_bytes + kPackBytes - 1, kPackBytes) : problem.run_bytes / width;
  return {.width = shifted ? kPackBytes : width,
          .shifted = shifted,
          .run_pieces = pieces,
          .runs = in_strips(problem),
          .grid = {ceil_div(problem.runs.count() * pieces, kTakeThreads * kTakeUnroll), kTakeThreads}};
}

std::ostream& operator<<(std::ostream& stream, const SelectPlan& plan) {
  stream << (plan.form == RowForm::packed ? "packed" : "general") << " rows, " << plan.grid.blocks
         << " blocks of " << plan.grid.threads << " threads: ";
  if (plan.driver == SelectDriver::warp_registers)
    return stream << "a warp a row, " << plan.lane_packs << " packs a lane";
  if (plan.driver == SelectDriver::warp_list)
    return stream << "a warp a row, listing " << plan.warp_bytes << " bytes";
  return stream << plan.grid.cluster << " a row, bounded up to k = " << plan.most_bounded << ", listing "
                << plan.capacity << ", digits of " << plan.digit_bits << " bits";
}

std::ostream& operator<<(std::ostream& stream, const TakePlan& plan) {
  return stream << plan.grid.blocks << " blocks, runs of " << plan.run_pieces
                << (plan.shifted ? " shifted" : "") << " pieces of " << plan.width << " bytes";
}

}  // namespace eaves::cuda
