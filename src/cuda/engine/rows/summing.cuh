#pragma once

// The kernel for operations that sum columns. One block at a time on each multiprocessor goes down the rows, so
// that few partial sums are left to join. With so few warps, each thread loads its next run while it computes
// this one.
//
// Shared memory holds the sums, and the operands that all rows share, in the compute type. They lie in strips,
// where a warp's q-th quads are side by side. Absent operands have strips too, which saves branches.

#include "cuda/engine/rows/exchange.cuh"
#include "cuda/engine/rows/launch.cuh"
#include "cuda/engine/rows/packed_rows.h"
#include "cuda/engine/rows/partial_sums.h"
#include "cuda/engine/rows/quads.cuh"
#include "cuda/engine/rows/summing_plan.h"

namespace eaves::cuda {

inline constexpr int kStripStep = kQuad * kWarp;

template <class C>
EAVES_DEVICE C* strips_of(const RowLaunch& launch, int array) {
  return reinterpret_cast<C*>(dynamic_shared() + launch.operands[array].offset);
}

/// Where a thread's first quad lies in the strips.
EAVES_DEVICE int slot_of_thread(const RowLaunch& launch, int thread) {
  return (thread & -kWarp) * launch.tree.run + (thread & (kWarp - 1)) * kQuad;
}

/// And where a column of the slice does, for the block's first row.
EAVES_DEVICE int slot_of_column(const RowLaunch& launch, int column) {
  const int within = column % launch.segment_columns;
  return column - within + (within >> launch.quad_step_log2) * kStripStep + (within & (launch.quad_step - 1));
}

/// One thread's run of row after row. If rows are `Sliced`, several blocks share each; asking that at run time
/// cost rows of odd length 5 to 7 points of a copy (H100).
template <class Op, class T, bool Aligned, bool Sliced>
class SummingRun {
  using C = Op::C;
  using State = Op::State;
  using Quad = Pack<T, kQuad>;
  using Storer = QuadStorer<T, Aligned>;
  static constexpr int kHeld = std::popcount(Op::kRead & ~Op::kShared);
  static constexpr int kOut = log2_of(Op::kWritten);
  static constexpr int kQuads = kSummingRunBytes / Quad::kBytes;
  static_assert((Op::kRead & ~Op::kShared) == (1U << kHeld) - 1 && Op::kWritten == 1U << kOut);

  /// Chunk's interface. Each step calls write() at most once.
  struct Chunk {
    using Values = cuda::Values<C, kSummingChunk>;
    const SummingRun& run;
    Storer& storer;
    int first_quad;

    static EAVES_DEVICE void each(auto body) {
#pragma unroll
      for (int k = 0; k < kSummingChunk; ++k) body(k);
    }

    [[nodiscard]] EAVES_DEVICE Values read(int array) const {
      Values values{};
      each_quad([&](int k, int q) {
        const auto quad = array < kHeld ? widen<C>(run.quads_[array < kHeld ? array : 0][q])
                                        : widen(load<C, kQuad>(slot(array, q)));
#pragma unroll
        for (int i = 0; i < kQuad; ++i) values[k + i] = quad[i];
      });
      return values;
    }

    EAVES_DEVICE void hide(Values& values, C fill) const {
      const int count = run.walk_.count - first_quad * kQuad;
      if (count < kSummingChunk) each([&](int k) { values[k] = k < count ? values[k] : fill; });
    }

    EAVES_DEVICE void write(int /*array*/, const Values& values) const {
      each_quad([&](int k, int q) { storer.put(q, narrow_quad<T>(values, k)); });
    }

    /// The sums of columns that the row lacks hold anything, and are never stored.
    EAVES_DEVICE void accumulate(int array, auto added) const {
      Values sums = read(array);
      each([&](int k) { sums[k] = added(k, sums[k]); });
      each_quad(
          [&](int k, int q) { store_quad_if<true>(run.exists_, slot(array, q), narrow_quad<C>(sums, k)); });
    }

