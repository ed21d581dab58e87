// Sums along the rows of a row-major matrix: gemv, and column_sum of a transposed view.

#include "cuda/device/stage.cuh"
#include "cuda/matvec.cuh"

namespace eaves::cuda {
namespace {

constexpr int kThreads = 128;
/// A thread's rows share each pack of x.
constexpr int kRows = 4;
/// The packs of a row that a thread should get before another thread joins in.
constexpr int kPacksPerThread = 2;        // H100
constexpr int kRowBlocks = 8;             // H100
constexpr int kPrefetch = 2;              // H100
constexpr int kStagedBytes = 16384;       // H100
constexpr int kMaxStagedRowBytes = 1024;  // H100

template <class A>
struct RowArgs {
  const A* a;
  Extent extent;
  Input x;
  int64_t x_stride;
  bool x_in_packs;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t columns_per_split;
  Divisor splits;
  int team_log2;
  int prefetch;
  /// For the staged kernel.
  int rows_per_block;
  SumTarget<Compute<A>> target;
};

/// The first `valid` values of x from `column` on, and then zeros.
template <class A>
EAVES_DEVICE Values<Compute<A>, kLanes<A>> load_vector(const RowArgs<A>& args, int64_t column, int valid) {
  constexpr int N = kLanes<A>;
  Values<Compute<A>, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = 1;
  if (args.x.data == nullptr) return values;
  switch_vector<A>(args.x.type, [&]<class X>(std::type_identity<X>) {
    const X* x = static_cast<const X*>(args.x.data);
    values = widen(args.x_in_packs && valid == N
                       ? load<X, N>(x + column)
                       : load_some<X, N>(x + column * args.x_stride, 0, valid, args.x_stride));
  });
  return values;
}

template <class A>
EAVES_DEVICE void add_products(const Pack<A>& pack, const Values<Compute<A>, kLanes<A>>& x, Compute<A>& sum) {
  const auto values = widen(pack);
#pragma unroll
  for (int i = 0; i < kLanes<A>; ++i) sum += values[i] * x[i];
}

template <class A, bool Aligned>
EAVES_DEVICE void add_columns(const RowArgs<A>& args, const A* const (&rows)[kRows], int64_t begin, int count,
                              int at, int step, Values<Compute<A>, kRows>& sums) {
  constexpr int N = kLanes<A>;
  constexpr int kUnroll = Aligned ? 2 : 1;
  if constexpr (Aligned) {
#pragma unroll 1
    for (; at + (kUnroll - 1) * step + N <= count; at += kUnroll * step) {
      Pack<A> packs[kUnroll][kRows];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) packs[u][r] = load(rows[r] + at + u * step);
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const auto x = load_vector(args, begin + at + u * step, N);
#pragma unroll
        for (int r = 0; r < kRows; ++r) add_products(packs[u][r], x, sums[r]);
      }
    }
  }
#pragma unroll 1
  for (; at < count; at += step) {
    const int valid = std::min(int{N}, count - at);
    Window<A> windows[kRows];
    if (Aligned ? valid == N
                : Window<A>::fits(rows[0] + at, args.extent) &&
                      Window<A>::fits(rows[kRows - 1] + at, args.extent)) {
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        Aligned ? windows[r].assign(load(rows[r] + at)) : windows[r].read(rows[r] + at);
    } else {
#pragma unroll
      for (int r = 0; r < kRows; ++r) windows[r].assign(load_some(rows[r] + at, 0, valid));
    }
    const auto x = load_vector(args, begin + at, valid);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      Pack<A> pack = windows[r].pack();
      if (!Aligned && valid < N) pack.keep_first(valid);
      add_products(pack, x, sums[r]);
    }
  }
}

