// Softmax over short or odd rows that lie end to end, from shared memory.

#include <functional>

#include "cuda/device/stage.cuh"
#include "cuda/softmax/plan.h"
#include "cuda/softmax/scores.cuh"

namespace eaves::cuda {
namespace {

/// Enough for the rows that are too long for a warp, and too short to occupy two.
constexpr int kLongRun = 44;  // H100

/// A thread takes a run of at most K neighbouring columns, N at a time, so that its addresses differ by
/// constants.
template <class T, Mode M, int N, int K>
__global__ void __launch_bounds__(kStagedThreads, M != Mode::plain || kWidth<T> == 8 ? 5
                                                  : K == kHeld<float>                ? 7
                                                  : N > 1                            ? 6
                                                                                     : 5)
    softmax_staged(const __grid_constant__ RowArgsFor<M> args) {
  using C = Compute<T>;
  const int64_t first_row = block_index() * args.rows_per_block;
  const int rows = at_most(args.row_count - first_row, args.rows_per_block);
  const int run = args.run;
  const Comb comb{args.teams.member() * run, 1};
  const T* x = static_cast<const T*>(args.x.data) + first_row * args.slice;
  begin_kernel();
  T* staged = stage(dynamic_shared(), x, rows * args.slice);
  if (thread_index() == 0) {
    prefetch_span(x + args.rows_ahead * args.slice,
                  at_most(args.row_count - first_row - args.rows_ahead, rows) * args.slice);
  }
  admit_next_kernel();
  finish_staging();

  const auto reduce = [&](C value, auto op) { return reduce_lanes(value, op, args.teams.size()); };
#pragma unroll 1
  for (int base = 0; base < rows; base += args.teams.count()) {
    const Slice slice(args, first_row + base + args.teams.team(), 0);
    T* row = staged + (base + args.teams.team()) * args.slice + comb.member;
    const int held = std::min(run, slice.count - comb.member);
    const int seen = M == Mode::plain ? held : std::min(run, slice.visible(args) - comb.member);
    Values<C, K> scores;
    read_scores<N>(args, row, N, seen, run, scores);
    if constexpr (M != Mode::plain) apply_mask<T, C, K>(args, slice, comb, seen, scores);
    if (!normalize<M>(args, slice, comb.member == 0, scores, run, reduce, std::identity{})) continue;
    for_used<K / N, ceil_div(4, N)>(run / N, [&](int p) {
      if (p * N < held) store(row + p * N, narrow<T>(part_of<N>(scores, p)));
    });
  }
  if (args.writes_rows())
    unstage(static_cast<T*>(args.out.data) + first_row * args.slice, staged, rows * args.slice);
}

template <class T, Mode M, int N, int K>
void launch_staged(const SoftmaxJob& job, const Queue& queue) {
  const StagedPlan plan =
      plan_staged_rows({job.rows.count(), job.columns, N, K / N, true}, kWidth<T>, queue.info());
  RowArgsFor<M> args(job, job.columns);
  args.teams = Teams::of(kStagedThreads, plan.team, true);
  args.run = plan.run;
  args.rows_per_block = plan.rows_per_block;
  launch(softmax_staged<T, M, N, K>,
         {ceil_div<int64_t>(args.row_count, plan.rows_per_block), kStagedThreads,
          staged_bytes(plan.rows_per_block * args.slice * kWidth<T>)},
         queue, args);
}

template <class T>
bool try_staged_of(const SoftmaxJob& job, const Queue& queue) {
  constexpr int K = kHeld<Compute<T>>;
  // Runs of K would all start in one bank.
  const bool fits = job.columns <= kWarp * (K - 1);
  if (job.mode() != Mode::plain) {
    if (fits) launch_staged<T, Mode::general, 1, K>(job, queue);
    return fits;
  }
  // 16-bit data comes so fast that instructions count, and that a block's idle lanes do.
  if constexpr (kWidth<T> == 2) {
    if (job.columns > kWarp * (kLongRun - 1)) return false;
    if (job.columns % kLanes<T> == 0 && misalignment(job.x.data) == 0) {
      (fits ? launch_staged<T, Mode::plain, kLanes<T>, K>
            : launch_staged<T, Mode::plain, kLanes<T>, round_up(kLongRun, kLanes<T>)>)(job, queue);
    } else {
      (fits ? launch_staged<T, Mode::plain, 1, K> : launch_staged<T, Mode::plain, 1, kLongRun>)(job, queue);
    }
    return true;
  } else {
    if (fits) launch_staged<T, Mode::plain, 1, K>(job, queue);
    return fits;
  }
}

}  // namespace

bool try_staged(const SoftmaxJob& job, const Queue& queue) {
  const auto is_flat = [&](int array, int64_t stride) {
    const Axes<1> rows = axes_of(job.rows, array);
    return stride == 1 && rows.rank == 1 && rows.inner_stride(0) == job.columns;
  };
  if (job.columns == 0 || compute_type(job.x.type) != job.compute) return false;
  if (!is_flat(SoftmaxTask::kX, job.x_stride) || (job.stage == Stage::partials && job.tile < job.columns))
    return false;
  if (job.writes_rows() && (!is_flat(SoftmaxTask::kOut, job.out_stride) || job.out.type != job.x.type ||
                            misalignment(job.out.data) != misalignment(job.x.data))) {
    return false;
  }
  return with_float(job.x.type, [&]<class T>(std::type_identity<T>) { return try_staged_of<T>(job, queue); });
}

}  // namespace eaves::cuda
