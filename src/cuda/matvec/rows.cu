// Sums along the rows of a row-major matrix: gemv, and column_sum of a transposed view. The matrix is always
// read in aligned packs. Where its rows start within packs, the vector is shifted to meet them.

#include "cuda/device/lookahead.cuh"
#include "cuda/device/stage.cuh"
#include "cuda/engine/reduce/block.cuh"
#include "cuda/matvec/matvec.cuh"

namespace eaves::cuda {
namespace {

constexpr int R = kRowsPerTeam;

template <class A>
struct RowArgs : Product<A> {
  /// The elements at either end of x that share a pack with what lies outside it.
  int x_margins[2];
  RowSumPlan plan;
};

/// A pack's worth of x, which is contiguous and of type X unless X is void.
template <class X, bool Aligned, class A>
EAVES_DEVICE Values<Compute<A>, kLanes<A>> load_vector(const RowArgs<A>& args, int64_t begin, int at) {
  constexpr int N = kLanes<A>;
  Values<Compute<A>, N> values;
  if constexpr (std::is_void_v<X>) {
    values.fill(1);
    if (args.x.data == nullptr) return values;
    switch_vector<A>(args.x.type, [&]<class Any>(std::type_identity<Any>) {
      values = widen(load_some<Any, N>(static_cast<const Any*>(args.x.data) + (begin + at) * args.x_stride, 0,
                                       N, args.x_stride));
    });
  } else {
#pragma unroll
    for (int first = 0; first < N; first += kLanes<X>) {
      const X* x = static_cast<const X*>(args.x.data) + begin + at + first;
      Window<X> window;
      Aligned ? window.assign(load(x)) : window.read(x);
      const auto part = widen(window.pack());
#pragma unroll
      for (int i = 0; i < kLanes<X>; ++i) values[first + i] = part[i];
    }
  }
  return values;
}

/// One thread's share of `count` columns, from column `begin` of the matrix.
template <class X, bool Aligned, bool Streams, class A>
EAVES_DEVICE Values<Compute<A>, R> sum_share(const RowArgs<A>& args, const A* const (&rows)[R], int64_t begin,
                                             int count, int member) {
  constexpr int N = kLanes<A>;

  const int threads = args.plan.team;
  int first = Aligned ? 0 : std::min(count, (-misalignment(rows[0]) & (kPackBytes - 1)) / kWidth<A>);
  int last = Aligned ? count : count - ((count - first) & (N - 1));
  if constexpr (!Aligned && !std::is_void_v<X>) {
    // The shifted loads must stay within x.
    if (begin == 0 && first < args.x_margins[0]) first = std::min(last, first + N);
    if (args.columns - begin - last < args.x_margins[1]) last = std::max(first, last - N);
  }
  Values<Compute<A>, R> sums{};
#pragma unroll 1
  for (int at = first + member * N; at < last; at += threads * N) {
    Pack<A> packs[R];

#pragma unroll
    for (int r = 0; r < R; ++r) packs[r] = Streams ? load_once(rows[r] + at) : load(rows[r] + at);
    const auto x = load_vector<X, Aligned>(args, begin, at);
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const auto values = widen(packs[r]);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[r] += values[i] * x[i];
    }
  }
  // From the last thread down, since those had the least to do.
#pragma unroll 1
  for (int edge = threads - 1 - member; !Aligned && edge < first + count - last; edge += threads) {
    const int i = edge < first ? edge : edge - first + last;
    Compute<A> x = 1;
    if constexpr (!std::is_void_v<X>) {
      x = load_value(static_cast<const X*>(args.x.data) + begin + i);
    } else if (args.x.data != nullptr) {
      x = load_as<Compute<A>>(args.x, (begin + i) * args.x_stride);
    }
#pragma unroll
    for (int r = 0; r < R; ++r) sums[r] += load_value(rows[r] + i) * x;
  }
  return sums;
}

/// Zero leaves the registers to the compiler, which is best unless it would spill a wider x's windows.
template <class A, class X, bool Lean>
constexpr int kLeastBlocks = Lean || std::is_same_v<A, X> ? 0 : 8;

/// A team of threads takes R rows. Long rows have the whole block for a team, and may be split.
template <class A, class X, bool Aligned, bool Long>
__global__ void __launch_bounds__(Long ? kMaxRowTeam : kShortRowThreads, kLeastBlocks<A, X, Aligned || Long>)
    row_sums(const __grid_constant__ RowArgs<A> args) {
  using C = Compute<A>;
  const RowSumPlan& plan = args.plan;
  const auto [tile, split] = Long ? plan.splits.divide(static_cast<int>(blockIdx.x)) : SmallDivisor::Result{};
  const int member = Long ? thread_index() : thread_index() & (plan.team - 1);
  const int64_t team = Long ? tile : (block_index() * kShortRowThreads + thread_index()) >> plan.team_log2;
  const int period = Aligned ? 1 : plan.period;
  const int64_t first_row = (team & -period) * R + (team & (period - 1));
  const int64_t begin = int64_t{split} * plan.columns_per_split;
  const int count = Long && split + 1 < plan.splits.value() ? plan.columns_per_split : plan.last_columns;
  // A second row that does not exist repeats the first, and is not written.
  static_assert(R == 2);
  const A* start = args.a + first_row * args.row_stride + begin;
  const A* const rows[R] = {start, start + (first_row + period < args.rows ? period * args.row_stride : 0)};
  const bool exists = Long || first_row < args.rows;
  // The first blocks start while the kernel before is ending, and the matrix can already be on its way.
  if (static_cast<int>(blockIdx.x) < plan.early_blocks && member < R && exists)
    prefetch_span(member == 0 ? rows[0] : rows[1], std::min(count, plan.early_columns));
  begin_kernel();
  admit_next_kernel();

  Values<C, R> sums{};
  if (exists && args.target.wants_product()) {
    sums = Long || (Aligned && plan.whole_fetches)
               ? sum_share<X, Aligned, true>(args, rows, begin, count, member)
               : sum_share<X, Aligned, false>(args, rows, begin, count, member);
  }
  // Neighbouring lanes trade rows, so that one reduction serves both.
  const int own = thread_index() & 1;
  C sum = (own == 0 ? sums[0] : sums[1]) + __shfl_xor_sync(kWholeWarp, own == 0 ? sums[1] : sums[0], 1);
  if constexpr (Long) {
    sum = sum_block<R>(std::array{sum})[0];
  } else {
    sum = reduce_lanes(sum, Plus{}, plan.team, R);
  }
  const int64_t row = first_row + own * period;
  if (member < R && row < args.rows) args.target.put(split, row, sum);
}

template <class A>
struct StagedArgs : Product<A> {
  StagedRowPlan plan;
  Teams teams;
};

/// Short rows that lie end to end, which packs would fit badly. Shared memory holds the block's rows, then x.
template <class A>
__global__ void __launch_bounds__(kShortRowThreads)
    staged_row_sums(const __grid_constant__ StagedArgs<A> args) {
  using C = Compute<A>;
  const Teams& teams = args.teams;
  const auto columns = static_cast<int>(args.columns);
  const int64_t first_row = block_index() * args.plan.rows_per_block;
  const int rows = at_most(args.rows - first_row, args.plan.rows_per_block);
  C* x = reinterpret_cast<C*>(dynamic_shared() + args.plan.vector_offset);
  const A* span = args.a + first_row * columns;
  begin_kernel();

  const int read = args.target.wants_product() ? columns : 0;
  // Unless the copy lies within lines as its source does, an H100 gives 93% of its bandwidth, not 98%.
  const A* a = stage(dynamic_shared() + (misalignment(span, kLineBytes) & -kPackBytes), span, rows * read);
#pragma unroll 1
  for (int i = thread_index(); i < read; i += kShortRowThreads)
    x[i] = args.x.data != nullptr ? load_as<C>(args.x, i * args.x_stride) : 1;
  admit_next_kernel();
  finish_staging();
#pragma unroll 1
  for (int base = 0; base < rows; base += kStagedRows * teams.count()) {
    const int own = base + teams.team();
    const A* row[kStagedRows];
#pragma unroll
    for (int r = 0; r < kStagedRows; ++r) row[r] = a + std::min(own + r * teams.count(), rows - 1) * columns;
    Values<C, kStagedRows> sums{};
#pragma unroll 4
    for (int i = teams.member(); i < read; i += teams.size()) {
#pragma unroll
      for (int r = 0; r < kStagedRows; ++r) sums[r] += load_value(row[r] + i) * x[i];
    }
#pragma unroll
    for (int r = 0; r < kStagedRows; ++r) sums[r] = reduce_lanes(sums[r], Plus{}, teams.size());
    const int present = (rows - own + teams.count() - 1) * teams.size() / kShortRowThreads;
    if (teams.member() == 0)
      args.target.template finish<kStagedRows>(first_row + own, sums, 0, present, teams.count());
  }
}

template <class A, class X, bool Aligned>
auto kernel_for(const RowSumPlan& plan) {
  return plan.team > kWarp ? row_sums<A, X, Aligned, true> : row_sums<A, X, Aligned, false>;
}

template <class A>
void sum_rows_of(const MatvecProblem& problem, const MatrixShape& matrix, const Queue& queue) {
  using C = Compute<A>;
  if (const auto staged = plan_staged_rows(matrix)) {
    const Teams teams = Teams::of(kShortRowThreads, staged->team, true);
    return launch(staged_row_sums<A>, staged->grid, queue, {{problem, matrix}, *staged, teams});
  }
  const Input& x = problem.x;
  const bool contiguous = x.data != nullptr && problem.terms.inner_stride(MatvecProblem::kX) == 1;
  const bool aligned =
      contiguous && misalignment(x.data) == 0 && matrix.aligned() && matrix.columns % kLanes<A> == 0;
  RowSumPlan plan = plan_row_sums(matrix, aligned, queue.info());
  // With alpha on the device, it is not yet known whether the matrix may be read.
  if (problem.alpha.data != nullptr || problem.alpha.value == 0) plan.early_blocks = 0;

  auto kernel = kernel_for<A, void, false>(plan);
  const auto pick = [&]<class X>(std::type_identity<X>) {
    if (contiguous) kernel = aligned ? kernel_for<A, X, true>(plan) : kernel_for<A, X, false>(plan);
  };
  const DType x_type = contiguous ? x.type : problem.a.type;
  if constexpr (kWidth<A> == 1) {
    with_type<A, f16, bf16, float>(x_type, pick);
  } else {
    with_type<A, C>(x_type, pick);
  }
  const int x_width = size_of(x_type);
  const int head = -misalignment(x.data) & (kPackBytes - 1);
  const auto tail = static_cast<int>((misalignment(x.data) + matrix.columns * x_width) % kPackBytes);
  const int splits = plan.splits.value();
  const Scratch partials(queue, splits > 1 ? splits * matrix.rows * sizeof(C) : 0);
  launch(kernel, plan.grid, queue,
         {{problem, matrix, partials.as<C>(), matrix.rows}, {head / x_width, tail / x_width}, plan});
  if (splits > 1) sum_partials(problem, partials.as<C>(), splits, queue);
}

}  // namespace

void sum_rows(const MatvecProblem& problem, const Queue& queue) {
  const MatrixShape matrix{problem.outputs, problem.terms.inner_size(),
                           problem.outputs > 1 ? problem.a_output_stride : 0, size_of(problem.a.type),
                           misalignment(problem.a.data)};
  with_any_float(problem.a.type,
                 [&]<class A>(std::type_identity<A>) { sum_rows_of<A>(problem, matrix, queue); });
}

}  // namespace eaves::cuda
