#pragma once

// The kernel that takes any job with no sums of columns. It stages a tile of rows in shared memory, computes
// there, and writes the tile out.

#include "cuda/engine/rows/exchange.cuh"
#include "cuda/engine/rows/movers.cuh"

namespace eaves::cuda {

/// One thread's share of the arithmetic on a tile.
template <class Op, class Form>
class TileWork {
  using C = Op::C;
  using State = Op::State;
  static constexpr int kOperands = kOperandsOf<Op>;
  static constexpr int kChunk = Op::kChunk;

 public:
  EAVES_DEVICE explicit TileWork(const RowArgs<Op>& args) : args_(args), op_(args.op), launch_(args.launch) {}

  /// A row is a chunk of up to K columns, after a full one if it has `Two`.
  template <int K, bool Two = false>
  EAVES_DEVICE void by_threads() {
    constexpr int kLast = Two ? K : 0;
    const Tile::Place tile = Tile::of_block().place;
    locate(thread_index());
#pragma unroll 1
    for (int r = thread_index(); r < tile.rows; r += block_threads(), next_turn()) {
      const RowPlace place{launch_, Tile::of_block().place, r, true};
      const int visible = launch_.ragged ? Tile::visible()[r] : tile.columns;
      const Chunk<C, K, Form, false> last(launch_, rows_, kLast, tile.columns - kLast, visible - kLast);
      if constexpr (Two) {
        compute_alone(place, Chunk<C, K, Form, true>(launch_, rows_, 0, K, visible), last);
      } else {
        compute_alone(place, last);
      }
    }
  }

  /// Threads with no row go through the same steps with no columns, since all must meet at each barrier.
  EAVES_DEVICE void by_teams() {
    const Tile::Place& tile = Tile::of_block().place;
    const auto [first_row, team] = launch_.teams_of_a_row.divide(thread_index() >> launch_.lanes_log2);
    team_ = team;
    first_column_ = team * launch_.segment_columns + member() * launch_.lane_step;
    locate(first_row);
    // Every loop is bounded by the launch's own numbers, so that its counter stays out of the threads'
    // registers.
#pragma unroll 1
    do {
      const int row = done_ + first_row;
      const bool exists = row < tile.rows;
      columns_ = exists ? tile.columns : 0;
      visible_ = exists && launch_.ragged ? Tile::visible()[row] : columns_;
      compute_row(
          {launch_, Tile::of_block().place, exists ? row : 0, exists && first_column_ == 0 && tile.slice == 0});
      next_turn();
      exchanges_ += Op::kReductions;
    } while ((done_ += launch_.rows_at_once) < launch_.tile_rows);
  }

 private:
  [[nodiscard]] EAVES_DEVICE int member() const { return thread_index() & (launch_.tree.lanes - 1); }

