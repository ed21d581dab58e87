#pragma once

// The kernel for operations that sum columns. One block at a time on each multiprocessor goes down the rows, so
// that few partial sums are left to join. With so few warps, each thread loads its next run while it computes
// this one.
//
// Shared memory holds the sums, and the operands that all rows share, in f32. They lie in strips, where a
// warp's q-th quads are side by side. Absent operands have strips too, which saves branches.

#include "cuda/engine/rows/op.cuh"
#include "cuda/engine/rows/partial_sums.h"
#include "cuda/engine/rows/quads.cuh"
#include "cuda/engine/rows/summing_plan.h"

namespace eaves::cuda {

inline constexpr int kStripStep = kQuad * kWarp;

EAVES_DEVICE float* strips_of(const RowLaunch& launch, int array) {
  return reinterpret_cast<float*>(dynamic_shared() + launch.operands[array].offset);
}

/// Where a thread's first quad lies in the strips.
EAVES_DEVICE int slot_of_thread(const RowLaunch& launch, int thread) {
  return (thread & -kWarp) * launch.tree.run + (thread & (kWarp - 1)) * kQuad;
}

/// And where a column of the block's first row does.
EAVES_DEVICE int slot_of_column(const RowLaunch& launch, int column) {
  const int within = column % launch.segment_columns;
  return column - within + (within >> launch.quad_step_log2) * kStripStep + (within & (launch.quad_step - 1));
}

/// One thread's run of row after row.
template <class Op, class T, bool Aligned>
class SummingRun {
  using Quad = Pack<T, kQuad>;
  using Storer = QuadStorer<T, Aligned>;
  static constexpr int kHeld = std::popcount(Op::kRead & ~Op::kShared);
  static constexpr int kOut = log2_of(Op::kWritten);
  static constexpr int kQuads = kSummingRunBytes / Quad::kBytes;
  static_assert((Op::kRead & ~Op::kShared) == (1U << kHeld) - 1 && Op::kWritten == 1U << kOut);

