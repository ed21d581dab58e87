// Sums down the columns of a row-major matrix: column_sum, and gemv of a transposed view.

#include <numeric>

#include "cuda/matvec.cuh"

namespace eaves::cuda {
namespace {

constexpr int kThreads = 256;
/// The widest strip of packs that a block takes from a wide matrix.
constexpr int kStripPacks = 16;  // H100
/// Blocks for each multiprocessor, where the partial sums stay small enough.
constexpr int kColumnBlocks = 6;  // H100
/// The partial sums take at most one part in so many of the matrix's bytes.
constexpr int kScratchRatio = 64;  // H100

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
  Divisor strips;
  int strip_packs;
  SumTarget<Compute<A>> target;
};

template <class A, int Rows>
EAVES_DEVICE Values<Compute<A>, Rows> load_weights(const ColumnArgs<A>& args, int64_t row, int step) {
  Values<Compute<A>, Rows> weights;
#pragma unroll
  for (int u = 0; u < Rows; ++u) weights[u] = 1;
  if (args.x.data == nullptr) return weights;
  switch_vector<A>(args.x.type, [&]<class X>(std::type_identity<X>) {
#pragma unroll
    for (int u = 0; u < Rows; ++u)
      weights[u] = load_value(static_cast<const X*>(args.x.data) + (row + u * step) * args.x_stride);
  });
  return weights;
}

/// A thread adds up one pack of columns. Lanes past the last column hold rubbish that is never stored.
template <class A, bool Aligned>
EAVES_DEVICE void add_rows(const ColumnArgs<A>& args, int64_t column, int64_t row, int64_t end, int step,
                           Values<Compute<A>, kLanes<A>>& sums) {
  constexpr int kUnroll = Aligned ? 8 : 4;
  const auto add = [&](const Pack<A>& pack, Compute<A> weight) {
    const auto values = widen(pack);
#pragma unroll
    for (int i = 0; i < kLanes<A>; ++i) sums[i] += weight * values[i];
  };
  const int64_t jump = step * args.row_stride;
  const A* source = args.a + row * args.row_stride + column;
  const int64_t whole_rows = std::min(end, args.rows - (args.last_row_columns < args.columns ? 1 : 0));
#pragma unroll 1
  while (row < end) {
    if (row + (kUnroll - 1) * step < whole_rows && Window<A>::fits(source, args.extent) &&
        Window<A>::fits(source + (kUnroll - 1) * jump, args.extent)) {
      Window<A> windows[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        Aligned ? windows[u].assign(load(source + u * jump)) : windows[u].read(source + u * jump);
      }
      const auto weights = load_weights<A, kUnroll>(args, row, step);
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) add(windows[u].pack(), weights[u]);
      row += kUnroll * step;
      source += kUnroll * jump;
    } else {
      const int valid =
          at_most((row + 1 == args.rows ? args.last_row_columns : args.columns) - column, kLanes<A>);
      const Pack<A> pack = Aligned && valid == kLanes<A> ? load(source) : load_some(source, 0, valid);
      add(pack, load_weights<A, 1>(args, row, step)[0]);
      row += step;
      source += jump;
    }
  }
}

template <class A, bool Aligned>
__global__ void __launch_bounds__(kThreads, kWidth<A> == 1 ? 2 : 3)
    column_sums(const __grid_constant__ ColumnArgs<A> args) {
  using C = Compute<A>;
  constexpr int N = kLanes<A>;
  __shared__ __align__(16) C shared[kThreads * N];
  const auto [split, strip] = args.strips.divide(block_index());
  const int depth = small_quotient(kThreads, args.strip_packs);
  const int level = small_quotient(thread_index(), args.strip_packs);
  const int strip_columns = args.strip_packs * N;
  const int64_t column = strip * strip_columns + (thread_index() - level * args.strip_packs) * N;
  const int64_t first = split * args.rows_per_split;
  begin_kernel();

  Values<C, N> sums{};
  if (level < depth && column < args.columns && args.target.wants_product()) {
    add_rows<A, Aligned>(args, column, first + level, std::min(args.rows, first + args.rows_per_split), depth,
                         sums);
  }
  admit_next_kernel();
  store(shared + thread_index() * N, narrow<C>(sums));
  __syncthreads();
#pragma unroll 1
  for (int i = thread_index(); i < at_most(args.columns - strip * strip_columns, strip_columns);
       i += kThreads) {
    C sum = 0;
#pragma unroll 4
    for (int above = 0; above < depth; ++above) sum += shared[above * strip_columns + i];
    args.target.put(split, strip * strip_columns + i, sum);
  }
}

