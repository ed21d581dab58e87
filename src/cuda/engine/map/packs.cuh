#pragma once

// The map kernels that are compiled for their types, and move packs between memory and registers.

#include "cuda/device/lookahead.cuh"
#include "cuda/device/source.cuh"
#include "cuda/engine/map/op.cuh"

namespace eaves::cuda {

template <class Op>
struct DenseMap : MapArgs<Op> {
  int64_t count;
};

/// One pack a thread is fastest on an H100, at every size.
template <class Op, class In, class Out>
__global__ void __launch_bounds__(kMapThreads) map_dense(const __grid_constant__ DenseMap<Op> args) {
  constexpr int N = std::min(kLanes<In>, kLanes<Out>);
  const int64_t start = (block_index() * kMapThreads + thread_index()) * N;
  const int left = at_most(args.count - start, N);
  admit_next_kernel();
  begin_kernel();
  Op op = args.op;
  op.prepare();
  if (op.idle() || left == 0) return;

  const auto map = [&](auto whole) {
    Pack<In, N> in[Op::kInputs];
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      const In* from = static_cast<const In*>(args.in[i].data) + start;
      in[i] = whole.value ? load<In, N>(from) : load_some<In, N>(from, 0, left);
    }
    const auto out = map_packs<Out>(op, in);
#pragma unroll
    for (int i = 0; i < Op::kOutputs; ++i) {
      Out* to = static_cast<Out*>(args.out[i].data) + start;
      whole.value ? store(to, out[i]) : store_some(to, out[i], 0, left);
    }
  };
  left == N ? map(std::true_type{}) : map(std::false_type{});
}

template <class Op>
struct AlignedMap : MapArgs<Op> {
  int packs;
  int block_packs;
  SmallIndexer<kArraysOf<Op>> offsets;
};

/// Runs of whole, aligned packs, such as the rows of a matrix with a bias, or with a broadcast column.
template <class Op, class T>
__global__ void __launch_bounds__(kMapThreads) map_aligned(const __grid_constant__ AlignedMap<Op> args) {
  const int first = static_cast<int>(block_index()) * args.block_packs;
  const int start = first + thread_index();
  const int end = std::min(first + args.block_packs, args.packs);
  const auto is_column = [&](int i) {
    return kLanes<T> > 1 && args.offsets.axis[0].stride[Op::kOutputs + i] == 0;
  };
  admit_next_kernel();
  begin_kernel();
  Op op = args.op;
  op.prepare();
  if (op.idle()) return;

  Pack<T> in[kMapUnroll][Op::kInputs];
  Offsets<kArraysOf<Op>> at[kMapUnroll];
#pragma unroll
  for (int u = 0; u < kMapUnroll; ++u) {
    if (start + u * kMapThreads >= end) break;
    at[u] = args.offsets(start + u * kMapThreads);
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      const T* from = static_cast<const T*>(args.in[i].data) + at[u][Op::kOutputs + i];
      in[u][i] = is_column(i) ? load_some(from, 0, 1) : load(from);
    }
  }
#pragma unroll
  for (int u = 0; u < kMapUnroll; ++u) {
    if (start + u * kMapThreads >= end) break;
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      if (!is_column(i)) continue;
#pragma unroll
      for (int lane = 1; lane < kLanes<T>; ++lane) in[u][i].insert(lane, in[u][i].bits(0));
    }
    const auto out = map_packs<T>(op, in[u]);
#pragma unroll
    for (int i = 0; i < Op::kOutputs; ++i) store(static_cast<T*>(args.out[i].data) + at[u][i], out[i]);
  }
}

template <class Op, class T>
struct StridedMap {
  Op op;
  int64_t count;
  int lead;
  /// In elements; zero where the inputs keep enough loads in flight by themselves.
  int64_t ahead;
  Source<T> in[Op::kInputs];
  Sink<T> out[Op::kOutputs];
};

