#pragma once

// The kernel for rows that fit in registers. A thread loads its run of the first operand and holds it,
// as it came. It reads the other operands where it needs them, and writes results straight to memory.

#include "cuda/engine/rows/exchange.cuh"

namespace eaves::cuda {

template <bool Narrow>
EAVES_DEVICE int lanes_log2(const RowLaunch& launch) {
  return Narrow ? launch.lanes_log2 : log2_of(kWarp);
}

/// One lane's run of one row. If it is `Light`, only the first operand and kShared are read. Unless its team is
/// `Narrow`, that is a whole warp, so all the run's addresses differ by constants, which saves a tenth of the
/// instructions.
template <class Op, class T, bool Light, bool Narrow>
class HeldRun {
  static constexpr int kChunk = Op::kChunk;
  static constexpr int kChunks = held_columns(Light ? Op::kHeldBytes : 0, kWidth<T>) / kChunk;
  static constexpr unsigned kRead = Light ? 1 | Op::kShared : Op::kRead;
  static constexpr int kQuads = kChunk / kQuad;
  /// What read() gives is kept if the registers allow, so that its other operands are read only once.
  static constexpr bool kKeepsValues = kChunks * kChunk == kHeldColumns && kRead != 1 && Op::kReductions > 0;

 public:
  /// The place's tile starts at this lane's first column.
  EAVES_DEVICE explicit HeldRun(const RowPlace& place)
      : launch_(place.launch), count_(run_below(place.tile.columns)), visible_(count_) {
#pragma unroll
    for (int array = 0; array < kOperandsOf<Op>; ++array) {
      rows_[array] =
          launch_.data[array] + (place.offset(array) + place.tile.first_column) * launch_.operands[array].width;
    }
  }

  /// Asks L2 for the other operands, which would otherwise be waited for a chunk at a time. Only the first
  /// row asks for what all share: on an H100, asking from every row took layer_norm from 180 us to 276.
  EAVES_DEVICE void prefetch(bool is_first_row) const {
    const unsigned wanted = launch_.spans & (is_first_row ? ~0U : launch_.varying);
#pragma unroll
    for (int array = 1; array < kOperandsOf<Op>; ++array) {
      if (((kRead & wanted) >> array & 1) == 0) continue;
      // Neighbouring lanes share a sector, so each asks for another quad of the chunk.
#pragma unroll 1
      for (int k = (lane_index() & (kQuads - 1)) * kQuad; k < count_; k += kChunk) {
        prefetch_to_l2(rows_[array] + k * lanes() * launch_.operands[array].width);
      }
    }
  }

  /// The same for L1, which only a load fills. The run then waits once, and not at each chunk of each pass.
  EAVES_DEVICE void warm() const {
    constexpr int kSector = kSectorBytes / kWidth<T>;
    uint32_t seen = 0;
#pragma unroll
    for (int array = 1; array < kOperandsOf<Op>; ++array) {
      if (((kRead & launch_.spans) >> array & 1) == 0) continue;
#pragma unroll
      for (int first = 0; first < kChunks * kChunk; first += kSector) {
        const int k = first + lane_index() * kQuad % kSector;
        const std::byte* quad = rows_[array] + k * lanes() * launch_.operands[array].width;
        seen |= k < count_ ? load_bits(reinterpret_cast<const uint32_t*>(quad)).word[0] : 0;
      }
    }
    keep_loads(seen);
  }

  /// The first lane asks L2 for the same segment of a later row.
  EAVES_DEVICE void prefetch_later(int columns) const {
#pragma unroll
    for (int array = 0; array < kOperandsOf<Op>; ++array) {
      if (((kRead & launch_.prefetched) >> array & 1) == 0) continue;
      const Staging& staging = launch_.operands[array];
      prefetch_span(rows_[array] + launch_.rows_ahead * staging.row_stride, columns * staging.width);
    }
  }

  [[nodiscard]] EAVES_DEVICE int lanes() const { return 1 << lanes_log2<Narrow>(launch_); }

  /// Of the run, in each operand.
  [[nodiscard]] EAVES_DEVICE std::byte* const* starts() const { return rows_; }

