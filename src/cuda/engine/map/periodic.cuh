#pragma once

// A contiguous array against a repeated row that is no whole number of packs, such as an odd bias. A
// thread's packs lie whole periods apart, so it gathers its pack of the row once.

#include <numeric>

#include "cuda/engine/map/map.cuh"

namespace eaves::cuda {

/// The packs that share one gather.
inline constexpr int kPeriodicUnroll = 8;  // H100

template <class Op>
struct PeriodicMap {
  Op op;
  const Op::In* dense;
  Op::Out* out;
  int64_t count;
  bool row_is_first;
  /// In packs.
  Divisor step;
  Source<typename Op::In> row;
};

template <class Op>
__global__ void __launch_bounds__(kMapThreads) map_periodic(const __grid_constant__ PeriodicMap<Op> args) {
  using In = Op::In;
  constexpr int N = kLanes<In>;
  const auto [batch, place] = args.step.divide(block_index() * kMapThreads + thread_index());
  const int64_t step = args.step.value() * N;
  const int64_t start = batch * kPeriodicUnroll * step + place * N;
  begin_kernel();
  Op op = args.op;
  op.prepare();
  if (op.idle() || start >= args.count) return;

  const bool whole = start + (kPeriodicUnroll - 1) * step + N <= args.count;
  Pack<In> packs[kPeriodicUnroll]{};
  if (whole) {
#pragma unroll
    for (int u = 0; u < kPeriodicUnroll; ++u) packs[u] = load(args.dense + start + u * step);
  }
  admit_next_kernel();
  const Pack<In> row = args.row.template gather<N>(place * N, 0, N);
  const auto result = [&](const Pack<In>& pack) {
    Pack<In> in[2] = {pack, row};
    if (args.row_is_first) {
      in[0] = row;
      in[1] = pack;
    }
    return op(in);
  };
  if (whole) {
#pragma unroll
    for (int u = 0; u < kPeriodicUnroll; ++u) store(args.out + start + u * step, result(packs[u]));
    return;
  }
#pragma unroll 1
  for (int64_t at = start; at < args.count; at += step) {
    const int valid = at_most(args.count - at, N);
    store_some(args.out + at, result(load_some(args.dense + at, 0, valid)), 0, valid);
  }
}

/// Takes map()'s arguments, and returns whether they suit this kernel.
template <class Op>
bool try_periodic(const Op& op, const std::array<const void*, 2>& in, void* out, const Axes<3>& axes,
                  const Queue& queue) {
  using In = Op::In;
  constexpr int N = kLanes<In>;
  if (axes.rank != 2 || axes.inner_size() % N == 0) return false;
  const int64_t period = axes.inner_size();
  const auto is_dense = [&](const void* data, int array) {
    return axes.stride[array][1] == 1 && axes.stride[array][0] == period && misalignment(data) == 0;
  };
  const int row = axes.stride[1][0] == 0 ? 0 : 1;
  if (axes.stride[row + 1][0] != 0 || !is_dense(in[1 - row], 2 - row) || !is_dense(out, 0)) return false;

  constexpr int kLinePacks = kLineBytes / kPackBytes;  // so that no two warps write to one line
  const int64_t step = round_up<int64_t>(kMapThreads, std::lcm<int64_t>(period, kLinePacks * N) / N);
  const int64_t batches = ceil_div(axes.count(), kPeriodicUnroll * step * N);
  // Small arrays need more threads than this kernel has, and its last batch is slow.
  if (batches < 4 || batches * step < int64_t{kMapThreads} * queue.info().multiprocessors) return false;
  launch(map_periodic<Op>, {ceil_div(batches * step, kMapThreads), kMapThreads}, queue,
         {op, static_cast<const In*>(in[1 - row]), static_cast<In*>(out), axes.count(), row == 0, Divisor(step),
          Source<In>(in[row], axes_of(axes, row + 1))});
  return true;
}

}  // namespace eaves::cuda