    EAVES_DEVICE void each_quad(auto body) const {
#pragma unroll
      for (int k = 0; k < kSummingChunk; k += kQuad) body(k, first_quad + k / kQuad);
    }

    [[nodiscard]] EAVES_DEVICE C* slot(int array, int q) const {
      const bool is_shared = (Op::kShared >> array & 1) != 0;
      return strips_of<C>(run.launch_, array) + (is_shared ? run.shared_slot_ : run.own_slot_) + q * kStripStep;
    }
  };

 public:
  EAVES_DEVICE SummingRun(const RowArgs<Op>& args, int slice)
      : args_(args), op_(args.op), launch_(args.launch), slice_(slice) {
    const auto [r, team] = launch_.teams_of_a_row.divide(thread_index() >> launch_.lanes_log2);
    const int member = thread_index() & (launch_.tree.lanes - 1);
    const int start = team * launch_.segment_columns;
    const int reach =
        at_most(launch_.columns - first_column() - start, launch_.segment_columns) - member * kQuad;
    // The compiler would otherwise work these out again at each use.
    r_ = opaque(r);
    team_ = opaque(team);
    first_ = opaque(start + member * kQuad);
    walk_ = {launch_.tree.lanes,     opaque(member), launch_.quad_step,
             launch_.quad_step_log2, opaque(reach),  opaque(launch_.run_below(reach, launch_.quad_step_log2))};
    shared_slot_ = opaque(slot_of_thread(launch_, team * kWarp + member));
    own_slot_ = opaque(slot_of_thread(launch_, thread_index()));
  }

  [[nodiscard]] EAVES_DEVICE int64_t first_column() const {
    return Sliced ? int64_t{slice_} * launch_.slice_columns : 0;
  }

  /// Takes over the row that was on its way, and asks for that of the tile with this index.
  EAVES_DEVICE void advance(int index) {
#pragma unroll
    for (int array = 0; array < kHeld; ++array) loaders_[array].finish(quads_[array], walk_, launch_.tree.run);
    // Without opaque(), a mask for each word would be kept from row to row, and spill.
    if (!Aligned && walk_.count < launch_.tree.run) clear_from(opaque(walk_.count), quads_);
    const int64_t number = row_of(index);
    if (number >= launch_.band_rows) return;
#pragma unroll
    for (int array = 0; array < kHeld; ++array)
      loaders_[array].start(run_in(array, number), walk_, launch_.extents[array]);
  }

  /// Threads with no row go through the same steps, since all must meet at each barrier and shuffle.
  EAVES_DEVICE void compute(int index, int turn) {
    const int64_t number = row_of(index);
    exists_ = number < launch_.band_rows;
    const Tile::Place tile{exists_ ? number : 0, first_column() + first_, 1, walk_.reach, 0};
    const RowPlace place{launch_, tile, 0, exists_ && tile.first_column == 0};
    Storer storer(run_in(kOut, tile.first_row), walk_, exists_);
    auto row = op_.begin(place);
#pragma unroll
    for (int round = 0; round < Op::kReductions; ++round) {
      State state;
      if (Sliced && round < args_.known_rounds) {
        state = args_.row_states[tile.first_row * Op::kReductions + round];
      } else {
        each_chunk(storer, [&](const Chunk& chunk) { op_.measure(chunk, op_.read(chunk), row, round, state); });
        // A launch for split rows has only one round.
        const bool split = Sliced && launch_.driver == RowDriver::split;
        const int exchange = split ? turn : turn * Op::kReductions + round;
        state = joined(state, exchange);
        if (split) {
          if (thread_index() == 0) args_.segment_states[number * launch_.slices + slice_] = state;
          return;
        }
        if (Sliced) state = joined_in_cluster(state, exchange);
      }
      op_.conclude(state, row, place, round);
    }
    each_chunk(storer, [&](const Chunk& chunk) {
      auto values = op_.read(chunk);
      op_.write(chunk, values, row);
    });
    storer.flush(launch_.tree.run / kQuad);
  }

 private:
  [[nodiscard]] EAVES_DEVICE int64_t row_of(int tile) const { return int64_t{tile} * launch_.tile_rows + r_; }

