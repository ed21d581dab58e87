// Sums along the rows of a row-major matrix: gemv, and column_sum of a transposed view.

#include "cuda/device/lookahead.cuh"
#include "cuda/device/stage.cuh"
#include "cuda/matvec.cuh"

namespace eaves::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxTeam = 256;  // H100
constexpr int kMinTeam = 8;    // H100
/// The packs of a row that a thread should get before another thread joins in.
constexpr int kPacksPerThread = 4;  // H100
constexpr int kRowBlocks = 8;       // H100
/// What the first blocks ask for before the kernel ahead of them has ended.
constexpr int kEarlyMiB = 4;  // H100
constexpr int kStagedRows = 4;
constexpr int kStagedBytes = 16384;       // H100
constexpr int kMaxStagedRowBytes = 3000;  // H100

template <class A>
struct RowArgs {
  const A* a;
  Extent extent;
  Input x;
  int64_t x_stride;
  bool x_in_packs;
  /// No two loads share a sector, so the matrix need not pass through L1.
  bool whole_sectors;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t columns_per_split;
  Divisor splits;
  int team_log2;
  int prefetch;
  int early_blocks;
  /// For the staged kernel.
  int rows_per_block;
  SumTarget<Compute<A>> target;
};

/// A pack's worth of x, whatever its type and stride.
template <class A>
EAVES_DEVICE Values<Compute<A>, kLanes<A>> load_vector(const RowArgs<A>& args, int64_t column) {
  constexpr int N = kLanes<A>;
  Values<Compute<A>, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = 1;
  if (args.x.data == nullptr) return values;
  switch_vector<A>(args.x.type, [&]<class X>(std::type_identity<X>) {
    const X* x = static_cast<const X*>(args.x.data);
    if (args.x_in_packs) {
      values = widen(load<X, N>(x + column));
    } else {
      values = widen(load_some<X, N>(x + column * args.x_stride, 0, N, args.x_stride));
    }
  });
  return values;
}

template <class A>
EAVES_DEVICE void add_products(const Pack<A>& pack, const Values<Compute<A>, kLanes<A>>& x, Compute<A>& sum) {
  const auto values = widen(pack);
#pragma unroll
  for (int i = 0; i < kLanes<A>; ++i) sum += values[i] * x[i];
}

/// One batch of loads, `step` apart, of which those below `count` exist. X is void unless all is aligned.
template <class X, int Unroll, class A, std::size_t R>
EAVES_DEVICE void add_batch(const RowArgs<A>& args, const std::array<const A*, R>& rows, int64_t begin, int at,
                            int step, int count, std::array<Compute<A>, R>& sums) {
  constexpr bool kAligned = !std::is_void_v<X>;
  Window<A> windows[Unroll][R];
  Pack<std::conditional_t<kAligned, X, A>, kLanes<A>> vector[Unroll]{};
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    if (u > 0 && at + u * step >= count) continue;
#pragma unroll
    for (std::size_t r = 0; r < R; ++r) {
      const A* source = rows[r] + at + u * step;
      if constexpr (kAligned) {
        windows[u][r].assign(args.whole_sectors ? std::bit_cast<Pack<A>>(load_once(source)) : load(source));
      } else {
        windows[u][r].read(source);
      }
    }
    if constexpr (kAligned)
      vector[u] = load<X, kLanes<A>>(static_cast<const X*>(args.x.data) + begin + at + u * step);
  }
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    if (!kAligned && at + u * step >= count) break;
    const auto x = kAligned ? widen(vector[u]) : load_vector(args, begin + at + u * step);
#pragma unroll
    for (std::size_t r = 0; r < R; ++r) add_products(windows[u][r].pack(), x, sums[r]);
  }
}

template <class X, int Unroll, class A, std::size_t R>
EAVES_DEVICE void add_columns(const RowArgs<A>& args, const std::array<const A*, R>& rows, int64_t begin,
                              int count, const Teams& teams, std::array<Compute<A>, R>& sums) {
  constexpr int N = kLanes<A>;
  int first = 0;
  int last = count / N * N;
  if (std::is_void_v<X> && !(args.extent.holds_packs_around(rows[0], rows[0] + last) &&
                             args.extent.holds_packs_around(rows[R - 1], rows[R - 1] + last))) {
    first = std::min(last, int{N});
    last = std::max(first, last - N);
  }
#pragma unroll 1
  for (int at = first + teams.member() * N; at < last; at += Unroll * teams.size() * N) {
    add_batch<X, Unroll>(args, rows, begin, at, teams.size() * N, last, sums);
  }
#pragma unroll 1
  for (int edge = teams.member(); edge < first + count - last; edge += teams.size()) {
    const int i = edge < first ? edge : edge - first + last;
    const Compute<A> x = args.x.data != nullptr ? load_as<Compute<A>>(args.x, (begin + i) * args.x_stride) : 1;
#pragma unroll
    for (std::size_t r = 0; r < R; ++r) sums[r] += load_value(rows[r] + i) * x;
  }
}

