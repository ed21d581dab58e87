// concat: each thread fills packs of the output, so stores are whole however narrow the pieces are.

#include "cuda/backend.h"
#include "cuda/device/lookahead.cuh"
#include "cuda/device/source.cuh"
#include "cuda/device/stage.cuh"
#include "cuda/move/plan.h"

namespace eaves::cuda {
namespace {

/// As many as fit beside the rest in 4 KiB of kernel parameters.
constexpr int kMaxPieces = 96;

template <class T>
struct ConcatArgs {
  struct Piece {
    const T* data;
    int64_t row_stride;
    int64_t begin;
    int64_t end;
  };
  int64_t count;
  int lead;
  int piece_count;
  Divisor columns;
  int64_t rows;
  /// Block b prefetches `rows_per_block` rows from this many past its own; none if rows are long.
  int64_t rows_ahead;
  int rows_per_block;
  Piece pieces[kMaxPieces];
  Sink<T> out;
};

/// Where an element of the output comes from.
template <class T>
struct Origin {
  int64_t row;
  int piece;
  const T* address;
  /// The piece's elements in this row before this one, and from it on; both are cut to two packs.
  int before;
  int left;

  EAVES_DEVICE Origin(const ConcatArgs<T>& args, int64_t index) : piece(0) {
    const auto [index_row, column] = args.columns.divide(index);
    row = index_row;
#pragma unroll 1
    for (int span = args.piece_count; span > 1; span -= span / 2) {
      if (column >= args.pieces[piece + span / 2].begin) piece += span / 2;
    }
    enter(args.pieces[piece], column - args.pieces[piece].begin);
  }

  EAVES_DEVICE void enter(const ConcatArgs<T>::Piece& source, int64_t at) {
    address = source.data + row * source.row_stride + at;
    before = static_cast<int>(std::min<int64_t>(at, 2 * kLanes<T>));
    left = static_cast<int>(std::min<int64_t>(source.end - source.begin - at, 2 * kLanes<T>));
  }

  [[nodiscard]] EAVES_DEVICE bool holds_window() const {
    const int shift = misalignment(address) / kWidth<T>;
    return before >= shift && left >= (shift == 0 ? kLanes<T> : 2 * kLanes<T> - shift);
  }

  EAVES_DEVICE Pack<T> gather(const ConcatArgs<T>& args, int first, int last) {
    Pack<T> pack{};
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) {
      if (i < first || i >= last) continue;
      if (left == 0) {
        if (++piece == args.piece_count) {
          piece = 0;
          ++row;
        }
        enter(args.pieces[piece], 0);
      }
      pack.insert(i, load_bits(address++));
      --left;
    }
    return pack;
  }
};

/// On Blackwell, ptxas would spill to fit more blocks.
template <class T, int Unroll>
__global__ void __launch_bounds__(kConcatThreads, kArchitecture > kHopper ? 4 : 0)
    concat(const __grid_constant__ ConcatArgs<T> args) {
  constexpr int N = kLanes<T>;
  constexpr int kStep = kConcatThreads * N;
  const int64_t start = block_index() * (Unroll * kStep) + thread_index() * N - args.lead;
  const int left = at_most(args.count - start, Unroll * kStep);
  const auto first_of = [&](int u) { return u == 0 && start < 0 ? args.lead : 0; };
  const auto last_of = [&](int u) { return std::min(int{N}, left - u * kStep); };
  begin_kernel();

  if (args.rows_per_block > 0 && thread_index() < args.piece_count) {
    const auto& piece = args.pieces[thread_index()];
    const int64_t first = args.columns.divide(block_index() * (Unroll * kStep)).quotient + args.rows_ahead;
    const auto columns = static_cast<int>(piece.end - piece.begin);
    if (piece.row_stride == columns) {
      prefetch_span(piece.data + first * columns, at_most(args.rows - first, args.rows_per_block) * columns);
    }
  }
  Window<T> windows[Unroll];
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    if (last_of(u) <= 0) break;
    Origin<T> origin(args, start + u * kStep + first_of(u));
    if (N == 1 || (first_of(u) == 0 && origin.holds_window())) {
      windows[u].read(origin.address);
    } else {
      windows[u].assign(origin.gather(args, first_of(u), last_of(u)));
    }
  }
  admit_next_kernel();
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    if (last_of(u) > 0) args.out.write(start + u * kStep, windows[u].pack(), first_of(u), last_of(u));
  }
}

