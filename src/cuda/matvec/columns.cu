// Sums down the columns of a row-major matrix: column_sum, and gemv of a transposed view.

#include "cuda/matvec/matvec.cuh"

namespace eaves::cuda {
namespace {

template <class A>
struct ColumnArgs {
  const A* a;
  Extent extent;
  Input x;
  int64_t x_stride;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  /// Where several rows were folded into one, the last may be shorter.
  int64_t last_row_columns;
  int64_t rows_per_split;
  SmallDivisor strips;
  int strip_columns;
  SmallDivisor lanes;
  SmallDivisor depth;
  /// What a block adds its threads' sums up as: rows of so many columns, which may unfold its own.
  int sum_rows;
  int sum_pitch;
  SumTarget<Compute<A>> target;
};

/// Of `count` rows, a block's depth apart.
template <int Rows, class A>
EAVES_DEVICE Values<Compute<A>, Rows> load_weights(const ColumnArgs<A>& args, int64_t row, int count) {
  Values<Compute<A>, Rows> weights;
#pragma unroll
  for (int u = 0; u < Rows; ++u) weights[u] = 1;
  if (args.x.data == nullptr) return weights;
  switch_vector<A>(args.x.type, [&]<class X>(std::type_identity<X>) {
    const X* x = static_cast<const X*>(args.x.data) + row * args.x_stride;
#pragma unroll
    for (int u = 0; u < Rows; ++u, x += args.depth.value() * args.x_stride) {
      if (u < count) weights[u] = load_value(x);
    }
  });
  return weights;
}

/// A thread adds up one pack of columns, over `count` rows. Lanes outside the row hold rubbish that is never
/// stored.
template <class A, bool Aligned>
EAVES_DEVICE void add_rows(const ColumnArgs<A>& args, int64_t column, int64_t row, int count,
                           Values<Compute<A>, kLanes<A>>& sums) {
  constexpr int N = kLanes<A>;
  constexpr int kUnroll = Aligned ? kColumnBatch : kColumnBatch / 2;
  const int step = args.depth.value();
  const auto add = [&](const Pack<A>& pack, Compute<A> weight) {
    const auto values = widen(pack);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += weight * values[i];
  };
  // A pack that reaches outside the array can only be among the first or the last.
#pragma unroll 1
  for (int end = 0; end < 2 && count > 0;) {
    const int64_t edge = row + (end == 0 ? 0 : (count - 1) * step);
    const A* source = args.a + edge * args.row_stride + column;
    if (Window<A>::fits(source, args.extent)) {
      ++end;
      continue;
    }
    const int last = at_most((edge + 1 == args.rows ? args.last_row_columns : args.columns) - column, N);
    add(load_some(source, at_most(-column, N), last), load_weights<1>(args, edge, 1)[0]);
    row += end == 0 ? step : 0;
    --count;
  }

  const A* source = args.a + row * args.row_stride + column;
  const auto add_batch = [&](int rows) {
    Window<A> windows[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u, source += step * args.row_stride) {
      if (u < rows) Aligned ? windows[u].assign(load(source)) : windows[u].read(source);
    }
    const auto weights = load_weights<kUnroll>(args, row, rows);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (u < rows) add(windows[u].pack(), weights[u]);
    }
  };
#pragma unroll 1
  for (; count >= kUnroll; count -= kUnroll, row += kUnroll * step) add_batch(kUnroll);
  if (count > 0) add_batch(count);
}

/// If `Aligned`, a thread's rows are equally misaligned, and it takes the columns that their aligned packs
/// hold.
template <class A, bool Aligned>
__global__ void __launch_bounds__(kColumnThreads, kWidth<A> == 1 ? 2 : 3)
    column_sums(const __grid_constant__ ColumnArgs<A> args) {
  using C = Compute<A>;
  constexpr int N = kLanes<A>;
  __shared__ __align__(16) C shared[kColumnThreads * N];
  const auto [split, strip] = args.strips.divide(static_cast<int>(block_index()));
  const auto [level, pack] = args.lanes.divide(thread_index());
  const int64_t first_row = split * args.rows_per_split;
  const int64_t first_column = int64_t{strip} * args.strip_columns;
  const int columns = at_most(args.columns - first_column, args.strip_columns);
  const auto shift_at = [&](int row) {
    if (!Aligned) return 0;
    return (misalignment(args.a) / kWidth<A> + row * static_cast<int>(args.row_stride & (N - 1))) & (N - 1);
  };
  const int column = pack * N - shift_at(level);
  const int rows = static_cast<int>(std::min(args.rows - first_row, args.rows_per_split));
  const int count = level < args.depth.value() && column < columns
                        ? args.depth.divide(rows - level + args.depth.value() - 1).quotient
                        : 0;
  begin_kernel();

  Values<C, N> sums{};
  if (args.target.wants_product())
    add_rows<A, Aligned>(args, first_column + column, first_row + level, count, sums);
  admit_next_kernel();
  store(shared + thread_index() * N, narrow<C>(sums));
  __syncthreads();
#pragma unroll 1
  for (int i = thread_index(); i < std::min(columns, args.sum_pitch); i += kColumnThreads) {
    C sum = 0;
#pragma unroll 8
    for (int above = 0; above < args.sum_rows; ++above)
      sum += shared[above * args.sum_pitch + shift_at(above) + i];
    args.target.put(split, first_column + i, sum);
  }
}

template <class A>
void sum_columns_of(const MatvecProblem& problem, const Queue& queue) {
  using C = Compute<A>;
  const MatrixShape matrix{problem.terms.inner_size(), problem.outputs,
                           problem.terms.inner_stride(MatvecProblem::kA), kWidth<A>,
                           misalignment(problem.a.data)};
  const ColumnSumPlan plan = plan_column_sums(matrix, problem.x.data != nullptr, queue.info());
  const int64_t columns = matrix.columns * plan.fold;
  const int64_t rows = ceil_div<int64_t>(matrix.rows, plan.fold);
  // A block that sees folded rows whole, and with no gap, unfolds its own sums.
  const int unfolded = plan.lanes * kLanes<A> == columns && plan.strips == 1 ? plan.fold : 1;
  const int64_t partial_rows = plan.splits * plan.fold / unfolded;
  const Scratch partials(queue, partial_rows > 1 ? partial_rows * matrix.columns * sizeof(C) : 0);

  launch(
      plan.reads_aligned ? column_sums<A, true> : column_sums<A, false>,
      {plan.strips * plan.splits, kColumnThreads}, queue,
      {static_cast<const A*>(problem.a.data),
       extent_of_rows(problem.a.data, kWidth<A>, matrix.rows, matrix.row_stride, matrix.columns), problem.x,
       problem.terms.inner_stride(MatvecProblem::kX), rows, columns, matrix.row_stride * plan.fold,
       (matrix.rows - (rows - 1) * plan.fold) * matrix.columns, plan.rows_per_split, SmallDivisor(plan.strips),
       plan.strip_packs * kLanes<A>, SmallDivisor(plan.lanes), SmallDivisor(plan.depth), plan.depth * unfolded,
       plan.lanes * kLanes<A> / unfolded, SumTarget<C>(problem, partials.as<C>(), columns / unfolded)});
  if (partial_rows > 1) sum_partials(problem, partials.as<C>(), partial_rows, queue);
}

}  // namespace

void sum_columns(const MatvecProblem& problem, const Queue& queue) {
  with_any_float(problem.a.type, [&]<class A>(std::type_identity<A>) { sum_columns_of<A>(problem, queue); });
}

}  // namespace eaves::cuda
