// Sums along short contiguous rows, which packs would fit badly.

#include "cuda/device/stage.cuh"
#include "cuda/matvec/matvec.cuh"

namespace eaves::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kStagedRows = 4;
constexpr int kStagedBytes = 16384;  // H100
constexpr int kMaxRowBytes = 1280;   // H100

template <class A>
struct StagedArgs {
  const A* a;
  Input x;
  int64_t x_stride;
  int64_t rows;
  int columns;
  int rows_per_block;
  Teams teams;
  SumTarget<Compute<A>> target;
};

/// Shared memory holds x, then the block's rows.
template <class A>
__global__ void __launch_bounds__(kThreads) staged_row_sums(const __grid_constant__ StagedArgs<A> args) {
  using C = Compute<A>;
  const Teams& teams = args.teams;
  const int columns = args.columns;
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

}  // namespace

bool try_staged_rows(const MatvecProblem& problem, const MatrixShape& matrix, const Queue& queue) {
  const int64_t packs = matrix.packs();
  // Short f64 rows are faster staged, unless they can pass L1 by (H100).
  const bool fits_packs =
      matrix.aligned() && packs >= kRowsPerTeam && (matrix.width < 8 || packs >= 16 || packs % 4 == 0);
  if (matrix.row_stride != matrix.columns || matrix.columns * matrix.width > kMaxRowBytes || fits_packs)
    return false;
  const auto columns = static_cast<int>(matrix.columns);
  const int row_bytes = columns * matrix.width;
  const int team = power_of_two(ceil_div(row_bytes * kStagedRows * kThreads, 3 * kStagedBytes / 2), 1, kWarp);
  const int batch = kStagedRows * kThreads / team;
  const int rows_per_block = batch * std::max(1, kStagedBytes / (batch * row_bytes));
  with_any_float(problem.a.type, [&]<class A>(std::type_identity<A>) {
    const int shared_bytes =
        staged_bytes(columns * kWidth<Compute<A>>) + staged_bytes(rows_per_block * row_bytes);
    launch(staged_row_sums<A>, {ceil_div<int64_t>(matrix.rows, rows_per_block), kThreads, shared_bytes}, queue,
           {static_cast<const A*>(problem.a.data), problem.x, problem.terms.inner_stride(MatvecProblem::kX),
            matrix.rows, columns, rows_per_block, Teams::of(kThreads, team, true),
            SumTarget<Compute<A>>(problem, nullptr, 0)});
  });
  return true;
}

}  // namespace eaves::cuda
