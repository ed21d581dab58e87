// Softmax along an outer axis, where neighbouring rows are neighbours in memory: a pack holds one
// column of several rows.

#include <functional>

#include "cuda/softmax/softmax.cuh"

namespace eaves::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kColumns = 8;
constexpr int kAbreastThreads = 256;  // H100
/// The packs that a block reads side by side from each column.
constexpr int kAbreast = 8;  // H100

template <class T>
constexpr int kRows = kHeld<Compute<T>> / kColumns;

template <class T>
__global__ void __launch_bounds__(kMaxThreads) softmax_abreast(const __grid_constant__ SoftmaxArgs args) {
  using C = Compute<T>;
  constexpr int R = kRows<T>;
  __shared__ C shared[kMaxThreads];
  const Slice slice(args, (block_index() * args.teams.count() + args.teams.team()) * R, 0);
  const int first = args.teams.member() * kColumns;
  const int held = slice.count - first;
  const T* x = static_cast<const T*>(args.x.data) + slice.offset(args, SoftmaxTask::kX) + first * args.x_stride;
  begin_kernel();

  Pack<T, R> packs[kColumns];
#pragma unroll
  for (int k = 0; k < kColumns; ++k) packs[k] = k < held ? load<T, R>(x + k * args.x_stride) : Pack<T, R>{};
  admit_next_kernel();
  const auto scale = static_cast<C>(args.scoring.scale);
  const auto reduce = [&](C value, auto op) { return args.teams.reduce(value, op, shared); };
  Values<C, R> results[kColumns];
#pragma unroll
  for (int r = 0; r < R; ++r) {
    Values<C, kColumns> scores;
#pragma unroll
    for (int k = 0; k < kColumns; ++k)
      scores[k] = k < held ? rounded_product(widen(packs[k])[r], scale) : -kInfinity<C>;
    normalize<Mode::plain>(args, slice, false, scores, kColumns, reduce, std::identity{});
#pragma unroll
    for (int k = 0; k < kColumns; ++k) results[k][r] = scores[k];
  }
  T* out = static_cast<T*>(args.out.data) + slice.offset(args, SoftmaxTask::kOut) + first * args.out_stride;
#pragma unroll
  for (int k = 0; k < kColumns; ++k) {
    if (k < held) store(out + k * args.out_stride, narrow<T>(results[k]));
  }
}

template <class T>
bool try_abreast_of(const SoftmaxJob& job, const Queue& queue) {
  constexpr int R = kRows<T>;
  Axes<SoftmaxTask::kArrays> outer = job.rows;
  --outer.rank;
  const auto in_packs = [&](const void* data, int array, int64_t column_stride) {
    return job.rows.inner_stride(array) == 1 && column_stride % R == 0 &&
           starts_aligned(data, kWidth<T>, outer, array, R);
  };
  if (job.rows.inner_size() % R != 0 || !in_packs(job.x.data, SoftmaxTask::kX, job.x_stride) ||
      !in_packs(job.out.data, SoftmaxTask::kOut, job.out_stride)) {
    return false;
  }
  const int most = queue.info().max_threads;
  const int abreast = power_of_two(job.rows.inner_size() / R, 1, kAbreast);
  if (job.columns > int64_t{kColumns} * most / abreast) return false;
  const int team = power_of_two(ceil_div<int64_t>(job.columns, kColumns), 1, most);
  const int threads = std::max(team * abreast, std::min<int>(most, kAbreastThreads));
  SoftmaxArgs args(job, job.columns);
  args.teams = Teams::of(threads, team, false);
  launch(softmax_abreast<T>, {ceil_div<int64_t>(args.row_count, threads / team * R), threads}, queue, args);
  return true;
}

}  // namespace

bool try_abreast(const SoftmaxJob& job, const Queue& queue) {
  if (job.mode() != Mode::plain || job.out.type != job.x.type) return false;
  return with_float(job.x.type, [&]<class T>(std::type_identity<T>) { return try_abreast_of<T>(job, queue); });
}

}  // namespace eaves::cuda