/// Returns the columns that it filled.
template <class T>
int64_t join(const ConcatProblem& problem, std::span<const ConcatProblem::Piece> pieces, T* out,
             const Queue& queue) {
  constexpr int kUnroll = 2;
  ConcatArgs<T> args{};
  int64_t columns = 0;
  for (const ConcatProblem::Piece& piece : pieces) {
    args.pieces[args.piece_count++] = {static_cast<const T*>(piece.data), piece.row_stride, columns,
                                       columns + piece.columns};
    columns += piece.columns;
  }
  const int64_t row_stride = problem.rows == 1 ? columns : problem.out_row_stride;
  const Axes<1> out_axes = axes_of(Axes<1>{2, {problem.rows, columns}, {{row_stride, 1}}}, 0);
  args.count = problem.rows * columns;
  args.lead = out_axes.rank == 1 ? misalignment(out) / kWidth<T> : 0;
  args.columns = Divisor(columns);
  constexpr int kBlockElements = kConcatThreads * kLanes<T> * kUnroll;
  args.rows = problem.rows;
  args.rows_ahead = lookahead(columns * kWidth<T>);
  if (kLanes<T> > 1 && columns <= 2 * kBlockElements)
    args.rows_per_block = static_cast<int>(ceil_div<int64_t>(kBlockElements, columns));
  args.out = {out, FlatOrder(out_axes)};
  launch(concat<T, kUnroll>, {ceil_div(args.count + args.lead, kBlockElements), kConcatThreads}, queue, args);
  return columns;
}

template <class T>
struct StagedArgs {
  struct Piece {
    const T* data;
    int columns;
    int shared_offset;
  };
  T* out;
  int64_t rows;
  SmallDivisor columns;
  /// A pass covers so many rows, which make a whole number of packs.
  int pass_rows;
  int block_rows;
  int piece_count;
  Piece pieces[kMaxStagedPieces];
};

/// Short rows of narrow elements, where most packs of the output mix pieces. A block stages its rows of every
/// piece. A thread's packs lie whole rows apart, so it finds their sources once.
template <class T>
__global__ void __launch_bounds__(kConcatThreads) concat_staged(const __grid_constant__ StagedArgs<T> args) {
  constexpr int N = kLanes<T>;
  const int64_t first_row = block_index() * args.block_rows;
  const int rows = at_most(args.rows - first_row, args.block_rows);
  begin_kernel();
#pragma unroll 1
  for (int p = 0; p < args.piece_count; ++p) {
    const auto& piece = args.pieces[p];
    stage(dynamic_shared() + piece.shared_offset, piece.data + first_row * piece.columns, rows * piece.columns);
  }
  admit_next_kernel();
  finish_staging();

  T* out = args.out + first_row * args.columns.value();
  const int pass = args.pass_rows * args.columns.value();
  const int count = rows * args.columns.value();
#pragma unroll 1
  for (int first = thread_index() * N; first < pass; first += block_threads() * N) {
    int source[N];
    int jump[N];
    auto [row, column] = args.columns.divide(first);
    int p = 0;
    while (column >= args.pieces[p].columns) column -= args.pieces[p++].columns;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto& piece = args.pieces[p];
      source[i] = piece.shared_offset + misalignment(piece.data + first_row * piece.columns) +
                  (row * piece.columns + column) * kWidth<T>;
      jump[i] = args.pass_rows * piece.columns * kWidth<T>;
      if (++column < piece.columns) continue;
      column = 0;
      if (++p < args.piece_count) continue;
      p = 0;
      ++row;
    }
    const auto next_pack = [&](int valid) {
      Pack<T> pack{};
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < valid) pack.insert(i, load_bits(reinterpret_cast<const T*>(dynamic_shared() + source[i])));
        source[i] += jump[i];
      }
      return pack;
    };
    int at = first;
#pragma unroll 2
    for (; at + N <= count; at += pass) store(out + at, next_pack(N));
    if (at < count) store_some(out + at, next_pack(count - at), 0, count - at);
  }
}

template <class T>
void join_staged(const ConcatProblem& problem, const StagedConcatPlan& plan, T* out, const Queue& queue) {
  StagedArgs<T> args{out, problem.rows, SmallDivisor(problem.columns), plan.pass_rows, plan.block_rows, 0, {}};
  for (const ConcatProblem::Piece& piece : problem.pieces) {
    const int i = args.piece_count++;
    args.pieces[i] = {static_cast<const T*>(piece.data), static_cast<int>(piece.columns),
                      plan.shared_offset[i]};
  }
  launch(concat_staged<T>, plan.grid, queue, args);
}

void move_each_piece(const ConcatProblem& problem, const Queue& queue) {
  void* out = problem.out;
  for (const ConcatProblem::Piece& piece : problem.pieces) {
    MoveProblem move{piece.data, out, problem.width, {}};
    push_axis(move.axes, problem.rows, {problem.out_row_stride, piece.row_stride});
    push_axis(move.axes, piece.columns, {1, 1});
    run(move, queue);
    out = advanced(out, piece.columns * problem.width);
  }
}

}  // namespace

void run(const ConcatProblem& problem, const Queue& queue) {
  if (moves_each_piece(problem, queue.info())) return move_each_piece(problem, queue);
  with_width(problem.width, [&]<class T>(std::type_identity<T>) {
    T* out = static_cast<T*>(problem.out);
    if constexpr (kWidth<T> <= 4) {
      if (const auto plan = plan_staged_concat(problem, queue.info()))
        return join_staged(problem, *plan, out, queue);
    }
    for (auto rest = problem.pieces; !rest.empty();) {
      const auto pieces = rest.first(std::min<std::size_t>(rest.size(), kMaxPieces));
      out += join(problem, pieces, out, queue);
      rest = rest.subspan(pieces.size());
    }
  });
}

}  // namespace eaves::cuda
