#pragma once

// The elementwise engine. An Op names its In and Out types and its number of inputs. On the device,
// prepare() reads its scalars, idle() tells whether there is nothing to do, and a call maps packs.

#include "cuda/device/lookahead.cuh"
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

/// Contiguous, aligned arrays. One pack a thread is fastest on an H100, at every size.
template <class Op>
__global__ void __launch_bounds__(kMapThreads) map_dense(const __grid_constant__ DenseMap<Op> args) {
  using In = Op::In;
  constexpr int N = kMapLanes<Op>;
  const int64_t start = (block_index() * kMapThreads + thread_index()) * N;
  const int left = at_most(args.count - start, N);
  begin_kernel();
  admit_next_kernel();
  Op op = args.op;
  op.prepare();
  if (op.idle() || left == 0) return;

  Pack<In, N> in[Op::kInputs];
  if (left == N) {
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) in[i] = load<In, N>(args.in[i] + start);
    return store(args.out + start, op(in));
  }
#pragma unroll
  for (int i = 0; i < Op::kInputs; ++i) in[i] = load_some<In, N>(args.in[i] + start, 0, left);
  store_some(args.out + start, op(in), 0, left);
}

template <class Op, int Arrays>
struct AlignedMap {
  Op op;
  const Op::In* in[Op::kInputs];
  Op::Out* out;
  int packs;
  SmallIndexer<Arrays> offsets;
};

/// Runs of whole, aligned packs, such as the rows of a matrix and a bias.
template <class Op, int Arrays, int Unroll>
__global__ void __launch_bounds__(kMapThreads)
    map_aligned(const __grid_constant__ AlignedMap<Op, Arrays> args) {
  using In = Op::In;
  constexpr int N = kMapLanes<Op>;
  const int start = static_cast<int>(block_index()) * (Unroll * kMapThreads) + thread_index();
  begin_kernel();
  Op op = args.op;
  op.prepare();
  if (op.idle()) return;

  Pack<In, N> in[Unroll][Op::kInputs];
  int64_t out[Unroll];
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    if (start + u * kMapThreads >= args.packs) break;
    const Offsets<Arrays> at = args.offsets(start + u * kMapThreads);
    out[u] = at[0];
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) in[u][i] = load<In, N>(args.in[i] + at[i + 1]);
  }
  admit_next_kernel();
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    if (start + u * kMapThreads < args.packs) store(args.out + out[u], op(in[u]));
  }
}

template <class Op>
struct StridedMap {
  Op op;
  int64_t count;
  /// The first pack starts this many elements early, so that the output's packs are aligned.
  int lead;
  /// In elements; zero where the inputs keep enough loads in flight by themselves.
  int64_t ahead;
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

  if (thread_index() == 0 && args.ahead > 0) {
#pragma unroll
    for (const Source<In>& in : args.in) {
      if (in.order.contiguous())
        prefetch_span(in.data + start + args.ahead, at_most(args.count - start - args.ahead, Unroll * kStep));
    }
  }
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

  Axes<Arrays> packs = axes;
  packs.size[axes.rank - 1] /= N;
  const auto in_packs = [&](const void* data, int width, int array) {
    packs.stride[array][axes.rank - 1] = N;
    return axes.inner_stride(array) == 1 && starts_aligned(data, width, packs, array, N);
  };
  bool aligned = in_packs(out, kWidth<Out>, 0);
  for (int i = 0; i < Op::kInputs; ++i) aligned = aligned && in_packs(in[i], kWidth<In>, i + 1);
  if (aligned && axes.rank == 1) {
    DenseMap<Op> args{op, {}, static_cast<Out*>(out), count};
    for (int i = 0; i < Op::kInputs; ++i) args.in[i] = static_cast<const In*>(in[i]);
    return launch(map_dense<Op>, {ceil_div(count, kMapThreads * N), kMapThreads}, queue, args);
  }
  // Conversions are many and seldom strided, so they go without this kernel.
  if constexpr (std::is_same_v<In, Out>) {
    if (aligned && axes.inner_size() % N == 0 &&
        count / N <= std::numeric_limits<int>::max() - kBlockElements) {
      AlignedMap<Op, Arrays> args{
          op, {}, static_cast<Out*>(out), static_cast<int>(count / N), SmallIndexer<Arrays>(packs)};
      for (int i = 0; i < Op::kInputs; ++i) args.in[i] = static_cast<const In*>(in[i]);
      return launch(map_aligned<Op, Arrays, kUnroll>, {ceil_div(count, kBlockElements), kMapThreads}, queue,
                    args);
    }
  }
  const Axes<1> out_axes = axes_of(axes, 0);
  StridedMap<Op> args{op, count, out_axes.rank == 1 ? out_misalignment / kWidth<Out> : 0,
                      0,  {},    {static_cast<Out*>(out), FlatOrder(out_axes)}};
  for (int i = 0; i < Op::kInputs; ++i) args.in[i] = Source<In>(in[i], axes_of(axes, i + 1));
  if (std::ranges::count_if(args.in, [](const Source<In>& source) { return source.order.contiguous(); }) == 1) {
    args.ahead = lookahead(kBlockElements * kWidth<In>) * kBlockElements;
  }
  launch(map_strided<Op, kUnroll>, {ceil_div(count + args.lead, kBlockElements), kMapThreads}, queue, args);
}

}  // namespace eaves::cuda
