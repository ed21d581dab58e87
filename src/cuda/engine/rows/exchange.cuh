#pragma once

// How the blocks that share a row give each other their segments' states. A cluster sends them to each block's
// shared memory. Before sm_90 there are no clusters: the blocks then belong to a cooperative grid, all of which
// runs at once, and meet in global memory.

#include "cuda/device/mailbox.cuh"
#include "cuda/engine/rows/op.cuh"

namespace eaves::cuda {

static_assert(sizeof(Mailbox) == kMailboxBytes);

EAVES_DEVICE Mailbox& mailbox(const RowLaunch& launch) {
  return *reinterpret_cast<Mailbox*>(dynamic_shared() + launch.states_offset - kMailboxBytes);
}

/// A cluster's blocks call this first, and cluster_wait() before they send anything.
EAVES_DEVICE void open_mailbox(const RowLaunch& launch) {
  if (thread_index() == 0) mailbox(launch).open();
  cluster_arrive();
}

template <class Op>
EAVES_DEVICE bool is_cooperative(const RowArgs<Op>& args) {
  return kArchitecture < kHopper && args.launch.driver == RowDriver::cooperative;
}

template <class Op>
EAVES_DEVICE Op::State* exchanged_states(const RowArgs<Op>& args, const RowPlace& place, int round) {
  return args.segment_states + (place.number() * Op::kReductions + round) * args.launch.segments;
}

/// Waits until all the cooperative blocks of this row have written their states.
template <class Op>
EAVES_DEVICE void await_states(const RowArgs<Op>& args) {
  const auto [group, slice] = args.launch.slice_count.divide(static_cast<int>(block_index()));
  cooperative_sync(args.arrivals + group * kArrivalsPitch, args.launch.grid.cluster);
}

}  // namespace eaves::cuda