/// Any strides and alignment. Each array is indexed by its own axes, so a broadcast row or an odd width
/// costs only the array that has it. Without a number of blocks, which is what 0 means, ptxas may spill to fit
/// more.
template <class Op, class T>
__global__ void __launch_bounds__(kMapThreads, Op::kOutputs > 1          ? 2
                                               : kArchitecture > kHopper ? 3
                                                                         : 0)
    map_strided(const __grid_constant__ StridedMap<Op, T> args) {
  constexpr int N = kLanes<T>;
  constexpr int kStep = kMapThreads * N;
  const int64_t start = block_index() * (kMapUnroll * kStep) + thread_index() * N - args.lead;
  const int left = at_most(args.count - start, kMapUnroll * kStep);
  begin_kernel();
  Op op = args.op;
  op.prepare();
  if (op.idle()) return;

  if (thread_index() == 0 && args.ahead > 0) {
#pragma unroll
    for (const Source<T>& in : args.in) {
      if (in.order.contiguous())
        prefetch_span(in.data + start + args.ahead,
                      at_most(args.count - start - args.ahead, kMapUnroll * kStep));
    }
  }
  Window<T> windows[kMapUnroll][Op::kInputs];
  bool direct[kMapUnroll][Op::kInputs];
#pragma unroll
  for (int u = 0; u < kMapUnroll; ++u) {
    const bool whole = (u > 0 || start >= 0) && left >= u * kStep + N;
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i)
      direct[u][i] = whole && args.in[i].try_read(start + u * kStep, windows[u][i]);
  }
  admit_next_kernel();
#pragma unroll
  for (int u = 0; u < kMapUnroll; ++u) {
    const int64_t index = start + u * kStep;
    const int first = u == 0 && start < 0 ? args.lead : 0;
    const int last = std::min(int{N}, left - u * kStep);
    if (last <= 0) return;
    Pack<T> in[Op::kInputs];
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      in[i] = N == 1 || direct[u][i] ? windows[u][i].pack() : args.in[i].template gather<N>(index, first, last);
    }
    const auto out = map_packs<T>(op, in);
#pragma unroll
    for (int i = 0; i < Op::kOutputs; ++i) args.out[i].write(index, out[i], first, last);
  }
}

template <class T, class Op>
void launch_aligned(const Op& op, const MapArrays& arrays, const MapPlan& plan, const Queue& queue) {
  auto packs = axes_for<Op>(arrays);
  packs.size[packs.rank - 1] /= kLanes<T>;
  for (auto& strides : packs.stride) strides[packs.rank - 1] *= kLanes<T>;
  launch(map_aligned<Op, T>, plan.grid, queue,
         {{op, arrays},
          static_cast<int>(packs.count()),
          plan.turns * kMapThreads,
          SmallIndexer<kArraysOf<Op>>(packs)});
}

template <class T, class Op>
void launch_strided(const Op& op, const MapArrays& arrays, const MapPlan& plan, const Queue& queue) {
  constexpr int kBlockElements = kMapThreads * kLanes<T> * kMapUnroll;
  StridedMap<Op, T> args{op, arrays.axes.count(), plan.lead, 0, {}, {}};
  for (int i = 0; i < Op::kInputs; ++i)
    args.in[i] = Source<T>(arrays.in[i].data, axes_of(arrays.axes, MapArrays::kIn + i));
  for (int i = 0; i < Op::kOutputs; ++i)
    args.out[i] = {static_cast<T*>(arrays.out[i].data), FlatOrder(axes_of(arrays.axes, MapArrays::kOut + i))};
  if (std::ranges::count_if(args.in, [](const Source<T>& source) { return source.order.contiguous(); }) == 1) {
    args.ahead = lookahead(kBlockElements * kWidth<T>) * kBlockElements;
  }
  launch(map_strided<Op, T>, plan.grid, queue, args);
}

}  // namespace eaves::cuda