template <class A>
void sum_columns_of(const MatvecProblem& problem, const Queue& queue) {
  using C = Compute<A>;
  constexpr int N = kLanes<A>;
  const int64_t terms = problem.terms.inner_size();
  const int64_t stride = problem.terms.inner_stride(MatvecProblem::kA);
  // Without weights, so many contiguous rows make one row of whole packs; the partial sums unfold them.
  int64_t fold = 1;
  if (problem.x.data == nullptr && stride == problem.outputs) {
    const int64_t whole = N / std::gcd<int64_t>(N, stride);
    if (terms * kWidth<A> >= whole * kWidth<C> * kScratchRatio) fold = whole;
  }
  const int64_t columns = problem.outputs * fold;
  const int64_t rows = ceil_div(terms, fold);
  const int64_t packs = ceil_div<int64_t>(columns, N);

  // Few rows need wide strips to occupy a block, and narrow rows are best read whole.
  const int widest = packs <= kThreads / 3 ? kThreads
                                           : std::max<int>(packs > 4 * kThreads ? 2 * kStripPacks : kStripPacks,
                                                           kThreads / power_of_two(rows / 8, 1, kThreads));
  const int64_t strips = ceil_div<int64_t>(packs, widest);
  const int strip_packs = strips == 1 ? static_cast<int>(packs) : widest;
  const int batch = 8 * (kThreads / strip_packs);
  const int64_t most_splits = std::max<int64_t>(1, rows * kWidth<A> / (kWidth<C> * kScratchRatio));
  // Whole waves of blocks where the strips allow, and otherwise enough that the last wave hardly counts.
  const int64_t blocks = int64_t{kColumnBlocks} * queue.info().multiprocessors;
  const int64_t to_fill =
      std::min(most_splits, blocks / strips >= 8 ? blocks / strips : ceil_div(2 * blocks, strips));
  const int64_t rows_per_split =
      std::min<int64_t>(round_up(ceil_div(rows, to_fill), batch), batch / 8 * kMaxChain);
  const int64_t splits = ceil_div(rows, rows_per_split);

  const int64_t partial_rows = splits * fold;
  const Scratch partials(queue, partial_rows > 1 ? splits * columns * sizeof(C) : 0);
  const bool aligned = misalignment(problem.a.data) == 0 && stride * fold % N == 0;
  launch(aligned ? column_sums<A, true> : column_sums<A, false>, {strips * splits, kThreads}, queue,
         {static_cast<const A*>(problem.a.data),
          extent_of_rows(problem.a.data, kWidth<A>, terms, stride, problem.outputs), problem.x,
          problem.terms.inner_stride(MatvecProblem::kX), rows, columns, stride * fold,
          (terms - (rows - 1) * fold) * problem.outputs, rows_per_split, Divisor(strips), strip_packs,
          SumTarget<C>(problem, partials.as<C>(), columns)});
  if (partial_rows > 1) sum_partials(problem, partials.as<C>(), partial_rows, queue);
}

}  // namespace

void sum_columns(const MatvecProblem& problem, const Queue& queue) {
  with_any_float(problem.a.type, [&]<class A>(std::type_identity<A>) { sum_columns_of<A>(problem, queue); });
}

}  // namespace eaves::cuda
