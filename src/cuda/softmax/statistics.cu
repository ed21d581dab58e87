// logsumexp and softmax_partials, which write nothing but each row's statistics.

#include "cuda/softmax/scores.cuh"

namespace eaves::cuda {
namespace {

template <class C>
struct Statistics : ScoresOp<C> {
  struct Row {};
  static constexpr unsigned kWritten = 0;
  /// With nothing to write, speed follows the bytes that a thread has in flight.
  static constexpr int kHeldBytes = 128;
  static constexpr int kLeastFill = 100;
  /// The logsumexp, or where there is a `total`, the peak.
  Output out;
  C* total;

  static EAVES_DEVICE Row begin(const RowPlace& /*place*/) { return {}; }

  EAVES_DEVICE void conclude(const SoftmaxState<C>& state, Row& /*row*/, const RowPlace& place,
                             int /*round*/) const {
    if (!place.leads) return;
    const auto [peak, sum] = state.partial;
    if (total == nullptr)
      return store_as(out, place.offset(kOut), std::isinf(peak) ? peak : peak + std::log(sum));
    static_cast<C*>(out.data)[place.offset(kOut)] = peak;
    total[place.offset(kTotal)] = sum;
  }
};

void run_statistics(const RowJob& job, const Scoring& scoring, const Output& out, void* total,
                    const Queue& queue) {
  with_type<float, double>(compute_type(job.operands[kX].type, out.type), [&]<class C>(std::type_identity<C>) {
    run_rows(Statistics<C>{ScoresOp<C>(scoring), out, static_cast<C*>(total)}, job, queue);
  });
}

}  // namespace

void run_logsumexp(const SoftmaxProblem& problem, const Queue& queue) {
  run_statistics(scores_job(problem), problem.scoring, problem.out, nullptr, queue);
}

void run(const SoftmaxPartialsProblem& problem, const Queue& queue) {
  const DType compute = compute_type(problem.x.type);
  // Each tile is a row of its own.
  const auto run_tiles = [&](int64_t first, int64_t count, int64_t columns) {
    const PerArray<3> tile_strides{problem.tile * problem.x_column_stride, problem.peak_tile_stride,
                                   problem.total_tile_stride};
    Axes<3> rows = problem.rows;
    add_axis(rows, count, tile_strides);
    // A block takes rows whose statistics are neighbours, so that it writes whole sectors.
    collapse(rows,
             problem.rows.inner_size() >= kWarp ? SoftmaxPartialsProblem::kPeak : SoftmaxPartialsProblem::kX);
    RowJob job;
    job.columns = columns;
    job.operands[kX] = {advanced(problem.x.data, first * tile_strides[0] * size_of(problem.x.type)),
                        problem.x.type, problem.x_column_stride};
    job.set_rows(rows, {kX, kOut, kTotal});
    Scoring scoring{};
    scoring.scale = problem.scale;
    run_statistics(job, scoring, {advanced(problem.peak, first * tile_strides[1] * size_of(compute)), compute},
                   advanced(problem.total, first * tile_strides[2] * size_of(compute)), queue);
  };
  const int64_t whole_tiles = problem.columns / problem.tile;
  run_tiles(0, whole_tiles, problem.tile);
  if (problem.columns % problem.tile != 0) run_tiles(whole_tiles, 1, problem.columns % problem.tile);
}

}  // namespace eaves::cuda
