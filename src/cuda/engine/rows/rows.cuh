#pragma once

// The row engine. An operation derives from RowOp and gives it arithmetic:
//
//   kRead, kWritten                   a bit for each operand that it reads, and that it writes
//   kSummed                           and for each that is one row, the sum of what write() accumulates in it
//   State                             what is reduced: see engine/reduce/states.cuh
//   Row                               what is known of a row: begin() starts it, and conclude() adds to it
//   read(chunk)                       a few columns, in whatever form the next two steps want them
//   measure(chunk, values, row, round, state)    adds them to a State, in each of kReductions rounds
//   conclude(state, row, place, round)    takes the whole row's State, and may write a result for the row
//   write(chunk, values, row)         writes the chunk's columns
//
// read() is called again for each step, from shared memory, so it must have no effects.

#include <limits>

#include "cuda/engine/reduce/states.cuh"
#include "cuda/engine/rows/chunk.cuh"
#include "cuda/engine/rows/movers.cuh"
#include "cuda/engine/rows/partial_sums.h"

namespace eaves::cuda {

/// Finds a row in the arrays that have one element for each row.
struct RowPlace {
  const RowLaunch& launch;
  /// Within the tile.
  int row;
  /// Whether this thread is the one to write the row's results.
  bool leads;

  [[nodiscard]] EAVES_DEVICE int64_t number() const { return Tile::of_block().place.first_row + row; }
  [[nodiscard]] EAVES_DEVICE int64_t offset(int array) const { return launch.rows.offset(number(), array); }
};

template <class Compute>
struct RowOp {
  using C = Compute;
  using State = SumState<C>;
  static constexpr int kReductions = 1;
  static constexpr unsigned kSummed = 0;
  /// How much of a segment a lane takes. Longer runs cost fewer instructions, and shorter ones give a row more
  /// threads.
  static constexpr int kRunBytes = 128;

  /// How many of a row's first columns count, where the job is ragged.
  static EAVES_DEVICE int64_t visible(const RowPlace& /*place*/) { return std::numeric_limits<int64_t>::max(); }
};

template <class Op>
inline constexpr int kOperandsOf = std::bit_width(Op::kRead | Op::kWritten | Op::kSummed);

template <class Op>
struct RowArgs {
  Op op;
  /// The split driver runs a kernel for each round, and one to finish. This many rounds are already known.
  int known_rounds;
  /// Its states: of each segment in this round, and of each row in each known round.
  Op::State* segment_states;
  const Op::State* row_states;
  RowLaunch launch;
};

/// One thread's share of the arithmetic on a tile.
template <class Op, class Form>
class TileWork {
  using C = Op::C;
  using State = Op::State;
  static constexpr int kOperands = kOperandsOf<Op>;
  static constexpr int kChunk = kChunkBytes / kWidth<C>;

 public:
  EAVES_DEVICE explicit TileWork(const RowArgs<Op>& args) : args_(args), op_(args.op), launch_(args.launch) {}

  template <int K>
  EAVES_DEVICE void by_threads() {
    const Tile::Place tile = Tile::of_block().place;
    locate(thread_index());
#pragma unroll 1
    for (int r = thread_index(); r < tile.rows; r += block_threads(), next_turn()) {
      const RowPlace place{launch_, r, true};
      const Chunk<C, K, Form, false> chunk(launch_, rows_, 0, tile.columns,
                                           launch_.ragged ? Tile::visible()[r] : tile.columns);
      auto row = op_.begin(place);
      auto values = op_.read(chunk);
      if constexpr (Op::kReductions > 0) {
#pragma unroll
        for (int round = 0; round < Op::kReductions; ++round) {
          State state;
          op_.measure(chunk, values, row, round, state);
          op_.conclude(state, row, place, round);
        }
      }
      if constexpr (Op::kWritten != 0) op_.write(chunk, values, row);
    }
  }

