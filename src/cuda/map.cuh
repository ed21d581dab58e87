#pragma once

// The elementwise engine. An Op names its In and Out types and its number of inputs. On the device,
// prepare() reads its scalars, idle() tells whether there is nothing to do, and a call maps packs.

#include "cuda/device/source.cuh"

namespace eaves::cuda {

inline constexpr int kMapThreads = 256;

/// The base of an Op without scalars.
struct PlainOp {
  static EAVES_DEVICE void prepare() {}
  static EAVES_DEVICE bool idle() { return false; }
};

template <class Op>
inline constexpr int kMapLanes = std::min(kLanes<typename Op::In>, kLanes<typename Op::Out>);

template <class Op>
struct DenseMap {
  Op op;
  const Op::In* in[Op::kInputs];
  Op::Out* out;
  int64_t count;
};

/// Contiguous, aligned arrays.
template <class Op, int Unroll>
__global__ void __launch_bounds__(kMapThreads) map_dense(const __grid_constant__ DenseMap<Op> args) {
  using In = Op::In;
  constexpr int N = kMapLanes<Op>;
  constexpr int kStep = kMapThreads * N;
  const int64_t start = block_index() * (Unroll * kStep) + thread_index() * N;
  const int left = at_most(args.count - start, Unroll * kStep);
  begin_kernel();
  Op op = args.op;
  op.prepare();
  if (op.idle()) return;

  Pack<In, N> in[Unroll][Op::kInputs];
  if (left >= (Unroll - 1) * kStep + N) {
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
#pragma unroll
      for (int i = 0; i < Op::kInputs; ++i) in[u][i] = load<In, N>(args.in[i] + start + u * kStep);
    }
    admit_next_kernel();
#pragma unroll
    for (int u = 0; u < Unroll; ++u) store(args.out + start + u * kStep, op(in[u]));
    return;
  }
#pragma unroll 1
  for (int at = 0; at < left; at += kStep) {
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) in[0][i] = load_some<In, N>(args.in[i] + start + at, 0, left - at);
    store_some(args.out + start + at, op(in[0]), 0, left - at);
  }
}

template <class Op>
struct StridedMap {
  Op op;
  int64_t count;
  /// The first pack starts this many elements early, so that the output's packs are aligned.
  int lead;
  Source<typename Op::In> in[Op::kInputs];
  Sink<typename Op::Out> out;
};

/// Any strides and alignment. Each array is indexed by its own axes, so a broadcast row or an odd width
/// costs only the array that has it.
template <class Op, int Unroll>
__global__ void __launch_bounds__(kMapThreads) map_strided(const __grid_constant__ StridedMap<Op> args) {
  using In = Op::In;
  constexpr int N = kMapLanes<Op>;
  constexpr int kStep = kMapThreads * N;
  const int64_t start = block_index() * (Unroll * kStep) + thread_index() * N - args.lead;
  const int left = at_most(args.count - start, Unroll * kStep);
  begin_kernel();
  Op op = args.op;
  op.prepare();
  if (op.idle()) return;

  Window<In, N> windows[Unroll][Op::kInputs];
  bool direct[Unroll][Op::kInputs];
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    const bool whole = (u > 0 || start >= 0) && left >= u * kStep + N;
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i)
      direct[u][i] = whole && args.in[i].try_read(start + u * kStep, windows[u][i]);
  }
  admit_next_kernel();
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    const int64_t index = start + u * kStep;
    const int first = u == 0 && start < 0 ? args.lead : 0;
    const int last = std::min(int{N}, left - u * kStep);
    if (last <= 0) return;
    Pack<In, N> in[Op::kInputs];
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      in[i] = N == 1 || direct[u][i] ? windows[u][i].pack() : args.in[i].template gather<N>(index, first, last);
    }
    args.out.write(index, op(in), first, last);
  }
}

/// Array 0 of `axes` is the output, and the inputs follow.
template <class Op, int Arrays>
void map(const Op& op, const std::array<const void*, Op::kInputs>& in, void* out, const Axes<Arrays>& axes,
         const Queue& queue) {
  using In = Op::In;
  using Out = Op::Out;
  constexpr int N = kMapLanes<Op>;
  constexpr int kUnroll = 2;
  constexpr int kBlockElements = kMapThreads * N * kUnroll;
  const int64_t count = axes.count();
  const int out_misalignment = misalignment(out, N * kWidth<Out>);

  bool dense = axes.rank == 1 && axes.stride[0][0] == 1 && out_misalignment == 0;
  for (int i = 0; i < Op::kInputs; ++i) {
    dense = dense && axes.stride[i + 1][0] == 1 && misalignment(in[i], N * kWidth<In>) == 0;
  }
  if (dense) {
    DenseMap<Op> args{op, {}, static_cast<Out*>(out), count};
    for (int i = 0; i < Op::kInputs; ++i) args.in[i] = static_cast<const In*>(in[i]);
    return launch(map_dense<Op, kUnroll>, {ceil_div(count, kBlockElements), kMapThreads}, queue, args);
  }
  const Axes<1> out_axes = axes_of(axes, 0);
  StridedMap<Op> args{op,
                      count,
                      out_axes.rank == 1 ? out_misalignment / kWidth<Out> : 0,
                      {},
                      {static_cast<Out*>(out), FlatOrder(out_axes)}};
  for (int i = 0; i < Op::kInputs; ++i) args.in[i] = Source<In>(in[i], axes_of(axes, i + 1));
  launch(map_strided<Op, kUnroll>, {ceil_div(count + args.lead, kBlockElements), kMapThreads}, queue, args);
}

}  // namespace eaves::cuda