/// A team of threads takes R rows, or one split of them.
template <class A, class X, int R, int Unroll>
__global__ void __launch_bounds__(kMaxTeam) row_sums(const __grid_constant__ RowArgs<A> args) {
  using C = Compute<A>;
  __shared__ C shared[kMaxTeam / kWarp][R];
  const Teams teams{args.team_log2, 0};
  const auto [tile, split] = args.splits.divide(block_index());
  const int64_t first_row = (tile * teams.count() + teams.team()) * R;
  const int64_t begin = split * args.columns_per_split;
  const int count = static_cast<int>(std::min(args.columns - begin, args.columns_per_split));
  std::array<const A*, R> rows;
#pragma unroll
  for (int r = 0; r < R; ++r)
    rows[r] = args.a + std::min(first_row + r, args.rows - 1) * args.row_stride + begin;
  // The first blocks start while the kernel before is ending, and the matrix can already be on its way.
  if (block_index() < args.early_blocks && teams.member() == 0) {
#pragma unroll
    for (const A* row : rows) prefetch_span(row, std::min(count, args.prefetch));
  }
  begin_kernel();
  admit_next_kernel();

  Values<C, R> sums{};
  if (args.target.wants_product()) add_columns<X, Unroll>(args, rows, begin, count, teams, sums);
  const int own = thread_index() % R;
  C sum = 0;
#pragma unroll
  for (int r = 0; r < R; ++r) {
    const C lanes_sum = reduce_lanes(sums[r], Plus{}, teams.size());
    if (r == own) sum = lanes_sum;
  }
  if (teams.size() > kWarp) {
    const int warp = thread_index() / kWarp;
    if (thread_index() % kWarp < R) shared[warp][own] = sum;
    __syncthreads();
    if (teams.member() >= R) return;
    for (int other = 1; other < teams.size() / kWarp; ++other) sum += shared[warp + other][own];
  }
  if (teams.member() < R && first_row + own < args.rows) args.target.put(split, first_row + own, sum);
}

/// Short contiguous rows that packs would fit badly. Shared memory holds x, then the block's rows.
template <class A>
__global__ void __launch_bounds__(kThreads) staged_row_sums(const __grid_constant__ RowArgs<A> args) {
  using C = Compute<A>;
  const Teams teams{args.team_log2, 0};
  const int columns = static_cast<int>(args.columns);
  const int64_t first_row = block_index() * args.rows_per_block;
  const int rows = at_most(args.rows - first_row, args.rows_per_block);
  C* x = reinterpret_cast<C*>(dynamic_shared());
  begin_kernel();

  const int read = args.target.wants_product() ? columns : 0;
  const A* a =
      stage(dynamic_shared() + staged_bytes(columns * kWidth<C>), args.a + first_row * columns, rows * read);
#pragma unroll 1
  for (int i = thread_index(); i < read; i += kThreads)
    x[i] = args.x.data != nullptr ? load_as<C>(args.x, i * args.x_stride) : 1;
  admit_next_kernel();
  finish_staging();
#pragma unroll 1
  for (int base = 0; base < rows; base += kStagedRows * teams.count()) {
    const A* row[kStagedRows];
#pragma unroll
    for (int r = 0; r < kStagedRows; ++r)
      row[r] = a + std::min(base + r * teams.count() + teams.team(), rows - 1) * columns;
    Values<C, kStagedRows> sums{};
#pragma unroll 4
    for (int i = teams.member(); i < read; i += teams.size()) {
#pragma unroll
      for (int r = 0; r < kStagedRows; ++r) sums[r] += load_value(row[r] + i) * x[i];
    }
#pragma unroll
    for (int r = 0; r < kStagedRows; ++r) sums[r] = reduce_lanes(sums[r], Plus{}, teams.size());
#pragma unroll 1
    for (int r = teams.member(); r < kStagedRows; r += teams.size()) {
      const int index = base + r * teams.count() + teams.team();
      if (index < rows)
        args.target.put(0, first_row + index,
                        r < 2    ? (r == 0 ? sums[0] : sums[1])
                        : r == 2 ? sums[2]
                                 : sums[3]);
    }
  }
}

