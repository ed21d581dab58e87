#pragma once

// Before sm_90 there are no clusters. The blocks that share a row then belong to a cooperative grid, all of
// which runs at once, and exchange their segments' states through global memory.

#include "cuda/engine/rows/op.cuh"

namespace eaves::cuda {

template <class Op>
EAVES_DEVICE bool is_cooperative(const RowArgs<Op>& args) {
  return kArchitecture < kHopper && Op::kSummed == 0 && args.launch.driver == RowDriver::cooperative;
}

template <class Op>
EAVES_DEVICE Op::State* exchanged_states(const RowArgs<Op>& args, const RowPlace& place, int round) {
  return args.segment_states + (place.number() * Op::kReductions + round) * args.launch.segments;
}

/// Waits until all the blocks of this row have written their states.
template <class Op>
EAVES_DEVICE void await_states(const RowArgs<Op>& args) {
  const auto [group, slice] = args.launch.slice_count.divide(static_cast<int>(block_index()));
  cooperative_sync(args.arrivals + group * kArrivalsPitch, args.launch.grid.cluster);
}

}  // namespace eaves::cuda
