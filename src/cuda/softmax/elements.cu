// Softmax an element at a time, for any axis, stride and mix of types.

#include <functional>

#include "cuda/softmax/scores.cuh"

namespace eaves::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kElementThreads = 256;  // H100
/// A leaner kernel for short axes, so that more of its threads are resident.
constexpr int kFewHeld = 8;
/// In f64 the strides and the choice of types leave room for fewer scores.
template <class C>
constexpr int kManyHeld = kWidth<C> == 8 ? 12 : kHeld<C>;

/// In f64, x's type is known only at run time.
template <class T, int K>
__global__ void __launch_bounds__(kMaxThreads) softmax_elements(const __grid_constant__ SoftmaxArgs args) {
  using C = Compute<T>;
  __shared__ C shared[kMaxThreads];
  const auto [row_block, index] = args.slices.divide(block_index());
  const Slice slice(args, row_block * args.teams.count() + args.teams.team(), index);
  const Comb comb{args.teams.member(), args.teams.size()};
  begin_kernel();

  const int seen = comb.below(slice.visible(args));
  Values<C, K> scores;
  const auto read = [&]<class X>(std::type_identity<X>) {
    const X* x = static_cast<const X*>(args.x.data) + slice.offset(args, SoftmaxTask::kX, args.x_stride);
    read_scores<1>(args, x + comb.member * args.x_stride, comb.step * args.x_stride, seen, K, scores);
  };
  if constexpr (std::is_same_v<T, double>) {
    switch_float<C, false>(args.x.type, read);
  } else {
    read(std::type_identity<T>{});
    if (comb.member == 0 && comb.step >= kWarp && args.x_stride == 1 && seen > 0) slice.prefetch_later<T>(args);
  }
  admit_next_kernel();
  apply_mask<T, C, K>(args, slice, comb, seen, scores);
  const auto reduce = [&](C value, auto op) { return args.teams.reduce(value, op, shared); };
  if (!normalize(args, slice, comb.member == 0, scores, K, reduce, std::identity{})) return;

  const int held = comb.below(slice.count);
  switch_float<C, false>(args.out.type, [&]<class Out>(std::type_identity<Out>) {
    Out* out = static_cast<Out*>(args.out.data) + slice.offset(args, SoftmaxTask::kOut, args.out_stride) +
               comb.member * args.out_stride;
    for_used<K>(K, [&](int k) {
      if (k < held) store_value(out, scores[k]);
      out += comb.step * args.out_stride;
    });
  });
}

int held_by_thread(const SoftmaxJob& job) {
  return job.compute == DType::f64 ? kManyHeld<double> : kManyHeld<float>;
}

/// How many rows a warp must take side by side for its accesses to be adjacent; 1 if a row's own are.
int rows_abreast(const SoftmaxJob& job) {
  if (std::abs(job.x_stride) <= std::abs(job.rows.inner_stride(SoftmaxTask::kX))) return 1;
  constexpr int kRunBytes = 64;
  return power_of_two(job.rows.inner_size(), 1, kRunBytes / size_of(job.x.type));
}

}  // namespace

int64_t split_columns(const SoftmaxJob& job, const DeviceInfo& device) {
  const int abreast = rows_abreast(job);
  const int threads = std::min<int>(device.max_threads, abreast > 1 ? kMaxThreads : 256);
  // One pack less, so that a misaligned slice fits the same threads.
  return threads / abreast * held_by_thread(job) - (abreast > 1 ? 0 : kPackBytes / size_of(job.x.type));
}

bool try_elements(const SoftmaxJob& job, const Queue& queue) {
  const DeviceInfo& device = queue.info();
  const int abreast = rows_abreast(job);
  int64_t columns = job.stage == Stage::partials ? job.tile : job.columns;
  if (job.stage == Stage::apply) columns = std::min(columns, split_columns(job, device));
  const bool few = columns <= (abreast > 1 ? kFewHeld : kFewHeld * kWarp);
  const int64_t needed = ceil_div<int64_t>(columns, few ? kFewHeld : held_by_thread(job));
  if (needed > device.max_threads / abreast) return false;

  const int team = power_of_two(needed, 1, kMaxThreads);
  const int threads =
      std::max(team * abreast, std::min<int>(device.max_threads, abreast > 1 ? kElementThreads : 128));
  SoftmaxArgs args(job, columns);
  args.teams = Teams::of(threads, team, abreast == 1);
  args.rows_ahead *= 2;  // this kernel is slower to use what it asks for (H100)
  const Grid grid{ceil_div<int64_t>(args.row_count, threads / team) * args.slices.value(), threads};
  with_float(job.compute == DType::f64 ? DType::f64 : job.x.type, [&]<class T>(std::type_identity<T>) {
    launch(few ? softmax_elements<T, kFewHeld> : softmax_elements<T, kManyHeld<Compute<T>>>, grid, queue, args);
  });
  return true;
}

}  // namespace eaves::cuda
