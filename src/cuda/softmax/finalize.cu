// From the tiles' partials to each row's peak and inverse: batched, and grouped.

#include "cuda/engine/reduce/reduce.cuh"
#include "problem/softmax.h"

namespace eaves::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxThreads = 1024;
/// The tiles that a thread has in flight.
template <class C>
constexpr int kUnroll = 32 / kWidth<C>;
/// The tiles that a thread should get, where rows are plentiful, before another joins it.
constexpr int kTilesPerThread = 64;  // H100
constexpr int kGroupedBlocks = 16;   // H100

/// One row's values in one array.
struct Column {
  Input array;
  int64_t offset;
  int64_t stride;

  template <class C>
  EAVES_DEVICE Values<C, kUnroll<C>> read(int64_t tile, int step, int count, C padding) const {
    Values<C, kUnroll<C>> values;
    switch_float<C, false>(array.type, [&]<class T>(std::type_identity<T>) {
      const T* source = static_cast<const T*>(array.data) + offset + tile * stride;
      // Otherwise each address would cost a product of 64 bits, and all of them more than the arithmetic.
      const int64_t gap = opaque(step * stride * kWidth<T>);
#pragma unroll
      for (int u = 0; u < kUnroll<C>; ++u) {
        values[u] = u * step < count ? load_value(source) : padding;
        source = reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(source) + gap);
      }
    });
    return values;
  }
};

template <class C>
EAVES_DEVICE Partial<C> join_tiles(const Column& peak, const Column& total, int64_t tiles, const Teams& teams,
                                   C* shared) {
  Partial<C> own{-kInfinity<C>, 0};
#pragma unroll 1
  for (int64_t tile = teams.member(); tile < tiles; tile += kUnroll<C> * teams.size()) {
    const int count = at_most(tiles - tile, kUnroll<C> * teams.size());
    const auto peaks = peak.read<C>(tile, teams.size(), count, -kInfinity<C>);
    const auto totals = total.read<C>(tile, teams.size(), count, 0);
    Partial<C> next{own.peak, 0};
#pragma unroll
    for (const C value : peaks) next.peak = max_or_nan(next.peak, value);
#pragma unroll
    for (int u = 0; u < kUnroll<C>; ++u) next.total += Partial<C>{peaks[u], totals[u]}.total_under(next.peak);
    own = {next.peak, own.total_under(next.peak) + next.total};
  }
  const C highest = teams.reduce(own.peak, Max{}, shared);
  return {highest, teams.reduce(own.total_under(highest), Plus{}, shared)};
}

struct FinalizeArgs {
  Input peak;
  Input total;
  Output out_peak;
  Output out_inverse;
  Teams teams;
  int64_t tiles;
  int64_t peak_stride;
  int64_t total_stride;
  int64_t row_count;
  Indexer<4> rows;
};

template <class C>
__global__ void __launch_bounds__(kMaxThreads) finalize_rows(const __grid_constant__ FinalizeArgs args) {
  using Problem = SoftmaxFinalizeProblem;
  __shared__ C shared[kMaxThreads];
  const int64_t row = block_index() * args.teams.count() + args.teams.team();
  const Offsets<4> at = args.rows(row);
  begin_kernel();
  admit_next_kernel();
  const Partial<C> joined = join_tiles({args.peak, at[Problem::kPeak], args.peak_stride},
                                       {args.total, at[Problem::kTotal], args.total_stride},
                                       row < args.row_count ? args.tiles : 0, args.teams, shared);
  if (row >= args.row_count || args.teams.member() != 0) return;
  store_as(args.out_peak, at[Problem::kOutPeak], joined.peak);
  store_as(args.out_inverse, at[Problem::kOutInverse], joined.inverse());
}

struct GroupedArgs : SoftmaxGroupedProblem {
  Divisor tile_columns;
  int tiles_per_thread;
};

/// A group, and how it is cut into units of about equal work, each one turn of a block.
struct Group {
  int64_t rows;
  int64_t tiles;
  int64_t peak_offset;
  int64_t total_offset;
  Teams teams;

  /// A group that would reach outside its arrays comes back with no rows.
  static EAVES_DEVICE Group read(const GroupedArgs& args, int64_t index) {
    if (index >= args.groups) return {};
    const int64_t rows = load_index(args.sizes, index * args.sizes_stride[0]);
    const int64_t columns = load_index(args.sizes, index * args.sizes_stride[0] + args.sizes_stride[1]);
    const int64_t peak_offset = load_index(args.peak.offsets, index * args.peak.offsets_stride);
    const int64_t total_offset = load_index(args.total.offsets, index * args.total.offsets_stride);
    if (rows <= 0 || columns <= 0 || peak_offset < 0 || total_offset < 0) return {};
    const int64_t tiles = args.tile_columns.divide(columns - 1).quotient + 1;
    const int64_t room = std::min(args.peak.size - peak_offset, args.total.size - total_offset);
    if (room <= 0 || __umul64hi(rows, tiles) != 0 ||
        static_cast<uint64_t>(rows) * tiles > static_cast<uint64_t>(room))
      return {};
    int team = 1;
    while (team < kThreads && tiles > team * (rows * team < kThreads ? 1 : args.tiles_per_thread) &&
           (team < kThreads / 8 || rows * team < kThreads))
      team *= 2;
    const int team_log2 = __popc(team - 1);
    return {rows, tiles, peak_offset, total_offset, {team_log2, __popc(kThreads - 1) - team_log2}};
  }