  EAVES_DEVICE void hide_from(int column) { visible_ = run_below(column); }

  EAVES_DEVICE void load() {
    const T* run = reinterpret_cast<const T*>(rows_[0]);
    if (!launch_.operands[0].aligned_quads) {
      // L1 serves a quad's later elements, and nothing outside the row is touched.
#pragma unroll
      for (int q = 0; q < kChunks * kQuads; ++q) {
        quads_[q] =
            q * kQuad < visible_ ? load_some<T, kQuad>(run + q * kQuad * lanes(), 0, kQuad) : Pack<T, kQuad>{};
      }
      return;
    }
#pragma unroll
    for (int q = 0; q < kChunks * kQuads; ++q) {
      quads_[q] = q * kQuad < visible_ ? cuda::load<T, kQuad>(run + q * kQuad * lanes()) : Pack<T, kQuad>{};
    }
  }

  EAVES_DEVICE void keep_values(const Op& op) {
    if constexpr (kKeepsValues) {
      walk<Op::kWritten == 0>(quads_, [&](int c, const auto& chunk) {
        const auto values = op.read(chunk);
#pragma unroll
        for (int q = 0; q < kQuads; ++q) kept()[c * kQuads + q] = narrow_quad<float>(values, q * kQuad);
      });
    }
  }

  /// Calls body(chunk, values), with what the operation reads of each.
  template <bool SkipsHidden, class Body>
  EAVES_DEVICE void each_chunk(const Op& op, Body body) {
    if constexpr (kKeepsValues) {
      walk<SkipsHidden>(kept(), [&](int c, const auto& chunk) {
        Values<float, kChunk> values;
        chunk.each([&](int k) { values[k] = widen(kept()[c * kQuads + k / kQuad])[k % kQuad]; });
        body(chunk, values);
      });
    } else {
      walk<SkipsHidden>(quads_, [&](int /*c*/, const auto& chunk) { body(chunk, op.read(chunk)); });
    }
  }

 private:
  /// Values take the place of an f32 run.
  EAVES_DEVICE Pack<float, kQuad>* kept() {
    if constexpr (std::is_same_v<T, float>) {
      return quads_;
    } else {
      return widened_;
    }
  }

  template <bool SkipsHidden, class Quad, class Body>
  EAVES_DEVICE void walk(Quad* live, Body body) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (c * kChunk >= (SkipsHidden ? visible_ : count_)) break;
#pragma unroll
      for (int q = c * kQuads; q < (c + 1) * kQuads; ++q) forget_widened(live[q]);
      body(c, Chunk<float, kChunk, HeldForm<T, Op::kRead & ~kRead, !Narrow>, false>(
                  launch_, rows_, c * kChunk * lanes(), count_ - c * kChunk, visible_ - c * kChunk,
                  quads_ + c * kQuads));
    }
  }

  [[nodiscard]] EAVES_DEVICE int run_below(int limit) const {
    return launch_.run_below(limit, log2_of(kQuad) + lanes_log2<Narrow>(launch_));
  }

  const RowLaunch& launch_;
  std::byte* rows_[kOperandsOf<Op>];
  int count_;
  int visible_;
  Pack<T, kQuad> quads_[kChunks * kQuads];
  Pack<float, kQuad> widened_[kChunks * kQuads] = {};
};

/// A warp's row of the tile, and its segment of that.
struct HeldPlace {
  int row;
  int segment;
};

/// Worked out again at each use, as nothing but the run fits in the registers while it is measured.
EAVES_DEVICE HeldPlace held_place(const RowLaunch& launch, int slice) {
  const auto [r, team] = launch.teams_of_a_row.divide(opaque(thread_index()) / kWarp);
  return {r, slice * launch.slice_segments + team};
}

