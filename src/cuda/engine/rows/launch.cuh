#pragma once

// The launches that each driver needs, of whichever kernel computes the rows.

#include "cuda/engine/rows/op.cuh"

namespace eaves::cuda {

template <class Op>
using RowKernel = void (*)(RowArgs<Op>);

inline constexpr int kJoinThreads = 128;

template <class State>
struct JoinArgs {
  const State* states;
  int64_t count;
  int group;
  /// Of one row, and of all.
  Divisor groups;
  int64_t all_groups;
  int lanes_log2;
  State* joined;
  int joined_stride;
};

/// A team joins each group of each row's states, just as it would in a block or cluster.
template <class State>
__global__ void __launch_bounds__(kJoinThreads) join_segments(const __grid_constant__ JoinArgs<State> args) {
  const int lanes = 1 << args.lanes_log2;
  const int member = thread_index() & (lanes - 1);
  const int64_t team = (block_index() * kJoinThreads + thread_index()) >> args.lanes_log2;
  const auto [row, group] = args.groups.divide(std::min(team, args.all_groups - 1));
  const int64_t first = group * args.group;
  admit_next_kernel();
  begin_kernel();
  const State* states = args.states + row * args.count + first;
  const State joined = lane_share(states, at_most(args.count - first, args.group), member, lanes).across(lanes);
  if (member == 0 && team < args.all_groups) args.joined[team * args.joined_stride] = joined;
}

/// The states that a split row leaves in each round: sum_rows joins those of a block's segments itself.
template <class Op>
int64_t split_states(const RowArgs<Op>& args) {
  return Op::kSummed != 0 ? args.launch.slices : args.launch.tree.segments;
}

/// Runs every round of a split row, and leaves `args` ready for the kernel that finishes it.
template <class Op>
void reduce_split_rows(RowKernel<Op> kernel, RowArgs<Op>& args, int64_t rows, const Queue& queue) {
  using State = Op::State;
  const int group = joined_at_once(queue.info());
  for (; args.known_rounds < Op::kReductions; ++args.known_rounds) {
    launch(kernel, args.launch.grid, queue, args);
    State* states = args.segment_states;
    int64_t count = split_states(args);
    while (count > 1) {
      const auto groups = ceil_div<int64_t>(count, group);
      State* joined =
          groups > 1 ? states + rows * count : const_cast<State*>(args.row_states) + args.known_rounds;
      const Grid grid{ceil_div<int64_t>(rows * groups * args.launch.tree.lanes, kJoinThreads), kJoinThreads};
      launch(join_segments<State>, grid, queue,
             {states, count, group, Divisor(groups), rows * groups, args.launch.lanes_log2, joined,
              groups > 1 ? 1 : Op::kReductions});
      states = joined;
      count = groups;
    }
  }
}

template <class Op>
void launch_rows(RowKernel<Op> kernel, RowArgs<Op>& args, int64_t rows, const Queue& queue) {
  using State = Op::State;
  const Grid& grid = args.launch.grid;
  if constexpr (Op::kReductions > 0) {
    if (args.launch.driver == RowDriver::cooperative) {
      const int64_t counters = grid.blocks / grid.cluster * kLineBytes;
      const Scratch scratch(queue, counters + rows * Op::kReductions * args.launch.segments * sizeof(State));
      scratch.clear(counters);
      args.arrivals = scratch.as<uint32_t>();
      args.segment_states = reinterpret_cast<State*>(scratch.as<std::byte>() + counters);
      return launch(kernel, grid, queue, args);
    }
    if (args.launch.driver == RowDriver::split) {
      // The levels of joins above the segments' states take under a 32nd as many again.
      const Scratch scratch(queue, rows * (Op::kReductions + split_states(args) * 33 / 32) * sizeof(State));
      args.row_states = scratch.as<State>();
      args.segment_states = scratch.as<State>() + rows * Op::kReductions;
      reduce_split_rows(kernel, args, rows, queue);
      if constexpr (Op::kWritten == 0) args.launch.finish_without_columns();
      return launch(kernel, grid, queue, args);
    }
  }
  launch(kernel, grid, queue, args);
}

}  // namespace eaves::cuda