  [[nodiscard]] EAVES_DEVICE T* run_in(int array, int64_t number) const {
    return reinterpret_cast<T*>(launch_.data[array]) + first_column() + first_ +
           launch_.rows.offset(number, array);
  }

  EAVES_DEVICE void each_chunk(Storer& storer, auto body) {
#pragma unroll
    for (int q = 0; q < kQuads; q += kSummingChunk / kQuad) {
      if (q * kQuad >= launch_.tree.run) break;
#pragma unroll
      for (int i = 0; i < kHeld * kSummingChunk / kQuad; ++i) forget_widened(quads_[i % kHeld][q + i / kHeld]);
      body(Chunk{*this, storer, q});
    }
  }

  /// Exchanges take two places in turn, so that one barrier is enough for each.
  [[nodiscard]] EAVES_DEVICE State joined(State state, int exchange) const {
    state = state.across(launch_.tree.lanes);
    if (launch_.row_teams == 1) return state;
    State* states = shared_states() + ((exchange & 1) * launch_.tile_rows + r_) * launch_.row_teams;
    if (walk_.member == 0) states[team_] = state;
    __syncthreads();
    return join(states, launch_.row_teams, launch_.joining_lanes);
  }

  [[nodiscard]] EAVES_DEVICE State joined_in_cluster(const State& own, int exchange) const {
    const int blocks = launch_.grid.cluster;
    State* states = shared_states() + 2 * launch_.row_teams + (exchange & 1) * blocks;
    if (thread_index() < blocks) mailbox(launch_).send(exchange, states + slice_, thread_index(), own);
    mailbox(launch_).receive(exchange, blocks * kWidth<State>);
    return join(states, blocks, launch_.joining_blocks);
  }

  [[nodiscard]] EAVES_DEVICE State join(const State* states, int count, int lanes) const {
    const int own = walk_.member & (lanes - 1);
    return (own < count ? states[own] : State{}).across(lanes);
  }

  [[nodiscard]] EAVES_DEVICE State* shared_states() const {
    return reinterpret_cast<State*>(dynamic_shared() + launch_.states_offset);
  }

