#pragma once

// Sums something along each row and then writes the row, reading it twice. It takes the layouts and
// lengths that softmax_backward and rms_norm cannot hold in packs.

#include "cuda/engine/reduce/reduce.cuh"

namespace eaves::cuda {

inline constexpr int kTwoPassThreads = 1024;

template <class Op>
struct TwoPassArgs {
  Op op;
  int64_t columns;
  int64_t column_stride[3];
  int64_t row_count;
  Teams teams;
  Indexer<3> rows;
};

template <class Op>
__global__ void __launch_bounds__(kTwoPassThreads) two_pass(const __grid_constant__ TwoPassArgs<Op> args) {
  using C = Op::C;
  __shared__ C shared[kTwoPassThreads];
  const int64_t row = block_index() * args.teams.count() + args.teams.team();
  const int64_t columns = row < args.row_count ? args.columns : 0;
  const Offsets<3> start = args.rows(row);
  const auto at = [&](int64_t column) {
    return Offsets<3>{start[0] + column * args.column_stride[0], start[1] + column * args.column_stride[1],
                      start[2] + column * args.column_stride[2]};
  };
  begin_kernel();
  C sum = 0;
  const int64_t block = int64_t{args.teams.size()} * 256;  // keeps each chain of additions short
#pragma unroll 1
  for (int64_t first = args.teams.member(); first < columns; first += block) {
    C part = 0;
#pragma unroll 4
    for (int64_t column = first; column < std::min(columns, first + block); column += args.teams.size())
      part += args.op.term(at(column));
    sum += part;
  }
  sum = args.op.finish(args.teams.reduce(sum, Plus{}, shared));
#pragma unroll 2
  for (int64_t column = args.teams.member(); column < columns; column += args.teams.size())
    args.op.write(at(column), column, sum);
}

/// Array 1 of `rows` decides how threads are laid over the data.
template <class Op>
void run_two_pass(const Op& op, int64_t columns, const int64_t (&stride)[3], const Axes<3>& rows,
                  const Queue& queue) {
  const bool along_columns = rows.count() == 1 || std::abs(stride[1]) <= std::abs(rows.inner_stride(1));
  const int abreast = along_columns ? 1 : power_of_two(rows.inner_size(), 1, kWarp);
  const int team = power_of_two(ceil_div<int64_t>(columns, 8), 1, queue.info().max_threads / abreast);
  const int threads = std::max(team * abreast, 4 * kWarp);
  launch(two_pass<Op>, {ceil_div<int64_t>(rows.count(), threads / team), threads}, queue,
         {op,
          columns,
          {stride[0], stride[1], stride[2]},
          rows.count(),
          Teams::of(threads, team, along_columns),
          Indexer(rows)});
}

}  // namespace eaves::cuda