  /// Threads with no row go through the same steps with no columns, since all must meet at each barrier.
  EAVES_DEVICE void by_teams() {
    const Tile::Place tile = Tile::of_block().place;
    const auto [first_row, team] = launch_.teams_of_a_row.divide(thread_index() >> launch_.lanes_log2);
    team_ = team;
    first_column_ = team * launch_.segment_columns + member() * launch_.lane_step;
    locate(first_row);
    // Every loop is bounded by the launch's own numbers, so that its counter stays out of the threads'
    // registers.
    int turn = 0;
#pragma unroll 1
    do {
      const bool exists = turn + first_row < tile.rows;
      columns_ = exists ? tile.columns : 0;
      visible_ = exists && launch_.ragged ? Tile::visible()[turn + first_row] : columns_;
      compute_row({launch_, exists ? turn + first_row : 0, exists && first_column_ == 0 && tile.slice == 0});
      next_turn();
    } while ((turn += launch_.rows_at_once) < launch_.tile_rows);
  }

 private:
  [[nodiscard]] EAVES_DEVICE int member() const { return thread_index() & (launch_.tree.lanes - 1); }

  EAVES_DEVICE void compute_row(const RowPlace& place) {
    auto row = op_.begin(place);
    if constexpr (Op::kReductions > 0) {
#pragma unroll
      for (int round = 0; round < Op::kReductions; ++round) {
        State state;
        if (round < args_.known_rounds) {
          state = args_.row_states[place.number() * Op::kReductions + round];
        } else {
          each_segment([&](int earlier) {
            State own;
            each_chunk(earlier,
                       [&](const auto& chunk) { op_.measure(chunk, op_.read(chunk), row, round, own); });
            own = own.across(launch_.tree.lanes);
            // A team that has the whole row leaves each state where lane_share() would load it.
            if (launch_.driver != RowDriver::warp) return publish(own, round, place, earlier + team_);
            if (launch_.slice_segments == 1 || member() == earlier) state = own;
          });
          if (launch_.driver != RowDriver::warp) {
            if (args_.row_states != nullptr) return;
            state = gathered(round, place);
          }
          if (launch_.segments > 1) state = state.across(launch_.tree.lanes);
        }
        op_.conclude(state, row, place, round);
      }
    }
    if constexpr (Op::kWritten != 0) {
      each_segment([&](int earlier) {
        each_chunk(earlier, [&](const auto& chunk) {
          auto values = op_.read(chunk);
          op_.write(chunk, values, row);
        });
      });
    }
  }

  /// The teams of a row take its segments in turn. The body is told how many came before this turn.
  template <class Body>
  EAVES_DEVICE void each_segment(Body body) const {
    int earlier = 0;
#pragma unroll 1
    do {
      body(earlier);
    } while ((earlier += launch_.row_teams) < launch_.slice_segments);
  }

  /// Walks this lane's run of a segment.
  template <class Body>
  EAVES_DEVICE void each_chunk(int earlier, Body body) const {
    int first = first_column_ + earlier * launch_.segment_columns;
    int count = launch_.run_below(columns_ - first);
    int visible = launch_.ragged ? launch_.run_below(visible_ - first) : count;
#pragma unroll 1
    for (; count >= (Form::kKnown ? kChunk : 1); count -= kChunk, visible -= kChunk) {
      body(Chunk<C, kChunk, Form, Form::kKnown>(launch_, rows_, first, std::min(count, int{kChunk}), visible));
      first += kChunk / kQuad * launch_.quad_step;
    }
    if constexpr (Form::kKnown) {
      if (count > 0) body(Chunk<C, kChunk, Form, false>(launch_, rows_, first, count, visible));
    }
  }

  EAVES_DEVICE void locate(int row) {
#pragma unroll
    for (int array = 0; array < kOperands; ++array) rows_[array] = row_in_shared(launch_, array, row);
  }

  EAVES_DEVICE void next_turn() {
#pragma unroll
    for (int array = 0; array < kOperands; ++array) rows_[array] += launch_.operands[array].turn_bytes;
  }

  [[nodiscard]] EAVES_DEVICE State* shared_states(int round, int row) const {
    return reinterpret_cast<State*>(dynamic_shared() + launch_.states_offset) +
           (round * launch_.tile_rows + row) * launch_.segments;
  }