template <class A>
void sum_staged_rows(RowArgs<A> args, const Queue& queue) {
  const int row_bytes = static_cast<int>(args.columns) * kWidth<A>;
  const int team = power_of_two(ceil_div(row_bytes * kStagedRows * kThreads, 3 * kStagedBytes / 2), 1, kWarp);
  const int batch = kStagedRows * kThreads / team;
  args.team_log2 = log2_of(team);
  args.rows_per_block = batch * std::max(1, kStagedBytes / (batch * row_bytes));
  const int shared_bytes = staged_bytes(static_cast<int>(args.columns) * kWidth<Compute<A>>) +
                           staged_bytes(args.rows_per_block * row_bytes);
  launch(staged_row_sums<A>, {ceil_div<int64_t>(args.rows, args.rows_per_block), kThreads, shared_bytes}, queue,
         args);
}

template <class A>
void sum_rows_of(const MatvecProblem& problem, const Queue& queue) {
  using C = Compute<A>;
  constexpr int N = kLanes<A>;
  RowArgs<A> args{};
  args.a = static_cast<const A*>(problem.a.data);
  args.rows = problem.outputs;
  args.columns = problem.terms.inner_size();
  args.row_stride = args.rows > 1 ? problem.a_output_stride : 0;
  args.extent = extent_of_rows(args.a, kWidth<A>, args.rows, args.row_stride, args.columns);
  args.x = problem.x;
  args.x_stride = problem.terms.inner_stride(MatvecProblem::kX);
  args.x_in_packs = args.x_stride == 1 && misalignment(args.x.data) == 0;
  args.target = SumTarget<C>(problem, nullptr, 0);

  const bool aligned = misalignment(args.a) == 0 && args.row_stride % N == 0;
  const int64_t packs = ceil_div<int64_t>(args.columns, N);
  const bool fits_teams = aligned && packs >= kMinTeam - 2 && (packs >= 2 * kMinTeam || packs % 4 == 0);
  if (args.row_stride == args.columns && packs * kPackBytes <= kMaxStagedRowBytes && !fits_teams) {
    return sum_staged_rows(args, queue);
  }
  // A team's rows share each pack of x. Shifted loads take twice the registers, so they are not unrolled.
  void (*kernel)(RowArgs<A>) = row_sums<A, void, 4, 1>;
  int rows_per_team = 4;
  int team = power_of_two(packs / (4 * kPacksPerThread), 2 * kMinTeam, kThreads);
  if (aligned && args.x.data != nullptr && args.x_in_packs) {
    const auto pick = [&]<class X>(std::type_identity<X>) { kernel = row_sums<A, X, 2, 2>; };
    if constexpr (kWidth<A> == 1) {
      with_type<A, f16, bf16, float>(args.x.type, pick);
    } else {
      with_type<A, C>(args.x.type, pick);
    }
    rows_per_team = 2;
    team = power_of_two(ceil_div<int64_t>(packs, kPacksPerThread), kMinTeam, kMaxTeam);
    args.whole_sectors =
        team >= kWarp && misalignment(args.a, 64) == 0 && args.row_stride * kWidth<A> % 64 == 0;
  }
  const int threads = std::max(team, int{kThreads});
  const int64_t tiles = ceil_div<int64_t>(args.rows, rows_per_team * threads / team);
  const int64_t chain = ceil_div<int64_t>(packs, team);
  const int64_t blocks = int64_t{kRowBlocks} * kThreads / threads * queue.info().multiprocessors;
  // A second launch pays only where the rows alone leave most of the GPU idle, or run for long.
  const int64_t to_fill = std::min(chain / 8, (chain > 32 ? 4 * blocks : blocks / 2) / tiles);
  const int64_t wanted = std::max({int64_t{1}, to_fill, ceil_div<int64_t>(chain * N, kMaxChain)});
  args.columns_per_split = round_up(ceil_div(chain, wanted), 4) * team * N;
  const int64_t splits = ceil_div(args.columns, args.columns_per_split);
  args.splits = Divisor(splits);
  args.team_log2 = log2_of(team);
  // With alpha on the device, it is not yet known whether the matrix may be read.
  args.prefetch = static_cast<int>(std::min<int64_t>(args.columns_per_split, 4 * team * N));
  args.early_blocks = problem.alpha.data == nullptr && problem.alpha.value != 0
                          ? (kEarlyMiB << 20) / (args.prefetch * kWidth<A> * rows_per_team * threads / team)
                          : 0;

  const Scratch partials(queue, splits > 1 ? splits * args.rows * sizeof(C) : 0);
  args.target = SumTarget<C>(problem, partials.as<C>(), args.rows);
  launch(kernel, {tiles * splits, threads}, queue, args);
  if (splits > 1) sum_partials(problem, partials.as<C>(), splits, queue);
}

}  // namespace

void sum_rows(const MatvecProblem& problem, const Queue& queue) {
  with_any_float(problem.a.type, [&]<class A>(std::type_identity<A>) { sum_rows_of<A>(problem, queue); });
}

}  // namespace eaves::cuda