/// A team of threads takes kRows rows, or one split of them.
template <class A, bool Aligned>
__global__ void __launch_bounds__(kThreads, kWidth<A> == 1 ? 5
                                            : Aligned ? 7
                                                      : 6) row_sums(const __grid_constant__ RowArgs<A> args) {
  using C = Compute<A>;
  __shared__ C shared[kThreads / kWarp][kRows];
  const Teams teams{args.team_log2, 0};
  const auto [tile, split] = args.splits.divide(block_index());
  const int64_t first_row = (tile * teams.count() + teams.team()) * kRows;
  const int64_t begin = split * args.columns_per_split;
  const int count = static_cast<int>(std::min(args.columns - begin, args.columns_per_split));
  const int at = teams.member() * kLanes<A>;
  const int step = teams.size() * kLanes<A>;
  const A* rows[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r)
    rows[r] = args.a + std::min(first_row + r, args.rows - 1) * args.row_stride + begin;
  // In a chain of small kernels, the matrix starts to arrive while the one before is still running.
#pragma unroll 1
  for (int ahead = at; ahead < std::min(count, args.prefetch * step); ahead += step) {
#pragma unroll
    for (const A* row : rows) prefetch_to_l2(row + ahead);
  }
  begin_kernel();
  admit_next_kernel();

  Values<C, kRows> sums{};
  if (args.target.wants_product()) add_columns<A, Aligned>(args, rows, begin, count, at, step, sums);
  const int own = thread_index() % kRows;
  C sum = 0;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const C lanes_sum = reduce_lanes(sums[r], Plus{}, teams.size());
    if (r == own) sum = lanes_sum;
  }
  if (teams.size() > kWarp) {
    const int warp = thread_index() / kWarp;
    if (thread_index() % kWarp < kRows) shared[warp][own] = sum;
    __syncthreads();
    for (int other = 1; teams.member() < kRows && other < teams.size() / kWarp; ++other)
      sum += shared[warp + other][own];
  }
  if (teams.member() < kRows && first_row + own < args.rows) args.target.put(split, first_row + own, sum);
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
  for (int base = 0; base < rows; base += kRows * teams.count()) {
    const A* row[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      row[r] = a + std::min(base + r * teams.count() + teams.team(), rows - 1) * columns;
    Values<C, kRows> sums{};
#pragma unroll 4
    for (int i = teams.member(); i < read; i += teams.size()) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) sums[r] += load_value(row[r] + i) * x[i];
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) sums[r] = reduce_lanes(sums[r], Plus{}, teams.size());
#pragma unroll 1
    for (int r = teams.member(); r < kRows; r += teams.size()) {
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
  const int team = power_of_two(ceil_div(row_bytes * kRows * kThreads, 3 * kStagedBytes / 2), 1, kWarp);
  const int batch = kRows * kThreads / team;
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
  if (args.row_stride == args.columns && packs * kPackBytes <= kMaxStagedRowBytes && (!aligned || packs < 6)) {
    return sum_staged_rows(args, queue);
  }
  const int team = power_of_two(ceil_div<int64_t>(packs, packs <= 16 ? 1 : kPacksPerThread), kRows, kThreads);
  const int64_t tiles = ceil_div<int64_t>(args.rows, kRows * kThreads / team);
  const int64_t chain = ceil_div<int64_t>(packs, team);
  const int64_t blocks = int64_t{kRowBlocks} * queue.info().multiprocessors;
  // A second launch pays only where the rows alone leave most of the GPU idle, or run for long.
  const int64_t to_fill = std::min(chain / 8, (chain > 32 ? 4 * blocks : blocks / 2) / tiles);
  const int64_t wanted = std::max({int64_t{1}, to_fill, ceil_div<int64_t>(chain * N, kMaxChain)});
  args.columns_per_split = round_up(ceil_div(chain, wanted), 2) * team * N;
  const int64_t splits = ceil_div(args.columns, args.columns_per_split);
  args.splits = Divisor(splits);
  args.team_log2 = log2_of(team);
  // With alpha on the device, it is not yet known whether the matrix may be read.
  args.prefetch = problem.alpha.data == nullptr && problem.alpha.value != 0 ? kPrefetch : 0;

  const Scratch partials(queue, splits > 1 ? splits * args.rows * sizeof(C) : 0);
  args.target = SumTarget<C>(problem, partials.as<C>(), args.rows);
  launch(aligned ? row_sums<A, true> : row_sums<A, false>, {tiles * splits, kThreads}, queue, args);
  if (splits > 1) sum_partials(problem, partials.as<C>(), splits, queue);
}

}  // namespace

void sum_rows(const MatvecProblem& problem, const Queue& queue) {
  with_any_float(problem.a.type, [&]<class A>(std::type_identity<A>) { sum_rows_of<A>(problem, queue); });
}

}  // namespace eaves::cuda