  /// Chunk's interface. Each step calls write() at most once.
  struct Chunk {
    using Values = cuda::Values<float, kSummingChunk>;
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
        const auto quad = array < kHeld ? widen<float>(run.quads_[array < kHeld ? array : 0][q])
                                        : widen(load<float, kQuad>(slot(array, q)));
#pragma unroll
        for (int i = 0; i < kQuad; ++i) values[k + i] = quad[i];
      });
      return values;
    }

    EAVES_DEVICE void visit_prepared(int array, const auto& /*op*/, auto body) const {
      const Values values = read(array);
      each([&](int k) { body(k, values[k]); });
    }

    EAVES_DEVICE void hide(Values& values, float fill) const {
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
      each_quad([&](int k, int q) {
        store_shared_if(run.exists_, slot(array, q), narrow_quad<float>(sums, k).word);
      });
    }

    EAVES_DEVICE void each_quad(auto body) const {
#pragma unroll
      for (int k = 0; k < kSummingChunk; k += kQuad) body(k, first_quad + k / kQuad);
    }

    [[nodiscard]] EAVES_DEVICE float* slot(int array, int q) const {
      const bool is_shared = (Op::kShared >> array & 1) != 0;
      return strips_of(run.launch_, array) + (is_shared ? run.shared_slot_ : run.own_slot_) + q * kStripStep;
    }
  };

 public:
  EAVES_DEVICE explicit SummingRun(const RowArgs<Op>& args) : op_(args.op), launch_(args.launch) {
    const auto [r, team] = launch_.teams_of_a_row.divide(thread_index() >> launch_.lanes_log2);
    const int member = thread_index() & (launch_.tree.lanes - 1);
    const int start = team * launch_.segment_columns;
    const int reach = at_most(launch_.columns - start, launch_.segment_columns) - member * kQuad;
    // The compiler would otherwise work these out again at each use.
    r_ = opaque(r);
    team_ = opaque(team);
    first_ = opaque(start + member * kQuad);
    walk_ = {launch_.tree.lanes,     opaque(member), launch_.quad_step,
             launch_.quad_step_log2, opaque(reach),  opaque(launch_.run_below(reach, launch_.quad_step_log2))};
    shared_slot_ = opaque(slot_of_thread(launch_, team * kWarp + member));
    own_slot_ = opaque(slot_of_thread(launch_, thread_index()));
  }

  /// Takes over the row that was on its way, and asks for that of this task.
  EAVES_DEVICE void advance(int task) {
#pragma unroll
    for (int array = 0; array < kHeld; ++array) loaders_[array].finish(quads_[array], walk_, launch_.tree.run);
    // Without opaque(), a mask for each word would be kept from row to row, and spill.
    if (!Aligned && walk_.count < launch_.tree.run) clear_from(opaque(walk_.count), quads_);
    const int64_t number = row_of(task);
    if (number >= launch_.band_rows) return;
#pragma unroll
    for (int array = 0; array < kHeld; ++array)
      loaders_[array].start(run_in(array, number), walk_, launch_.extents[array]);
  }

  /// Threads with no row go through the same steps, since all must meet at each barrier and shuffle.
  EAVES_DEVICE void compute(int task, int turn) {
    const int64_t number = row_of(task);
    exists_ = number < launch_.band_rows;
    const Tile::Place tile{exists_ ? number : 0, first_, 1, walk_.reach, 0};
    const RowPlace place{launch_, tile, 0, exists_ && first_ == 0};
    Storer storer(run_in(kOut, tile.first_row), walk_, exists_);
    auto row = op_.begin(place);
#pragma unroll
    for (int round = 0; round < Op::kReductions; ++round) {
      typename Op::State state;
      each_chunk(storer, [&](const Chunk& chunk) { op_.measure(chunk, op_.read(chunk), row, round, state); });
      op_.conclude(joined(state, turn * Op::kReductions + round), row, place, round);
    }
    each_chunk(storer, [&](const Chunk& chunk) {
      auto values = op_.read(chunk);
      op_.write(chunk, values, row);
    });
    storer.flush(launch_.tree.run / kQuad);
  }

 private:
  [[nodiscard]] EAVES_DEVICE int64_t row_of(int task) const { return int64_t{task} * launch_.tile_rows + r_; }

  [[nodiscard]] EAVES_DEVICE T* run_in(int array, int64_t number) const {
    return reinterpret_cast<T*>(launch_.data[array]) + first_ + launch_.rows.offset(number, array);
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
  template <class State>
  [[nodiscard]] EAVES_DEVICE State joined(State state, int exchange) const {
    state = state.across(launch_.tree.lanes);
    if (launch_.segments == 1) return state;
    State* states = reinterpret_cast<State*>(dynamic_shared() + launch_.states_offset) +
                    ((exchange & 1) * launch_.tile_rows + r_) * launch_.segments;
    if (walk_.member == 0) states[team_] = state;
    __syncthreads();
    const int lanes = launch_.joining_lanes;
    const int segment = walk_.member & (lanes - 1);
    return (segment < launch_.segments ? states[segment] : State{}).across(lanes);
  }

  const Op& op_;
  const RowLaunch& launch_;
  /// Which of the block's rows this thread takes, which segment of it, and its first column.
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
EAVES_DEVICE void fill_strips(const Op& op, const RowLaunch& launch) {
  each_operand<Op::kSummed>([&](int array) {
    float* sums = strips_of(launch, array) + slot_of_thread(launch, thread_index());
#pragma unroll 1
    for (int k = 0; k < launch.tree.run; k += kQuad) store(sums + k * kWarp, Pack<float>{});
  });
  each_operand<Op::kShared>([&](int array) {
    const bool present = launch.operands[array].mover != Mover::absent;
    switch_float<float, false>(launch.operands[array].type, [&]<class S>(std::type_identity<S>) {
      const int64_t stride = launch.operands[array].column_stride / kWidth<S>;
#pragma unroll 1
      for (int column = thread_index() * kQuad; column < launch.segments * launch.segment_columns;
           column += block_threads() * kQuad) {
        const int count = present ? at_most(launch.columns - column, kQuad) : 0;
        auto quad = widen<float>(load_some<S, kQuad>(
            reinterpret_cast<const S*>(launch.data[array]) + column * stride, 0, count, stride));
#pragma unroll
        for (float& element : quad) element = op.prepare(present, element);
        store(strips_of(launch, array) + slot_of_column(launch, column), narrow<float>(quad));
      }
    });
  });
}

/// Writes the block's row of partial sums.
template <class Op>
EAVES_DEVICE void store_strips(const RowLaunch& launch) {
  each_operand<Op::kSummed>([&](int array) {
    if (launch.operands[array].mover == Mover::absent) return;
    float* partials = reinterpret_cast<float*>(launch.data[array]) + block_index() * launch.columns;
#pragma unroll 1
    for (int column = thread_index(); column < launch.columns; column += block_threads()) {
      const float* sums = strips_of(launch, array) + slot_of_column(launch, column);
      float sum = 0;
#pragma unroll 4
      for (int r = 0; r < launch.tile_rows; ++r)
        sum += sums[slot_of_thread(launch, r * launch.segments << launch.lanes_log2)];
      partials[column] = sum;
    }
  });
}

template <class Op, class T, bool Aligned>
__global__ void __launch_bounds__(kSummingThreads) sum_rows(const __grid_constant__ RowArgs<Op> args) {
  const RowLaunch& launch = args.launch;
  const auto blocks = static_cast<int>(launch.grid.blocks);
  SummingRun<Op, T, Aligned> run(args);
  begin_kernel();
  admit_next_kernel();
  // The first turn only loads.
#pragma unroll 1
  for (int turn = 0, task = static_cast<int>(block_index()) - blocks; task < launch.tasks;
       ++turn, task += blocks) {
    run.advance(task + blocks);
    if (turn > 0) {
      run.compute(task, turn);
    } else {
      fill_strips(args.op, launch);
      __syncthreads();
    }
  }
  __syncthreads();
  store_strips<Op>(launch);
}

template <class Op>
void run_summing(const Op& op, const RowJob& job, const RowPlan& plan, const Queue& queue) {
  RowArgs<Op> args{op, 0, nullptr, nullptr, nullptr, RowLaunch(job, plan)};
  const PartialSums sums(job, plan, DType::f32, args.launch.data, queue);
  with_type<f16, bf16, float>(job.operands[0].type, [&]<class T>(std::type_identity<T>) {
    launch(args.launch.all_aligned != 0 ? sum_rows<Op, T, true> : sum_rows<Op, T, false>, plan.grid, queue,
           args);
  });
  sums.join();
}

}  // namespace eaves::cuda
