// Softmax an element at a time: from shared memory for short or odd rows, and from global memory for
// other axes, strides and mixed types.

#include <functional>

#include "cuda/device/stage.cuh"
#include "cuda/softmax.cuh"

namespace eaves::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kElementThreads = 256;  // H100
/// A leaner kernel for short axes, so that more of its threads are resident.
constexpr int kFewHeld = 8;
constexpr int kStagedThreads = 128;
constexpr int kStagedRowsBytes = 16384;  // H100

/// A thread's columns are member, member + step, and so on.
struct Comb {
  int member;
  int step;

  /// How many of them lie below `count`; step is a power of two.
  [[nodiscard]] EAVES_DEVICE int below(int count) const {
    return (count - member + step - 1) >> __popc(step - 1);
  }
};

template <class C, int K, class T, class Stride>
EAVES_DEVICE void read_scores(const SoftmaxArgs& args, const T* x, Stride jump, int seen, int used,
                              Values<C, K>& scores) {
  Pack<T, 1> raw[K];
  for_used<K>(used, [&](int k) { raw[k] = k < seen ? load<T, 1>(x + k * jump) : Pack<T, 1>{}; });
  const auto scale = static_cast<C>(args.scoring.scale);
  for_used<K>(
      used, [&](int k) { scores[k] = k < seen ? rounded_product(widen<C>(raw[k])[0], scale) : -kInfinity<C>; });
}

template <class T, class C, int K>
EAVES_DEVICE void apply_mask(const SoftmaxArgs& args, const Slice& slice, const Comb& comb, int seen,
                             Values<C, K>& scores) {
  if (args.scoring.mask.data == nullptr) return;
  switch_mask<T, C>(args.scoring.mask.type, [&]<class M>(std::type_identity<M>) {
    const int64_t stride = args.scoring.mask_column_stride;
    const M* mask = static_cast<const M*>(args.scoring.mask.data) +
                    slice.offset(args, SoftmaxTask::kMask, stride) + comb.member * stride;
    for_used<K>(seen, [&](int k) {
      scores[k] = masked(scores[k], k < seen ? load<M, 1>(mask) : Pack<M, 1>{}, 0);
      mask += comb.step * stride;
    });
  });
}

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
    read_scores<C, K>(args, x + comb.member * args.x_stride, comb.step * args.x_stride, seen, K, scores);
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

/// A thread takes a run of neighbouring columns, so that its addresses differ by constants.
template <class T, Mode M>
__global__ void __launch_bounds__(kStagedThreads, M == Mode::plain ? 7 : 5)
    softmax_staged(const __grid_constant__ SoftmaxArgs args) {
  using C = Compute<T>;
  constexpr int K = kHeld<C>;
  const int64_t first_row = block_index() * args.rows_per_block;
  const int rows = at_most(args.row_count - first_row, args.rows_per_block);
  const int run = Comb{0, args.teams.size()}.below(args.slice);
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
    read_scores<C, K>(args, row, 1, seen, run, scores);
    if constexpr (M != Mode::plain) apply_mask<T, C, K>(args, slice, comb, seen, scores);
    if (!normalize<M>(args, slice, comb.member == 0, scores, run, reduce, std::identity{})) continue;
    for_used<K>(run, [&](int k) {
      if (k < held) store_value(row + k, scores[k]);
    });
  }
  if (args.writes_rows())
    unstage(static_cast<T*>(args.out.data) + first_row * args.slice, staged, rows * args.slice);
}

int held_by_thread(const SoftmaxJob& job) { return job.compute == DType::f64 ? kHeld<double> : kHeld<float>; }

/// How many rows a warp must take side by side for its accesses to be adjacent; 1 if a row's own are.
int rows_abreast(const SoftmaxJob& job) {
  if (std::abs(job.x_stride) <= std::abs(job.rows.inner_stride(SoftmaxTask::kX))) return 1;
  constexpr int kRunBytes = 64;
  return power_of_two(job.rows.inner_size(), 1, kRunBytes / size_of(job.x.type));
}

}  // namespace

bool try_staged(const SoftmaxJob& job, const Queue& queue) {
  const auto is_flat = [&](int array, int64_t stride) {
    const Axes<1> rows = axes_of(job.rows, array);
    return stride == 1 && rows.rank == 1 && rows.inner_stride(0) == job.columns;
  };
  const int held = held_by_thread(job);
  if (job.columns == 0 || job.columns > kWarp * held || compute_type(job.x.type) != job.compute) return false;
  if (!is_flat(SoftmaxTask::kX, job.x_stride) || (job.stage == Stage::partials && job.tile < job.columns))
    return false;
  if (job.writes_rows() && (!is_flat(SoftmaxTask::kOut, job.out_stride) || job.out.type != job.x.type ||
                            misalignment(job.out.data) != misalignment(job.x.data))) {
    return false;
  }
  SoftmaxArgs args(job, job.columns);
  const int team = power_of_two(ceil_div<int64_t>(job.columns, held), 1, kWarp);
  const int batch = kStagedThreads / team;
  const int row_bytes = args.slice * size_of(job.x.type);
  const int64_t spread = ceil_div<int64_t>(args.row_count, 4 * batch * queue.info().multiprocessors);
  args.teams = Teams::of(kStagedThreads, team, true);
  args.rows_per_block =
      batch * static_cast<int>(std::min<int64_t>(spread, ceil_div<int>(kStagedRowsBytes, batch * row_bytes)));
  with_float(job.x.type, [&]<class T>(std::type_identity<T>) {
    launch(job.mode() == Mode::plain ? softmax_staged<T, Mode::plain> : softmax_staged<T, Mode::general>,
           {ceil_div<int64_t>(args.row_count, args.rows_per_block), kStagedThreads,
            staged_bytes(args.rows_per_block * row_bytes)},
           queue, args);
  });
  return true;
}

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
    launch(few ? softmax_elements<T, kFewHeld> : softmax_elements<T, kHeld<Compute<T>>>, grid, queue, args);
  });
  return true;
}

}  // namespace eaves::cuda