  [[nodiscard]] EAVES_DEVICE int64_t units() const {
    return (rows + (1 << teams.spacing_log2) - 1) >> teams.spacing_log2;
  }
};

/// The sum of `value` over this thread and those before it.
EAVES_DEVICE int64_t running_sum(int64_t value) {
  __shared__ int64_t warp_sums[kThreads / kWarp];
  const int lane = thread_index() % kWarp;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int64_t earlier = __shfl_sync(kWholeWarp, value, std::max(0, lane - distance));
    if (lane >= distance) value += earlier;
  }
  if (lane == kWarp - 1) warp_sums[thread_index() / kWarp] = value;
  __syncthreads();
  for (int warp = 0; warp < thread_index() / kWarp; ++warp) value += warp_sums[warp];
  return value;
}

/// Every block numbers all the units, a block's worth of groups at a time, and takes them in rotation.
template <class C>
__global__ void __launch_bounds__(kThreads, sizeof(C) == 8             ? 2
                                            : kArchitecture == kHopper ? 4
                                                                       : 3)
    finalize_groups(const __grid_constant__ GroupedArgs args) {
  __shared__ C shared[kThreads];
  __shared__ Group groups[kThreads];
  __shared__ int64_t ends[kThreads];
  begin_kernel();
  int64_t unit = block_index();
#pragma unroll 1
  for (int batch = 0; int64_t{batch} * kThreads < args.groups; ++batch) {
    const Group own = Group::read(args, int64_t{batch} * kThreads + thread_index());
    const int64_t end = running_sum(own.units());
    groups[thread_index()] = own;
    ends[thread_index()] = end;
    __syncthreads();
    const int64_t units = ends[kThreads - 1];
#pragma unroll 1
    for (; unit < units; unit += gridDim.x) {
      int found = 0;
#pragma unroll
      for (int span = kThreads / 2; span > 0; span /= 2) found += ends[found + span - 1] <= unit ? span : 0;
      const Group group = groups[found];
      const int64_t row = (unit - (ends[found] - group.units())) * group.teams.count() + group.teams.team();
      const auto column = [&](const GroupedArgs::Flat& flat, int64_t offset) {
        return Column{
            {flat.array.data, flat.array.type}, (offset + row) * flat.stride, group.rows * flat.stride};
      };
      const Column peak = column(args.peak, group.peak_offset);
      const Column total = column(args.total, group.total_offset);
      const bool writes = row < group.rows && group.teams.member() == 0;
      const Partial<C> joined =
          join_tiles(peak, total, row < group.rows ? group.tiles : 0, group.teams, shared);
      if (!writes) continue;
      store_as(args.peak.array, peak.offset, joined.peak);
      store_as(args.total.array, total.offset, joined.inverse());
    }
    unit -= units;
  }
}

}  // namespace

void run(const SoftmaxFinalizeProblem& problem, const Queue& queue) {
  const DeviceInfo& device = queue.info();
  const int64_t rows = problem.rows.count();
  const int64_t to_fill = int64_t{kMaxThreads} * device.multiprocessors / rows;
  const int64_t wanted = std::max(problem.tiles / kTilesPerThread,
                                  std::min(to_fill, ceil_div<int64_t>(problem.tiles, kUnroll<float> / 2)));
  const bool along_tiles =
      std::abs(problem.peak_tile_stride) < std::abs(problem.rows.inner_stride(SoftmaxFinalizeProblem::kPeak));
  const int abreast = along_tiles ? 1 : power_of_two(rows, 1, to_fill > kWarp ? 8 : kWarp);
  const int team = power_of_two(along_tiles ? ceil_div<int64_t>(problem.tiles, kUnroll<float>) : wanted, 1,
                                device.max_threads / abreast);
  const int threads = std::max(team * abreast, std::min(device.max_threads, int{kThreads}));
  launch(problem.peak.type == DType::f64 ? finalize_rows<double> : finalize_rows<float>,
         {ceil_div<int64_t>(rows, threads / team), threads}, queue,
         {problem.peak, problem.total, problem.out_peak, problem.out_inverse,
          Teams::of(threads, team, along_tiles), problem.tiles, problem.peak_tile_stride,
          problem.total_tile_stride, rows, Indexer(problem.rows)});
}

void run(const SoftmaxGroupedProblem& problem, const Queue& queue) {
  // Every block reads all the sizes, so with many groups there are only as many blocks as are resident.
  const int per_multiprocessor = problem.groups <= kThreads ? kGroupedBlocks : 4;
  const int64_t blocks = std::min<int64_t>(problem.groups + problem.peak.size / kThreads,
                                           per_multiprocessor * queue.info().multiprocessors);
  launch(problem.peak.array.type == DType::f64 ? finalize_groups<double> : finalize_groups<float>,
         {blocks, kThreads}, queue, {problem, Divisor(problem.tile), kTilesPerThread});
}

}  // namespace eaves::cuda
