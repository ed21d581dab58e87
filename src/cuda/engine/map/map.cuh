#pragma once

// The elementwise engine: an Op (see op.cuh) over any inputs and outputs, on the path that plan.h names.

#include "cuda/engine/map/packs.cuh"
#include "cuda/engine/map/periodic.cuh"
#include "cuda/engine/map/tiled.cuh"

namespace eaves::cuda {

template <class Op>
struct ElementMap : MapArgs<Op> {
  int64_t count;
  Indexer<kArraysOf<Op>> offsets;
};

template <class Op>
__global__ void __launch_bounds__(kMapThreads) map_elements(const __grid_constant__ ElementMap<Op> args) {
  using C = Op::C;
  const int64_t index = block_index() * kMapThreads + thread_index();
  Offsets<kArraysOf<Op>> at = args.offsets(index);
#pragma unroll
  for (int64_t& offset : at) offset = opaque(offset);
  admit_next_kernel();
  begin_kernel();
  Op op = args.op;
  op.prepare();
  if (op.idle() || index >= args.count) return;

  if constexpr (kMoves<Op>) {
    static_cast<C*>(args.out[0].data)[at[0]] = static_cast<const C*>(args.in[0].data)[at[1]];
  } else {
    Values<C, 1> in[Op::kInputs];
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      in[i] = {op.absent(i)};
      if (args.in[i].data == nullptr) continue;
      switch_type<Op, 1>(Op::kOutputs + i, args.in[i].type, [&]<class T>(std::type_identity<T>) {
        in[i] = widen_number<C>(load<T, 1>(static_cast<const T*>(args.in[i].data) + at[Op::kOutputs + i]));
      });
    }
    const auto out = evaluate(op, in);
#pragma unroll
    for (int i = 0; i < Op::kOutputs; ++i) store_as(args.out[i], at[i], out[i][0]);
  }
}

/// Launches the path `elements` or `tiled`, whose kernels serve all the types that an Op's compute type holds.
template <class Op>
void launch_untyped(const Op& op, const MapArrays& arrays, const MapPlan& plan, const Queue& queue) {
  if constexpr (!kMoves<Op>) {
    if (plan.tiles) return launch_tiled(op, arrays, *plan.tiles, queue);
  }
  launch(map_elements<Op>, plan.grid, queue,
         {{op, arrays}, arrays.axes.count(), Indexer(axes_for<Op>(arrays))});
}

template <class In, class Out, class Op>
void launch_dense(const Op& op, const MapArrays& arrays, const MapPlan& plan, const Queue& queue) {
  launch(map_dense<Op, In, Out>, plan.grid, queue, {{op, arrays}, arrays.axes.count()});
}

/// Launches a plan for arrays that all have the type T.
template <class T, MapKernels Kernels, class Op>
void launch_map(const Op& op, const MapArrays& arrays, const MapPlan& plan, const Queue& queue) {
  if (plan.path == MapPath::dense) return launch_dense<T, T>(op, arrays, plan, queue);
  if constexpr (Kernels != MapKernels::dense) {
    if (plan.path == MapPath::aligned) return launch_aligned<T, kLanes<T>, kMapUnroll>(op, arrays, plan, queue);
    if (plan.path == MapPath::strided) return launch_strided<T>(op, arrays, plan, queue);
    if constexpr (kLanes<T> > 1) {
      if (plan.path == MapPath::scattered)
        return launch_aligned<T, 1, kScatteredUnroll>(op, arrays, plan, queue);
    }
    if constexpr (Op::kInputs == 2 && Op::kOutputs == 1) {
      if (plan.path == MapPath::periodic) return launch_periodic<T>(op, arrays, plan, queue);
    }
  }
  launch_untyped(op, arrays, plan, queue);
}

/// Runs an Op on arrays that all have the float type T. Only the usual types get every kernel.
template <class T, class Op>
void map(const Op& op, const MapArrays& arrays, const Queue& queue) {
  constexpr MapKernels kKernels = kWidth<T> == 2 || kWidth<T> == 4 ? MapKernels::packs : MapKernels::dense;
  launch_map<T, kKernels>(op, arrays, plan_map(arrays, kKernels, queue.info()), queue);
}

}  // namespace eaves::cuda