  const RowArgs<Op>& args_;
  const Op& op_;
  const RowLaunch& launch_;
  int slice_;
  /// Which of the block's rows this thread takes, which segment of the slice, and its first column in that.
  int r_;
  int team_;
  int first_;
  QuadWalk walk_;
  int shared_slot_;
  int own_slot_;
  bool exists_ = false;
  QuadLoader<T, kQuads, Aligned> loaders_[kHeld];
  Quad quads_[kHeld][kQuads] = {};
};

template <unsigned Operands>
EAVES_DEVICE void each_operand(auto body) {
#pragma unroll
  for (int array = 0; array < kMaxRowOperands; ++array) {
    if ((Operands >> array & 1) != 0) body(array);
  }
}

template <class Op>
EAVES_DEVICE void fill_strips(const Op& op, const RowLaunch& launch, int64_t first_column) {
  using C = Op::C;
  each_operand<Op::kSummed>([&](int array) {
    C* sums = strips_of<C>(launch, array) + slot_of_thread(launch, thread_index());
#pragma unroll 1
    for (int k = 0; k < launch.tree.run; k += kQuad) store(sums + k * kWarp, Pack<C, kQuad>{});
  });
  each_operand<Op::kShared>([&](int array) {
    const bool present = launch.operands[array].mover != Mover::absent;
    switch_float<C, false>(launch.operands[array].type, [&]<class S>(std::type_identity<S>) {
      const int64_t stride = launch.operands[array].column_stride / kWidth<S>;
      const S* slice = reinterpret_cast<const S*>(launch.data[array]) + first_column * stride;
#pragma unroll 1
      for (int column = thread_index() * kQuad; column < launch.slice_columns;
           column += block_threads() * kQuad) {
        const int count = present ? at_most(launch.columns - first_column - column, kQuad) : 0;
        auto quad = widen<C>(load_some<S, kQuad>(slice + column * stride, 0, count, stride));
#pragma unroll
        for (C& element : quad) element = op.prepare(present, element);
        store(strips_of<C>(launch, array) + slot_of_column(launch, column), narrow<C>(quad));
      }
    });
  });
}

/// Writes the block's slice of a row of partial sums.
template <class Op>
EAVES_DEVICE void store_strips(const RowLaunch& launch, int row, int64_t first_column) {
  using C = Op::C;
  const int columns = at_most(launch.columns - first_column, launch.slice_columns);
  each_operand<Op::kSummed>([&](int array) {
    if (launch.operands[array].mover == Mover::absent) return;
    C* partials = reinterpret_cast<C*>(launch.data[array]) + row * launch.columns + first_column;
#pragma unroll 1
    for (int column = thread_index(); column < columns; column += block_threads()) {
      const C* sums = strips_of<C>(launch, array) + slot_of_column(launch, column);
      C sum = 0;
#pragma unroll 4
      for (int r = 0; r < launch.tile_rows; ++r)
        sum += sums[slot_of_thread(launch, r * launch.row_teams << launch.lanes_log2)];
      partials[column] = sum;
    }
  });
}

template <class Op, class T, bool Aligned, bool Sliced>
__global__ void __launch_bounds__(summing_threads(kWidth<typename Op::C>))
    sum_rows(const __grid_constant__ RowArgs<Op> args) {
  const RowLaunch& launch = args.launch;
  const bool clustered = Sliced && launch.driver == RowDriver::cluster;
  if (clustered) open_mailbox(launch);
  const auto [first, slice] = launch.slice_count.divide_unless<!Sliced>(static_cast<int>(blockIdx.x));
  const int step = launch.slice_count.divide_unless<!Sliced>(static_cast<int>(gridDim.x)).quotient;
  SummingRun<Op, T, Aligned, Sliced> run(args, slice);
  begin_kernel();
  admit_next_kernel();
  // Turn -1 only loads.
#pragma unroll 1
  for (int turn = -1, tile = first - step; int64_t{tile} * launch.tile_rows < launch.band_rows;
       ++turn, tile += step) {
    run.advance(tile + step);
    if (turn >= 0) {
      run.compute(tile, turn);
    } else {
      fill_strips(args.op, launch, run.first_column());
      __syncthreads();
      if (clustered) cluster_wait();
    }
  }
  if (Sliced && launch.driver == RowDriver::split && args.known_rounds < Op::kReductions) return;
  __syncthreads();
  store_strips<Op>(launch, first, run.first_column());
}

template <class Op>
RowKernel<Op> summing_kernel_for(const RowLaunch& launch) {
  const auto kernel = [&]<class T>(std::type_identity<T>) {
    // To save code, f64 takes the unaligned kernels alone.
    constexpr bool kAligns = !std::is_same_v<T, double>;
    if (launch.slices > 1)
      return launch.all_aligned ? sum_rows<Op, T, kAligns, true> : sum_rows<Op, T, false, true>;
    return launch.all_aligned ? sum_rows<Op, T, kAligns, false> : sum_rows<Op, T, false, false>;
  };
  if constexpr (std::is_same_v<typename Op::C, double>) {
    return kernel(std::type_identity<double>{});
  } else {
    return with_type<f16, bf16, float>(launch.operands[0].type, kernel);
  }
}

/// The operands that differ from row to row must all be present, and of one type.
template <class Op>
void run_summing(const Op& op, const RowJob& given, const RowTraits& traits, const Queue& queue) {
  const PackedRows packed(given, traits, queue);
  const RowJob& job = packed.job();
  const RowPlan plan = plan_summing(job, traits, queue.info());
  RowArgs<Op> args{op, 0, nullptr, nullptr, nullptr, RowLaunch(job, plan)};
  const PartialSums sums(job, plan, dtype_of<typename Op::C>, args.launch.data, queue);
  launch_rows(summing_kernel_for<Op>(args.launch), args, job.rows.count(), queue);
  sums.join();
  packed.unpack();
}

}  // namespace eaves::cuda
