#pragma once

// The map kernel that takes lone elements, and so any layout. Arithmetic learns its types at run time.

#include "cuda/engine/map/op.cuh"

namespace eaves::cuda {

template <class Op, class Index>
struct ElementMap : MapArgs<Op> {
  Index count;
  Indexer<kArraysOf<Op>, kMaxAxes, Index> offsets;
};

/// A thread's elements lie a block's threads apart, so that a warp's lie side by side.
template <class Op, int Unroll, class Index>
__global__ void __launch_bounds__(kMapThreads)
    map_elements(const __grid_constant__ ElementMap<Op, Index> args) {
  using C = Op::C;
  const Index start = static_cast<Index>(block_index()) * (Unroll * kMapThreads) + thread_index();
  // Past the end a thread reads the last element, so that no branch parts its loads.
  std::array<Index, Unroll> indices;
#pragma unroll
  for (int u = 0; u < Unroll; ++u) indices[u] = std::min(start + u * kMapThreads, args.count - 1);
  auto at = args.offsets.each(indices);
#pragma unroll
  for (Index& offset : at[0]) offset = opaque(offset);
  admit_next_kernel();
  begin_kernel();
  Op op = args.op;
  op.prepare();
  if (op.idle() || start >= args.count) return;

  const auto each_result = [&](auto body) {
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
      if (start + u * kMapThreads < args.count) body(u);
    }
  };
  Values<C, Unroll> in[Op::kInputs];
  if constexpr (kMoves<Op>) {
#pragma unroll
    for (int u = 0; u < Unroll; ++u) in[0][u] = static_cast<const C*>(args.in[0].data)[at[u][1]];
    each_result([&](int u) { static_cast<C*>(args.out[0].data)[at[u][0]] = in[0][u]; });
  } else {
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
#pragma unroll
      for (C& value : in[i]) value = op.absent(i);
      if (args.in[i].data == nullptr) continue;
      switch_type<Op, 1>(Op::kOutputs + i, args.in[i].type, [&]<class T>(std::type_identity<T>) {
        const auto* from = static_cast<const T*>(args.in[i].data);
#pragma unroll
        for (int u = 0; u < Unroll; ++u)
          in[i][u] = widen_number<C>(load<T, 1>(from + at[u][Op::kOutputs + i]))[0];
      });
    }
    const auto out = evaluate(op, in);
#pragma unroll
    for (int i = 0; i < Op::kOutputs; ++i) {
      switch_float<C>(args.out[i].type, [&]<class T>(std::type_identity<T>) {
        each_result([&](int u) { store_value(static_cast<T*>(args.out[i].data) + at[u][i], out[i][u]); });
      });
    }
  }
}

template <int Unroll, class Index, class Op>
void launch_elements(const Op& op, const MapArrays& arrays, const MapPlan& plan, const Queue& queue) {
  launch(map_elements<Op, Unroll, Index>, plan.grid, queue,
         {{op, arrays},
          static_cast<Index>(arrays.axes.count()),
          Indexer<kArraysOf<Op>, kMaxAxes, Index>(axes_for<Op>(arrays))});
}

}  // namespace eaves::cuda
