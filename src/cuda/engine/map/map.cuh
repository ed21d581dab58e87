#pragma once

// The elementwise engine: an Op (see op.cuh) over any inputs and outputs, on the path that plan.h names.

#include "cuda/engine/map/elements.cuh"
#include "cuda/engine/map/packs.cuh"
#include "cuda/engine/map/periodic.cuh"
#include "cuda/engine/map/tiled.cuh"

namespace eaves::cuda {

/// Launches a path whose kernel serves all the types that an Op's compute type holds.
template <class Op>
void launch_untyped(const Op& op, const MapArrays& arrays, const MapPlan& plan, const Queue& queue) {
  if constexpr (!kMoves<Op>) {
    if (plan.tiles) return launch_tiled(op, arrays, *plan.tiles, queue);
  }
  if constexpr (kLanes<typename Op::C> > 1) {
    if (plan.path == MapPath::scattered) return launch_elements<kScatteredUnroll, int>(op, arrays, plan, queue);
  }
  launch_elements<1, int64_t>(op, arrays, plan, queue);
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
    if (plan.path == MapPath::aligned) return launch_aligned<T>(op, arrays, plan, queue);
    if (plan.path == MapPath::strided) return launch_strided<T>(op, arrays, plan, queue);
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
