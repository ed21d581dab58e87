// concat of short rows of elements up to four bytes, where most packs of the output mix pieces. A block
// stages its rows of every piece. A thread's packs lie whole rows apart, so it finds their sources once.

#include <numeric>

#include "cuda/device/stage.cuh"
#include "cuda/move/concat_staged.h"
#include "problem/move.h"

namespace eaves::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxPieces = 16;
constexpr int kMaxRowBytes = 2560;  // H100
/// A pass has at most a pack for each column, and two passes must fit.
constexpr int kMaxColumns = 1280;
/// Narrower elements need more passes to repay finding their sources.
template <class T>
constexpr int kTileBytes = kWidth<T> < 4 ? 32768 : 16384;  // H100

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
  Piece pieces[kMaxPieces];
};

template <class T>
__global__ void __launch_bounds__(kThreads) concat_staged(const __grid_constant__ StagedArgs<T> args) {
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
void join(const ConcatProblem& problem, const Queue& queue) {
  StagedArgs<T> args{};
  args.out = static_cast<T*>(problem.out);
  args.rows = problem.rows;
  args.columns = SmallDivisor(problem.columns);
  const int row_bytes = args.columns.value() * kWidth<T>;
  const int fold = kPackBytes / std::gcd(row_bytes, kPackBytes);
  args.pass_rows = fold * std::max(1, kThreads * kPackBytes / (fold * row_bytes));
  const int64_t spread = ceil_div(problem.rows, int64_t{2} * args.pass_rows * queue.info().multiprocessors);
  args.block_rows = args.pass_rows * static_cast<int>(std::min<int64_t>(
                                         spread, std::max(2, kTileBytes<T> / (args.pass_rows * row_bytes))));
  int shared_bytes = 0;
  for (const ConcatProblem::Piece& piece : problem.pieces) {
    const auto columns = static_cast<int>(piece.columns);
    args.pieces[args.piece_count++] = {static_cast<const T*>(piece.data), columns, shared_bytes};
    shared_bytes += staged_bytes(args.block_rows * columns * kWidth<T>);
  }
  // As many threads as leave none idle at the end of a pass.
  const int packs = args.pass_rows * row_bytes / kPackBytes;
  const int threads = round_up(ceil_div(packs, ceil_div(packs, kThreads)), kWarp);
  launch(concat_staged<T>, {ceil_div<int64_t>(problem.rows, args.block_rows), threads, shared_bytes}, queue,
         args);
}

}  // namespace

bool try_staged(const ConcatProblem& problem, const Queue& queue) {
  const auto is_dense = [](const ConcatProblem::Piece& piece) { return piece.row_stride == piece.columns; };
  if (problem.width > 4 || problem.columns > kMaxColumns || problem.columns * problem.width > kMaxRowBytes ||
      problem.pieces.size() > kMaxPieces || problem.out_row_stride != problem.columns ||
      misalignment(problem.out) != 0 || !std::ranges::all_of(problem.pieces, is_dense)) {
    return false;
  }
  with_width(problem.width, [&]<class T>(std::type_identity<T>) {
    if constexpr (kWidth<T> <= 4) join<T>(problem, queue);
  });
  return true;
}

}  // namespace eaves::cuda
