// Sums down the columns of a row-major matrix: column_sum, and gemv of a transposed view.

#include "cuda/matvec/matvec.cuh"

namespace eaves::cuda {
namespace {

template <class A>
struct ColumnArgs : Product<A> {
  Extent extent;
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
};

/// Of `count` rows, `step` apart.
template <int Rows, class A>
EAVES_DEVICE Values<Compute<A>, Rows> load_weights(const Product<A>& args, int64_t row, int step, int count) {
  Values<Compute<A>, Rows> weights;
#pragma unroll
  for (int u = 0; u < Rows; ++u) weights[u] = 1;
  if (args.x.data == nullptr) return weights;
  switch_vector<A>(args.x.type, [&]<class X>(std::type_identity<X>) {
    const X* x = static_cast<const X*>(args.x.data) + row * args.x_stride;
#pragma unroll
    for (int u = 0; u < Rows; ++u, x += step * args.x_stride) {
      if (u < count) weights[u] = load_value(x);
    }
  });
  return weights;
}

template <class A>
EAVES_DEVICE void add_weighted(Values<Compute<A>, kLanes<A>>& sums, const Pack<A>& pack, Compute<A> weight) {
  const auto values = widen(pack);
#pragma unroll
  for (int i = 0; i < kLanes<A>; ++i) sums[i] += weight * values[i];
}

/// A thread adds up one pack of columns, over `count` rows. Lanes outside the row hold rubbish that is never
/// stored.
template <class A>
EAVES_DEVICE void add_rows(const ColumnArgs<A>& args, int64_t column, int64_t row, int count,
                           Values<Compute<A>, kLanes<A>>& sums) {
  constexpr int N = kLanes<A>;
  const int step = args.depth.value();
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
    add_weighted(sums, load_some(source, at_most(-column, N), last), load_weights<1>(args, edge, step, 1)[0]);
    row += end == 0 ? step : 0;
    --count;
  }

  const A* source = args.a + row * args.row_stride + column;
  const auto add_batch = [&](int rows) {
    Pack<A> packs[kColumnBatch];
#pragma unroll
    for (int u = 0; u < kColumnBatch; ++u, source += step * args.row_stride) {
      if (u < rows) packs[u] = load(source);
    }
    const auto weights = load_weights<kColumnBatch>(args, row, step, rows);
#pragma unroll
    for (int u = 0; u < kColumnBatch; ++u) {
      if (u < rows) add_weighted(sums, packs[u], weights[u]);
    }
  };
#pragma unroll 1
  for (; count >= kColumnBatch; count -= kColumnBatch, row += kColumnBatch * step) add_batch(kColumnBatch);
  if (count > 0) add_batch(count);
}

/// A thread's rows are equally misaligned, and it takes the columns that their aligned packs hold.
template <class A>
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
    return (misalignment(args.a) / kWidth<A> + row * static_cast<int>(args.row_stride & (N - 1))) & (N - 1);
  };
  const int column = pack * N - shift_at(level);
  const int rows = static_cast<int>(std::min(args.rows - first_row, args.rows_per_split));
  const int count = level < args.depth.value() && column < columns
                        ? args.depth.divide(rows - level + args.depth.value() - 1).quotient
                        : 0;
  begin_kernel();

  Values<C, N> sums{};
  if (args.target.wants_product()) add_rows(args, first_column + column, first_row + level, count, sums);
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
struct FewRowArgs : Product<A> {
  Extent extent;
  /// The first pack starts so many columns early, which aligns the stores.
  int lead;
};

/// A thread sums whole columns, and writes them as a pack.
template <class A>
__global__ void __launch_bounds__(kShortRowThreads) few_row_sums(const __grid_constant__ FewRowArgs<A> args) {
  constexpr int N = kLanes<A>;
  // H100: with four, fewer threads fit, and two rows of bf16 reach 97% of a copy, not 101%.
  constexpr int kBatch = 2;
  const int64_t column = (block_index() * kShortRowThreads + thread_index()) * N - args.lead;
  const bool inside = column >= N && column + 2 * N <= args.columns;
  const int first = inside ? 0 : at_most(-column, N);
  const int last = inside ? N : at_most(args.columns - column, N);
  const A* source = args.a + column;
  begin_kernel();
  admit_next_kernel();

  const int rows = args.target.wants_product() ? static_cast<int>(args.rows) : 0;
  Values<Compute<A>, N> sums{};
#pragma unroll 1
  for (int row = 0; row < rows; row += kBatch) {
    Window<A> windows[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u, source += args.row_stride) {
      if (u > 0 && row + u == rows) break;
      inside || Window<A>::fits(source, args.extent) ? windows[u].read(source)
                                                     : windows[u].assign(load_some(source, first, last));
    }
    const auto weights = load_weights<kBatch>(args, row, 1, rows - row);
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (u == 0 || row + u < rows) add_weighted(sums, windows[u].pack(), weights[u]);
    }
  }
  args.target.template finish<N>(column, sums, first, last);
}

template <class A>
void sum_columns_of(const MatvecProblem& problem, const Queue& queue) {
  using C = Compute<A>;
  const MatrixShape matrix{problem.terms.inner_size(), problem.outputs,
                           problem.terms.inner_stride(MatvecProblem::kA), kWidth<A>,
                           misalignment(problem.a.data)};
  const Extent extent =
      extent_of_rows(problem.a.data, kWidth<A>, matrix.rows, matrix.row_stride, matrix.columns);
  if (has_few_rows(matrix, queue.info())) {
    const int lead = misalignment(problem.out.data) / size_of(problem.out.type) % kLanes<A>;
    const Grid grid{ceil_div<int64_t>(lead + matrix.columns, kShortRowThreads * kLanes<A>), kShortRowThreads};
    return launch(few_row_sums<A>, grid, queue, {{problem, matrix}, extent, lead});
  }
  const ColumnSumPlan plan = plan_column_sums(matrix, problem.x.data != nullptr, queue.info());
  const MatrixShape folded = matrix.folded(plan.fold);
  // A block that sees folded rows whole, and with no gap, unfolds its own sums.
  const int unfolded = plan.lanes * kLanes<A> == folded.columns && plan.strips == 1 ? plan.fold : 1;
  const int64_t partial_rows = plan.splits * plan.fold / unfolded;
  const Scratch partials(queue, partial_rows > 1 ? partial_rows * matrix.columns * sizeof(C) : 0);

  launch(column_sums<A>, {plan.strips * plan.splits, kColumnThreads}, queue,
         {{problem, folded, partials.as<C>(), folded.columns / unfolded},
          extent,
          (matrix.rows - (folded.rows - 1) * plan.fold) * matrix.columns,
          plan.rows_per_split,
          SmallDivisor(plan.strips),
          plan.strip_packs * kLanes<A>,
          SmallDivisor(plan.lanes),
          SmallDivisor(plan.depth),
          plan.depth * unfolded,
          plan.lanes * kLanes<A> / unfolded});
  if (partial_rows > 1) sum_partials(problem, partials.as<C>(), partial_rows, queue);
}

}  // namespace

void sum_columns(const MatvecProblem& problem, const Queue& queue) {
  with_any_float(problem.a.type, [&]<class A>(std::type_identity<A>) { sum_columns_of<A>(problem, queue); });
}

}  // namespace eaves::cuda