/// Gives a segment's state to every block of its row, and returns the whole row's.
template <class State>
EAVES_DEVICE State join_held_segments(const RowLaunch& launch, const State& own, int slice, int round) {
  const auto [r, segment] = held_place(launch, slice);
  const int lane = lane_index();
  State* states = reinterpret_cast<State*>(dynamic_shared() + launch.states_offset) +
                  (round * launch.tile_rows + r) * launch.segments;
  if (launch.driver == RowDriver::cluster) {
    if (round == 0) cluster_wait();
    if (lane < launch.grid.cluster && segment < launch.segments)
      mailbox(launch).send(round, states + segment, lane, own);
    mailbox(launch).receive(round, launch.segments * kWidth<State>);
  } else {
    if (lane == 0) states[segment] = own;
    __syncthreads();
  }
  return lane_share(states, launch.segments, lane, kWarp).across(kWarp);
}

template <class Op, class T, bool Light, bool Narrow>
EAVES_DEVICE void hold_task(const RowArgs<Op>& args, int task, int thread) {
  using State = Op::State;
  const RowLaunch& launch = args.launch;
  if (!Narrow && launch.driver == RowDriver::cluster) open_mailbox(launch);
  const int shift = lanes_log2<Narrow>(launch);
  // A narrow team has its row to itself.
  const auto [index, slice] = launch.slice_count.divide_unless<Narrow>(task);
  const auto [r, team] =
      launch.teams_of_a_row.divide_unless<Narrow>(static_cast<int>(static_cast<unsigned>(thread) >> shift));
  const int segment = slice * launch.slice_segments + team;
  const int first = segment * launch.segment_columns + (thread & ((1 << shift) - 1)) * kQuad;
  // Threads with no row go through the same steps with no columns, since all must meet at each barrier.
  const int64_t number = int64_t{index} * launch.tile_rows + r;
  const bool exists = number < launch.band_rows;
  const Tile::Place tile{exists ? number : 0, first, 1, exists ? static_cast<int>(launch.columns) - first : 0,
                         0};
  const RowPlace place{launch, tile, 0, exists && first == 0};
  HeldRun<Op, T, Light, Narrow> run(place);
  if (launch.prefetched == 0 || number < launch.rows_ahead) run.prefetch(number == 0);
  begin_kernel();

  if (launch.ragged)
    run.hide_from(std::min(tile.columns, at_most(args.op.visible(place), kLongestHeldRow) - first));
  run.load();
  auto row = args.op.begin(place);
  if ((lane_index() & (run.lanes() - 1)) == 0 && number + launch.rows_ahead < launch.band_rows)
    run.prefetch_later(std::min(tile.columns, launch.segment_columns));
  if (launch.warms) run.warm();
  run.keep_values(args.op);

  if constexpr (Op::kReductions > 0) {
#pragma unroll
    for (int round = 0; round < Op::kReductions; ++round) {
      State state;
      run.template each_chunk<true>(
          args.op, [&](const auto& chunk, auto values) { args.op.measure(chunk, values, row, round, state); });
      state = state.across(run.lanes());
      if (!Narrow && is_cooperative(args)) {
        State* states = exchanged_states(args, place, round);
        const int own = held_place(launch, slice).segment;
        if (lane_index() == 0 && own < launch.segments) states[own] = state;
        await_states(args);
        state = lane_share(states, launch.segments, lane_index(), kWarp).across(kWarp);
      } else if (!Narrow && launch.segments > 1) {
        state = join_held_segments(launch, state, slice, round);
      }
      args.op.conclude(state, row, place, round);
    }
  }
  if constexpr (Op::kWritten != 0) {
    write_and_amend(args.op, row, launch, run.starts(), 0, tile.columns, [&] {
      run.template each_chunk<false>(
          args.op, [&](const auto& chunk, auto values) { args.op.write(chunk, values, row); });
    });
  }
}

template <class Op, class T, bool Light, bool Narrow>
__global__ void __launch_bounds__(resident_row_threads(kWidth<float>, kArchitecture), 1)
    hold_rows(const __grid_constant__ RowArgs<Op> args) {
  admit_next_kernel();
  auto task = static_cast<int>(block_index());
#pragma unroll 1
  do {
    // Nothing is worth a register from one task to the next.
    hold_task<Op, T, Light, Narrow>(args, task, opaque(thread_index()));
  } while (is_cooperative(args) && (task += gridDim.x) < args.launch.tasks);
}

}  // namespace eaves::cuda