  /// The chunks are a whole row, and are read just once.
  EAVES_DEVICE void compute_alone(const RowPlace& place, const auto&... chunks) const {
    auto row = op_.begin(place);
    [&](auto... values) {
      if constexpr (Op::kReductions > 0) {
#pragma unroll
        for (int round = 0; round < Op::kReductions; ++round) {
          State state;
          (op_.measure(chunks, values, row, round, state), ...);
          op_.conclude(state, row, place, round);
        }
      }
      if constexpr (Op::kWritten != 0) (op_.write(chunks, values, row), ...);
    }(op_.read(chunks)...);
  }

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
        const int first = first_column_ + earlier * launch_.segment_columns;
        write_and_amend(op_, row, launch_, rows_, first, columns_, [&] {
          each_chunk(earlier, [&](const auto& chunk) {
            auto values = op_.read(chunk);
            op_.write(chunk, values, row);
          });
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
    int count = launch_.run_below(columns_ - first, launch_.quad_step_log2);
    int visible = launch_.ragged ? launch_.run_below(visible_ - first, launch_.quad_step_log2) : count;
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
    if (is_cooperative(args_)) {
      if (member() == 0) exchanged_states(args_, place, round)[earlier + segment] = state;
      return;
    }
    if (args_.row_states != nullptr) {
      if (member() == 0)
        args_.segment_states[place.number() * launch_.tree.segments + earlier + segment] = state;
      return;
    }
#pragma unroll 1
    for (int block = member(); block < launch_.grid.cluster; block += launch_.tree.lanes) {
      mailbox(launch_).send(exchanges_ + round, own + earlier, block, state);
    }
  }

  [[nodiscard]] EAVES_DEVICE State gathered(int round, const RowPlace& place) const {
    if (is_cooperative(args_)) {
      await_states(args_);
      return lane_share(exchanged_states(args_, place, round), launch_.segments, member(), launch_.tree.lanes);
    }
    if (launch_.grid.cluster > 1) {
      const int rows = at_most(Tile::of_block().place.rows - done_, launch_.rows_at_once);
      mailbox(launch_).receive(exchanges_ + round, rows * launch_.segments * kWidth<State>);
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
  /// The tile's rows before this turn, and their exchanges of states.
  int done_ = 0;
  int exchanges_ = 0;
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
  if constexpr (std::is_same_v<typename Op::C, float> && Op::kShortRows) {
    if (launch.driver == RowDriver::thread) {
      constexpr int K = kChunkBytes / kWidth<float>;
      if (launch.columns > K) {
        if (launch.all_aligned) {
          return launch.all_of(DType::bf16) ? as(Form<bf16, true>{}).template by_threads<K, true>()
                                            : as(Form<f16, true>{}).template by_threads<K, true>();
        }
        return launch.all_of(DType::bf16) ? as(Form<bf16>{}).template by_threads<K, true>()
                                          : as(Form<f16>{}).template by_threads<K, true>();
      }
      if (launch.columns > kQuad) return as(Form<void>{}).template by_threads<K>();
      if (launch.all_of(DType::bf16) && !launch.all_aligned)
        return as(Form<bf16>{}).template by_threads<kQuad>();
      if (launch.all_of(DType::f16) && !launch.all_aligned) return as(Form<f16>{}).template by_threads<kQuad>();
      return as(Form<void>{}).template by_threads<kQuad>();
    }
  }
  if constexpr (std::is_same_v<typename Op::C, float>) {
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
  if (launch.driver == RowDriver::cluster) open_mailbox(launch);
  if (const int array = opaque(thread_index()); array < kOperandsOf<Op>) locate_tile(launch, task, array);
  __syncthreads();
  if (is_first) begin_kernel();

  if (launch.ragged) {
    const Tile::Place& tile = Tile::of_block().place;
#pragma unroll 1
    for (int r = thread_index(); r < tile.rows; r += block_threads()) {
      Tile::visible()[r] = at_most(
          std::max<int64_t>(0, args.op.visible({launch, tile, r, false})) - tile.first_column, tile.columns);
    }
    __syncthreads();
  }
  move_tile<true, Op::kRead>(launch, is_first ? Op::kRead : launch.varying | 1);
  if (launch.prefetched != 0 && thread_index() >= block_threads() - kWarp) {
    prefetch_later_tile(launch, task, opaque(thread_index()) & (kWarp - 1));
  }
  await_tile(launch);
  if (launch.driver == RowDriver::cluster) cluster_wait();

  compute_tile(args);

  if constexpr (Op::kWritten != 0) {
    if (launch.driver == RowDriver::split && args.known_rounds < Op::kReductions) return;
    store_tile<Op::kWritten>(launch);
  }
}

template <class Op>
__global__ void __launch_bounds__(resident_row_threads(kWidth<typename Op::C>, kArchitecture), 1)
    stage_rows(const __grid_constant__ RowArgs<Op> args) {
  admit_next_kernel();
  if constexpr (kArchitecture >= kHopper) {
    run_task(args, static_cast<int>(block_index()), true);
  } else {
#pragma unroll 1
    for (unsigned task = blockIdx.x; task < args.launch.tasks; task += gridDim.x) {
      run_task(args, static_cast<int>(task), task == blockIdx.x);
      __syncthreads();
    }
  }
}

}  // namespace eaves::cuda
