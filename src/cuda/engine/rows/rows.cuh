#pragma once

// The row engine: run_rows() plans a job, and launches the kernels for it. op.cuh says what an operation gives
// it.

#include "cuda/engine/rows/held.cuh"
#include "cuda/engine/rows/partial_sums.h"
#include "cuda/engine/rows/staged.cuh"
#include "cuda/engine/rows/summing.cuh"

namespace eaves::cuda {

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

/// Runs every round of a split row, and leaves `args` ready for the kernel that finishes it.
template <class Op>
void reduce_split_rows(RowArgs<Op>& args, int64_t rows, const Queue& queue) {
  using State = Op::State;
  const int group = joined_at_once(queue.info());
  for (; args.known_rounds < Op::kReductions; ++args.known_rounds) {
    launch(stage_rows<Op>, args.launch.grid, queue, args);
    State* states = args.segment_states;
    int64_t count = args.launch.tree.segments;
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
void launch_rows(RowArgs<Op>& args, int64_t rows, const Queue& queue) {
  using State = Op::State;
  const Grid& grid = args.launch.grid;
  auto* kernel = stage_rows<Op>;
  if constexpr (std::is_same_v<typename Op::C, float> && Op::kSummed == 0) {
    if (args.launch.held) {
      const DType type = args.launch.operands[0].type;
      const auto holder = [&]<class T>(std::type_identity<T>) {
        return args.launch.light ? hold_rows<Op, T, (Op::kHeldBytes > 0)> : hold_rows<Op, T, false>;
      };
      if constexpr (Op::kHoldsF32) {
        kernel = with_type<f16, bf16, float>(type, holder);
      } else {
        kernel = with_type<f16, bf16>(type, holder);
      }
    }
  }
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
      const Scratch scratch(queue,
                            rows * (Op::kReductions + args.launch.tree.segments * 33 / 32) * sizeof(State));
      args.row_states = scratch.as<State>();
      args.segment_states = scratch.as<State>() + rows * Op::kReductions;
      reduce_split_rows(args, rows, queue);
      if constexpr (Op::kWritten == 0) args.launch.finish_without_columns();
      return launch(kernel, grid, queue, args);
    }
  }
  launch(kernel, grid, queue, args);
}

template <class Op>
void run_rows(const Op& op, const RowJob& job, const Queue& queue) {
  using C = Op::C;
  const RowTraits traits{.compute_width = kWidth<C>,
                         .reductions = Op::kReductions,
                         .state_bytes = kWidth<typename Op::State>,
                         .run_bytes = Op::kRunBytes,
                         .read = Op::kRead,
                         .written = Op::kWritten,
                         .summed = Op::kSummed,
                         .shared = Op::kShared,
                         .short_rows = Op::kShortRows,
                         .held_bytes = Op::kHeldBytes,
                         .holds_f32 = Op::kHoldsF32,
                         .least_fill = Op::kLeastFill};
  if constexpr (Op::kSummed != 0 && std::is_same_v<C, float>) {
    if (const auto summing = plan_summing(job, traits, queue.info()))
      return run_summing(op, job, *summing, queue);
  }
  const RowPlan plan = plan_rows(job, traits, queue.info());
  RowArgs<Op> args{op, 0, nullptr, nullptr, nullptr, RowLaunch(job, plan)};
  const PartialSums sums(job, plan, dtype_of<C>, args.launch.data, queue);
  launch_rows(args, job.rows.count(), queue);
  sums.join();
}

}  // namespace eaves::cuda
