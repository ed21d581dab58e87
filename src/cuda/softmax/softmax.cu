// The softmaxes and their split form: the choice of kernel, and rows too long for any to hold.

#include "core/axes.h"
#include "cuda/softmax/finalize.h"
#include "cuda/softmax/plan.h"
#include "cuda/softmax/softmax.cuh"

namespace eaves::cuda {
namespace {

using Array = SoftmaxTask::Array;

/// Takes a problem's row axes, with its arrays in the given places and the others absent.
template <int Arrays>
void set_rows(SoftmaxJob& job, const Axes<Arrays>& rows, const Array (&places)[Arrays]) {
  job.rows.rank = 0;
  for (int i = 0; i < rows.rank; ++i) {
    PerArray<SoftmaxTask::kArrays> strides{};
    for (int array = 0; array < Arrays; ++array) strides[places[array]] = rows.stride[array][i];
    push_axis(job.rows, rows.size[i], strides);
  }
}

void lay_statistics_end_to_end(Axes<SoftmaxTask::kArrays>& rows) {
  int64_t stride = 1;
  for (int i = rows.rank - 1; i >= 0; --i) {
    rows.stride[Array::kPeak][i] = rows.stride[Array::kTotal][i] = stride;
    stride *= rows.size[i];
  }
}

bool try_kernels(const SoftmaxJob& job, const Queue& queue) {
  return try_packs(job, true, queue) || try_staged(job, queue) || try_packs(job, false, queue) ||
         try_abreast(job, queue) || try_elements(job, queue);
}

/// Reads the rows in slices, and then joins each row's slices into the given outputs: as a peak and an
/// inverse, or for partials as a peak and a total. `outputs` holds the outputs' strides along the rows.
void reduce_slices(SoftmaxJob job, const SoftmaxJob& outputs, const Queue& queue) {
  const int64_t rows = job.rows.count();
  const FinalForm form = job.stage == Stage::partials ? FinalForm::total : FinalForm::inverse;
  job.stage = Stage::partials;
  const int64_t longest = split_columns(job, queue.info());
  const int64_t even = ceil_div(job.columns, ceil_div(job.columns, longest));
  job.tile = std::min(longest, round_up<int64_t>(even, kPackBytes));
  const int64_t slices = ceil_div(job.columns, job.tile);
  const int64_t bytes = slices * rows * size_of(job.compute);
  const Scratch partials(queue, 2 * bytes);
  job.peak = {partials.as<std::byte>(), job.compute};
  job.total = {partials.as<std::byte>() + bytes, job.compute};
  job.peak_stride = job.total_stride = rows;

  lay_statistics_end_to_end(job.rows);

  using Final = SoftmaxFinalizeProblem;
  Axes<4> final_rows{job.rows.rank, {}, {}};
  std::copy_n(job.rows.size, job.rows.rank, final_rows.size);
  std::copy_n(job.rows.stride[Array::kPeak], job.rows.rank, final_rows.stride[Final::kPeak]);
  std::copy_n(job.rows.stride[Array::kTotal], job.rows.rank, final_rows.stride[Final::kTotal]);
  std::copy_n(outputs.rows.stride[Array::kPeak], job.rows.rank, final_rows.stride[Final::kOutPeak]);
  std::copy_n(outputs.rows.stride[Array::kTotal], job.rows.rank, final_rows.stride[Final::kOutInverse]);
  try_kernels(job, queue);
  finalize({{job.peak.data, job.compute},
            {job.total.data, job.compute},
            outputs.peak,
            outputs.total,
            slices,
            rows,
            rows,
            final_rows},
           form, queue);
}

/// Reads x twice: once for each row's statistics, and once to apply them.
void run_split(const SoftmaxJob& job, const Queue& queue) {
  const int64_t bytes = job.rows.count() * size_of(job.compute);
  const Scratch statistics(queue, 2 * bytes);
  SoftmaxJob apply = job;
  apply.stage = Stage::apply;
  apply.peak = {statistics.as<std::byte>(), job.compute};
  apply.total = {statistics.as<std::byte>() + bytes, job.compute};
  lay_statistics_end_to_end(apply.rows);
  reduce_slices(job, apply, queue);
  if (job.form == SoftmaxForm::logsumexp) apply.columns = 0;
  try_kernels(apply, queue);
}

SoftmaxJob job_for(Stage stage, const Input& x, int64_t columns, int64_t x_stride, double scale) {
  SoftmaxJob job;  // its axes are left unset, since clearing them shows in the cost of a call
  static_cast<SoftmaxTask&>(job) = {};
  job.stage = stage;
  job.x = x;
  job.columns = columns;
  job.x_stride = x_stride;
  job.scoring.scale = scale;
  return job;
}

}  // namespace

void run(const SoftmaxProblem& problem, const Queue& queue) {
  SoftmaxJob job = job_for(Stage::whole, problem.x, problem.columns, problem.x_column_stride, 1);
  job.form = problem.form;
  job.out = problem.out;
  job.out_stride = problem.out_column_stride;
  job.scoring = problem.scoring;
  job.compute = compute_type(problem.x.type, problem.out.type);
  set_rows(job, problem.rows, {Array::kOut, Array::kX, Array::kMask, Array::kLengths, Array::kCausalRow});
  // logsumexp reads once either way, and slices need not wait for each other as the blocks of a cluster do.
  const bool sliced = job.form == SoftmaxForm::logsumexp &&
                      is_better_sliced(job.rows.count(), job.columns, size_of(job.x.type), queue.info());
  if (sliced || !try_kernels(job, queue)) run_split(job, queue);
}

void run(const SoftmaxPartialsProblem& problem, const Queue& queue) {
  SoftmaxJob job = job_for(Stage::partials, problem.x, problem.columns, problem.x_column_stride, problem.scale);
  job.compute = compute_type(problem.x.type);
  job.tile = problem.tile;
  job.peak = {problem.peak, job.compute};
  job.total = {problem.total, job.compute};
  job.peak_stride = problem.peak_tile_stride;
  job.total_stride = problem.total_tile_stride;
  set_rows(job, problem.rows, {Array::kX, Array::kPeak, Array::kTotal});
  if (try_kernels(job, queue)) return;

  // Tiles too long to hold become rows of their own: first the whole ones, then the shorter last one.
  const int64_t whole_tiles = problem.columns / problem.tile;
  SoftmaxJob tiles = job;
  const int axis = tiles.rows.rank;
  push_axis(tiles.rows, whole_tiles, {});
  tiles.rows.stride[Array::kX][axis] = job.tile * job.x_stride;
  tiles.rows.stride[Array::kPeak][axis] = job.peak_stride;
  tiles.rows.stride[Array::kTotal][axis] = job.total_stride;
  tiles.columns = job.tile;
  reduce_slices(tiles, tiles, queue);

  job.columns -= whole_tiles * job.tile;
  if (job.columns == 0) return;
  job.x.data =
      static_cast<const std::byte*>(job.x.data) + whole_tiles * job.tile * job.x_stride * size_of(job.x.type);
  job.peak.data = static_cast<std::byte*>(job.peak.data) + whole_tiles * job.peak_stride * size_of(job.compute);
  job.total.data =
      static_cast<std::byte*>(job.total.data) + whole_tiles * job.total_stride * size_of(job.compute);
  reduce_slices(job, job, queue);
}

void run(const SoftmaxApplyProblem& problem, const Queue& queue) {
  SoftmaxJob job = job_for(Stage::apply, problem.x, problem.columns, problem.x_column_stride, problem.scale);
  job.out = problem.out;
  job.out_stride = problem.out_column_stride;
  job.peak = {const_cast<void*>(problem.peak.data), problem.peak.type};
  job.total = {const_cast<void*>(problem.inverse.data), problem.inverse.type};
  job.compute = compute_type(problem.x.type, problem.out.type, problem.peak.type, problem.inverse.type);
  set_rows(job, problem.rows, {Array::kOut, Array::kX, Array::kPeak, Array::kTotal});
  try_kernels(job, queue);
}

}  // namespace eaves::cuda
