#include "cuda/device/convert.cuh"
#include "cuda/device/index.cuh"
#include "cuda/select/plan.h"

namespace eaves::cuda {
namespace {

using enum TakeProblem::Array;

struct TakeArgs {
  const std::uint8_t* x;
  std::uint8_t* out;
  Input indices;
  int64_t length;
  int64_t index_bytes;
  int64_t run_bytes;
  int64_t runs;
  Divisor run_pieces;
  Extent readable;
  Indexer<3> offsets;
};

/// One of a thread's pieces, and the run that it lies in.
struct Piece {
  bool exists;
  int64_t number;
  Offsets<3> at;

  Piece() = default;
  EAVES_DEVICE Piece(const TakeArgs& args, int turn) {
    const auto [run, within] =
        args.run_pieces.divide((block_index() * kTakeUnroll + turn) * kTakeThreads + thread_index());
    exists = run < args.runs;
    number = within;
    at = args.offsets(run);
  }

  [[nodiscard]] EAVES_DEVICE int64_t index(const TakeArgs& args) const {
    return exists ? load_index(args.indices, at[kIndices]) : -1;
  }
  /// The run in x; null for an index out of range.
  [[nodiscard]] EAVES_DEVICE const std::uint8_t* source(const TakeArgs& args, int64_t index) const {
    return index >= 0 && index < args.length ? args.x + at[kX] + index * args.index_bytes : nullptr;
  }
};

template <class T>
__global__ void __launch_bounds__(kTakeThreads) take_aligned(const __grid_constant__ TakeArgs args) {
  Piece pieces[kTakeUnroll];
#pragma unroll
  for (int i = 0; i < kTakeUnroll; ++i) pieces[i] = Piece(args, i);
  admit_next_kernel();
  begin_kernel();
  int64_t indices[kTakeUnroll];
#pragma unroll
  for (int i = 0; i < kTakeUnroll; ++i) indices[i] = pieces[i].index(args);
  T bits[kTakeUnroll] = {};
#pragma unroll
  for (int i = 0; i < kTakeUnroll; ++i) {
    if (const auto* run = pieces[i].source(args, indices[i]))
      bits[i] = reinterpret_cast<const T*>(run)[pieces[i].number];
  }
#pragma unroll
  for (int i = 0; i < kTakeUnroll; ++i) {
    if (pieces[i].exists) reinterpret_cast<T*>(args.out + pieces[i].at[kOut])[pieces[i].number] = bits[i];
  }
}

__global__ void __launch_bounds__(kTakeThreads) take_shifted(const __grid_constant__ TakeArgs args) {
  using Bytes = Window<std::uint8_t>;
  admit_next_kernel();
  begin_kernel();
  Bytes windows[kTakeUnroll];
  std::uint8_t* targets[kTakeUnroll] = {};
#pragma unroll
  for (int i = 0; i < kTakeUnroll; ++i) {
    const Piece piece(args, i);
    if (!piece.exists) break;
    const std::uint8_t* from = piece.source(args, piece.index(args));
    std::uint8_t* to = args.out + piece.at[kOut];
    const int64_t start = piece.number * kPackBytes - misalignment(to);
    const int first = at_most(-start, kPackBytes);
    const int last = at_most(args.run_bytes - start, kPackBytes);
    if (from != nullptr && last > 0) {
      if (Bytes::fits(from + start, args.readable)) {
        windows[i].read(from + start);
      } else {
        windows[i].assign(load_some(from + start, first, last));
      }
    }
    if (last - first == kPackBytes) {
      targets[i] = to + start;
    } else {
      store_some(to + start, windows[i].pack(), first, last);
    }
  }
#pragma unroll
  for (int i = 0; i < kTakeUnroll; ++i) {
    if (targets[i] != nullptr) store(targets[i], windows[i].pack());
  }
}

}  // namespace

void run(const TakeProblem& problem, const Queue& queue) {
  const TakePlan plan = plan_take(problem);
  Extent readable = extent_of(problem.x, 1, problem.runs, kX, problem.run_bytes);
  const int64_t reach = (problem.length - 1) * problem.index_bytes;
  (reach < 0 ? readable.begin : readable.end) += reach;
  const TakeArgs args{.x = static_cast<const std::uint8_t*>(problem.x),
                      .out = static_cast<std::uint8_t*>(problem.out),
                      .indices = problem.indices,
                      .length = problem.length,
                      .index_bytes = problem.index_bytes,
                      .run_bytes = problem.run_bytes,
                      .runs = problem.runs.count(),
                      .run_pieces = Divisor(plan.run_pieces),
                      .readable = readable,
                      .offsets = Indexer(plan.runs)};
  if (plan.shifted) return launch(take_shifted, plan.grid, queue, args);
  with_width(plan.width,
             [&]<class T>(std::type_identity<T>) { launch(take_aligned<T>, plan.grid, queue, args); });
}

}  // namespace eaves::cuda
