#pragma once

// A contiguous array against a repeated row that is no whole number of packs, such as an odd bias. A
// thread's packs lie whole periods apart, so it gathers its pack of the row once.

#include "cuda/engine/map/packs.cuh"

namespace eaves::cuda {

template <class Op, class In>
struct PeriodicMap {
  Op op;
  const In* dense;
  In* out;
  int64_t count;
  bool row_is_first;
  /// In packs.
  Divisor step;
  Source<In> row;
};

template <class Op, class In>
__global__ void __launch_bounds__(kMapThreads) map_periodic(const __grid_constant__ PeriodicMap<Op, In> args) {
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
    return map_packs<In>(op, in)[0];
  };
  if (whole) {
#pragma unroll
    for (int u = 0; u < kPeriodicUnroll; ++u) store_global(args.out + start + u * step, result(packs[u]).word);
    return;
  }
#pragma unroll 1
  for (int64_t at = start; at < args.count; at += step) {
    const int valid = at_most(args.count - at, N);
    store_some(args.out + at, result(load_some(args.dense + at, 0, valid)), 0, valid);
  }
}

template <class T, class Op>
void launch_periodic(const Op& op, const MapArrays& arrays, const MapPlan& plan, const Queue& queue) {
  launch(map_periodic<Op, T>, plan.grid, queue,
         {op, static_cast<const T*>(arrays.in[1 - plan.row].data), static_cast<T*>(arrays.out[0].data),
          arrays.axes.count(), plan.row == 0, Divisor(plan.step),
          Source<T>(arrays.in[plan.row].data, axes_of(arrays.axes, MapArrays::kIn + plan.row))});
}

}  // namespace eaves::cuda