  /// Gives a segment's state to every block that holds a part of its row.
  EAVES_DEVICE void publish(const State& state, int round, const RowPlace& place, int segment) const {
    if (segment * launch_.segment_columns >= columns_) return;
    State* own = shared_states(round, place.row) + segment;
    if (launch_.driver == RowDriver::block) {
      if (member() == 0) *own = state;
      return;
    }
    const int earlier = Tile::of_block().place.slice * launch_.slice_segments;
    if (args_.row_states != nullptr) {
      if (member() == 0)
        args_.segment_states[place.number() * launch_.tree.segments + earlier + segment] = state;
      return;
    }
#pragma unroll 1
    for (int block = member(); block < launch_.grid.cluster; block += launch_.tree.lanes) {
      *in_cluster_block(own + earlier, block) = state;
    }
  }

  [[nodiscard]] EAVES_DEVICE State gathered(int round, const RowPlace& place) const {
    if (launch_.grid.cluster > 1) {
      cluster_sync();
    } else {
      __syncthreads();
    }
    return lane_share(shared_states(round, place.row), launch_.segments, member(), launch_.tree.lanes);
  }

  const RowArgs<Op>& args_;
  const Op& op_;
  const RowLaunch& launch_;
  /// Where the current row starts in each operand.
  std::byte* rows_[kOperands];
  int team_ = 0;
  int first_column_ = 0;
  /// Of the current row, within the tile.
  int columns_ = 0;
  int visible_ = 0;
};

/// Picks the code that is specialised for the job, if there is any.
template <class Op>
EAVES_DEVICE void compute_tile(const RowArgs<Op>& args) {
  const RowLaunch& launch = args.launch;
  const auto as = [&]<class Form>(Form) { return TileWork<Op, Form>(args); };
  if constexpr (std::is_same_v<typename Op::C, float>) {
    if (launch.driver == RowDriver::thread) {
      if (launch.columns > kQuad) return as(Form<void>{}).template by_threads<kChunkBytes / kWidth<float>>();
      if (launch.all_of(DType::bf16) && !launch.all_aligned)
        return as(Form<bf16>{}).template by_threads<kQuad>();
      if (launch.all_of(DType::f16) && !launch.all_aligned) return as(Form<f16>{}).template by_threads<kQuad>();
      return as(Form<void>{}).template by_threads<kQuad>();
    }
    if (launch.all_aligned) {
      if (launch.all_of(DType::bf16)) return as(Form<bf16, true>{}).by_teams();
      if (launch.all_of(DType::f16)) return as(Form<f16, true>{}).by_teams();
      if (launch.all_of(DType::f32)) return as(Form<float, true>{}).by_teams();
    }
    if (launch.all_of(DType::bf16)) return as(Form<bf16>{}).by_teams();
    if (launch.all_of(DType::f16)) return as(Form<f16>{}).by_teams();
  }
  as(Form<void>{}).by_teams();
}

/// Loads a tile, computes on it, and stores it.
template <class Op>
EAVES_DEVICE void run_task(const RowArgs<Op>& args, int task, bool is_first) {
  const RowLaunch& launch = args.launch;
  // A block must be running, and done with its last tile, before another may write to its shared memory.
  if (launch.driver == RowDriver::cluster) cluster_arrive();
  if (thread_index() < kOperandsOf<Op>) locate_tile(launch, task, thread_index());
  __syncthreads();
  if (is_first) begin_kernel();

  if (launch.ragged) {
    const Tile::Place& tile = Tile::of_block().place;
#pragma unroll 1
    for (int r = thread_index(); r < tile.rows; r += block_threads()) {
      Tile::visible()[r] =
          at_most(std::max<int64_t>(0, args.op.visible({launch, r, false})) - tile.first_column, tile.columns);
    }
    __syncthreads();
  }
  move_tile<true, Op::kRead>(launch, is_first ? Op::kRead : launch.varying | 1);
  if (launch.prefetched != 0 && thread_index() >= block_threads() - kWarp) {
    prefetch_later_tile(launch, task, thread_index() % kWarp);
  }
  if (is_first) admit_next_kernel();
  wait_copies();
  __syncthreads();
  if (launch.driver == RowDriver::cluster) cluster_wait();

  compute_tile(args);

  if constexpr (Op::kWritten != 0) {
    if (launch.driver == RowDriver::split && args.known_rounds < Op::kReductions) return;
    __syncthreads();
    move_tile<false, Op::kWritten>(launch);
  }
}

template <class Op>
__global__ void __launch_bounds__(most_row_threads(kWidth<typename Op::C>))
    compute_rows(const __grid_constant__ RowArgs<Op> args) {
  if constexpr (Op::kSummed == 0) {
    run_task(args, static_cast<int>(block_index()), true);
  } else {
    clear_sums<typename Op::C, Op::kSummed>(args.launch);
#pragma unroll 1
    for (int64_t task = block_index(); task < args.launch.tasks; task += args.launch.grid.blocks) {
      run_task(args, static_cast<int>(task), task == block_index());
      __syncthreads();
    }
    store_sums<typename Op::C, Op::kSummed>(args.launch);
  }
}

template <class State>
struct JoinArgs {
  const State* states;
  int64_t count;
  int group;
  SmallDivisor groups;
  State* joined;
  int joined_stride;
};

/// A warp joins each group of each row's states, just as a block or cluster would.
template <class State>
__global__ void __launch_bounds__(kWarp) join_segments(const __grid_constant__ JoinArgs<State> args) {
  const auto [row, group] = args.groups.divide(static_cast<int>(block_index()));
  const int64_t first = int64_t{group} * args.group;
  begin_kernel();
  admit_next_kernel();
  const State* states = args.states + row * args.count + first;
  const State joined =
      lane_share(states, at_most(args.count - first, args.group), thread_index(), kWarp).across(kWarp);
  if (thread_index() == 0) args.joined[block_index() * args.joined_stride] = joined;
}

/// Runs every round of a split row, and leaves `args` ready for the kernel that finishes it.
template <class Op>
void reduce_split_rows(RowArgs<Op>& args, int64_t rows, const Queue& queue) {
  using State = Op::State;
  const int group = joined_at_once(queue.info());
  for (; args.known_rounds < Op::kReductions; ++args.known_rounds) {
    launch(compute_rows<Op>, args.launch.grid, queue, args);
    State* states = args.segment_states;
    int64_t count = args.launch.tree.segments;
    while (count > 1) {
      const auto groups = ceil_div<int64_t>(count, group);
      State* joined =
          groups > 1 ? states + rows * count : const_cast<State*>(args.row_states) + args.known_rounds;
      launch(join_segments<State>, {rows * groups, kWarp}, queue,
             {states, count, group, SmallDivisor(groups), joined, groups > 1 ? 1 : Op::kReductions});
      states = joined;
      count = groups;
    }
  }
}

template <class Op>
void launch_rows(RowArgs<Op>& args, int64_t rows, const Queue& queue) {
  using State = Op::State;
  if constexpr (Op::kReductions > 0) {
    if (args.launch.driver == RowDriver::split) {
      // The levels of joins above the segments' states take under a 32nd as many again.
      const Scratch scratch(queue,
                            rows * (Op::kReductions + args.launch.tree.segments * 33 / 32) * sizeof(State));
      args.row_states = scratch.as<State>();
      args.segment_states = scratch.as<State>() + rows * Op::kReductions;
      reduce_split_rows(args, rows, queue);
      if constexpr (Op::kWritten == 0) args.launch.finish_without_columns();
      return launch(compute_rows<Op>, args.launch.grid, queue, args);
    }
  }
  launch(compute_rows<Op>, args.launch.grid, queue, args);
}

template <class Op>
void run_rows(const Op& op, const RowJob& job, const Queue& queue) {
  using C = Op::C;
  const RowTraits traits{kWidth<C>,    Op::kReductions, kWidth<typename Op::State>, Op::kRunBytes, Op::kRead,
                         Op::kWritten, Op::kSummed};
  const RowPlan plan = plan_rows(job, traits, queue.info());
  RowArgs<Op> args{op, 0, nullptr, nullptr, RowLaunch(job, plan, Op::kRead)};
  if constexpr (Op::kSummed == 0) {
    launch_rows(args, job.rows.count(), queue);
  } else {
    const PartialSums sums(job, plan, dtype_of<C>, args.launch.data, queue);
    launch_rows(args, job.rows.count(), queue);
    sums.join();
  }
}

}  // namespace eaves::cuda
