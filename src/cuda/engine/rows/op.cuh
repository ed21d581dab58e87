#pragma once

// An operation on rows derives from RowOp, and gives the engine its arithmetic:
//
//   kRead, kWritten                   a bit for each operand that it reads, and that it writes
//   kSummed                           and for each that is one row, the sum of what write() accumulates in it
//   kShared                           for each that it reads and that is one row, as a weight is
//   prepare(present, element)         with kSummed, what read() gives of those, which is worked out just once
//   State                             what is reduced: see engine/reduce/states.cuh
//   Row                               what is known of a row: begin() starts it, and conclude() adds to it
//   read(chunk)                       a few columns, in whatever form the next two steps want them
//   measure(chunk, values, row, round, state)    adds them to a State, in each of kReductions rounds
//   conclude(state, row, place, round)    takes the whole row's State, and may write a result for the row
//   write(chunk, values, row)         writes the chunk's columns
//   marked(row)                       with kMarks, one of the tile's columns that write() gets wrong, or -1
//   amend(element, row)               that column's result, from its element of the first operand
//
// read() may be called again for each step, so it must have no effects. With kHoldsF32, nothing else may look
// at the first operand. Hidden columns must add nothing to a State, since they may be skipped.

#include <limits>

#include "cuda/engine/reduce/states.cuh"
#include "cuda/engine/rows/chunk.cuh"

namespace eaves::cuda {

/// Finds a row in the arrays that have one element for each row.
struct RowPlace {
  const RowLaunch& launch;
  const Tile::Place& tile;
  /// Within the tile.
  int row;
  /// Whether this thread is the one to write the row's results.
  bool leads;

  [[nodiscard]] EAVES_DEVICE int64_t number() const { return tile.first_row + row; }
  [[nodiscard]] EAVES_DEVICE int64_t offset(int array) const { return launch.rows.offset(number(), array); }
};

template <class Compute>
struct RowOp {
  using C = Compute;
  using State = SumState<C>;
  static constexpr int kReductions = 1;
  static constexpr unsigned kSummed = 0;
  static constexpr unsigned kShared = 0;
  static constexpr bool kMarks = false;
  /// How much of a segment a lane takes. Longer runs cost fewer instructions, and shorter ones give a row more
  /// threads.
  static constexpr int kRunBytes = 128;
  /// Light arithmetic has the registers to hold longer runs of 16-bit elements than kHeldColumns, in a
  /// job that reads nothing but its first operand and kShared. Such light jobs get kernels of their own.
  static constexpr int kHeldBytes = 0;
  /// A row that fills under so many percent of its teams' held columns takes runs of kRunBytes instead. On an
  /// H100 that took bf16 layer_norm of 1152 columns from 70% of a copy to over 90%.
  static constexpr int kLeastFill = 75;
  /// Heavy arithmetic has no registers for a run of f32, which is then staged.
  static constexpr bool kHoldsF32 = true;
  /// Whether measure() and write() both read an operand that is neither shared nor a part of what read() gives.
  static constexpr bool kReadsAgain = false;
  /// Arithmetic that holds several arrays at once takes smaller chunks, so as not to spill registers.
  static constexpr int kChunk = kChunkBytes / kWidth<C>;
  /// Whether rows of a chunk or two are common enough for the thread driver, which is much of a kernel's code.
  static constexpr bool kShortRows = true;

  /// How many of a row's first columns count, where the job is ragged.
  static EAVES_DEVICE int64_t visible(const RowPlace& /*place*/) { return std::numeric_limits<int64_t>::max(); }
};

template <class Op>
inline constexpr int kOperandsOf = std::bit_width(Op::kRead | Op::kWritten | Op::kSummed);

/// Calls write_run() for a lane's run, which starts at column `first` of `rows`, and then amends the marked
/// column if that is in the run. Asking each chunk would cost a warp as often as it has rows.
template <class Op>
EAVES_DEVICE void write_and_amend(const Op& op, const typename Op::Row& row, const RowLaunch& launch,
                                  std::byte* const* rows, int first, int columns, auto write_run) {
  if constexpr (Op::kMarks) {
    constexpr int kOut = log2_of(Op::kWritten);
    static_assert(Op::kWritten == 1U << kOut && Op::kSummed == 0 && !Op::kShortRows);
    using C = Op::C;
    const int column = op.marked(row);
    const bool is_own = column < columns && launch.run_has(column - first);
    // The result may take the first operand's place.
    const C result = is_own ? op.amend(load_as<C>({rows[0], launch.operands[0].type}, column), row) : 0;
    write_run();
    if (is_own) store_as({rows[kOut], launch.operands[kOut].type}, column, result);
  } else {
    write_run();
  }
}

/// Blocks poll their counters, so each has a cache line.
inline constexpr int kArrivalsPitch = kLineBytes / kWidth<uint32_t>;

template <class Op>
struct RowArgs {
  Op op;
  /// The split driver runs a kernel for each round, and one to finish. This many rounds are already known.
  int known_rounds;
  /// Its states: of each segment in this round, and of each row in each known round.
  Op::State* segment_states;
  const Op::State* row_states;
  /// The cooperative driver has segment_states for every round, and a counter for each group of blocks.
  uint32_t* arrivals;
  RowLaunch launch;
};

}  // namespace eaves::cuda
