// Softmax over long rows, held in shared memory as they came. For 16-bit data that keeps three times the
// bytes on a multiprocessor that its registers do, at the price of computing each exponential twice.

#include "cuda/engine/rows/row_group.cuh"
#include "cuda/softmax/softmax.cuh"

namespace eaves::cuda {
namespace {

constexpr int kMaxThreads = 512;
/// Two such slices fit a multiprocessor.
constexpr int kSliceBytes = 110 << 10;  // H100

/// A thread copies and reads only its own packs, so the copies need no barrier.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 3) softmax_long(const __grid_constant__ SoftmaxArgs args) {
  using C = Compute<T>;
  constexpr int N = kLanes<T>;
  const RowGroup group(args.group);
  const auto [row, index] = args.slices.divide(block_index());
  const Slice slice(args, row, index);
  const T* x = static_cast<const T*>(args.x.data) + slice.offset(args, SoftmaxTask::kX);
  const SlicePacks<T> places(x, thread_index(), block_threads());
  T* held = reinterpret_cast<T*>(dynamic_shared() + RowPlan::kExchangeBytes + misalignment(x));
  begin_kernel();

#pragma unroll 4
  for (int at = places.first; at < slice.count; at += places.step) {
    if (at >= 0 && at + N <= slice.count) {
      copy_async(held + at, x + at);
    } else {
      store(held + at, load_some(x + at, -at, slice.count - at));
    }
  }
  commit_copies();
  admit_next_kernel();
  wait_copies();

  const auto scale = static_cast<C>(args.scoring.scale);
  const auto scores_at = [&](int at) {
    auto scores = widen(load(held + at));
#pragma unroll
    for (C& score : scores) score = rounded_product(score, scale);
    return scores;
  };
  Partial<C> own{-kInfinity<C>, 0};
#pragma unroll 2
  for (int p = 0; places.position(p) < slice.count; ++p) {
    auto scores = scores_at(places.position(p));
    if (!places.within(p, slice.count)) {
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = places.holds(p, i, slice.count) ? scores[i] : -kInfinity<C>;
    }
    C peak = own.peak;
#pragma unroll
    for (const C score : scores) peak = max_or_nan(peak, score);
    const C shift = shift_for(peak);
    own = {peak, own.total * fast_exp(own.peak - shift)};
#pragma unroll
    for (const C score : scores) own.total += fast_exp(score - shift);
  }
  const auto merge = [](const Partial<C>& lane) { return merge_lanes(lane); };
  const Partial<C> whole = group.combine(merge(own), Partial<C>{-kInfinity<C>, 0}, merge);

  const C shift = shift_for(whole.peak);
  T* out = static_cast<T*>(args.out.data) + slice.offset(args, SoftmaxTask::kOut);
  const auto write = [&](auto result_of) {
#pragma unroll 2
    for (int p = 0; places.position(p) < slice.count; ++p) {
      auto scores = scores_at(places.position(p));
#pragma unroll
      for (C& score : scores) score = result_of(score - shift);
      places.write(out, slice.count, p, narrow<T>(scores));
    }
  };
  if (args.form == SoftmaxForm::log_softmax) {
    const C log_total = whole.log_total();
    write([&](C shifted) { return shifted - log_total; });
  } else {
    const C inverse = whole.peak == -kInfinity<C> ? 0 : fast_inverse(whole.total);
    write([&](C shifted) { return fast_exp(shifted) * inverse; });
  }
}

}  // namespace

bool try_long(const SoftmaxJob& job, const Queue& queue) {
  const DeviceInfo& device = queue.info();
  const int width = size_of(job.x.type);
  if (job.mode() != Mode::plain || width == kWidth<double>) return false;
  const auto slice_bytes = [&](int cluster) {
    return round_up<int64_t>(ceil_div<int64_t>(job.columns * width, cluster), kPackBytes);
  };

  int cluster = 1;
  while (cluster < device.max_cluster && slice_bytes(cluster) > kSliceBytes) cluster *= 2;
  const int64_t shared_bytes = RowPlan::kExchangeBytes + slice_bytes(cluster) + kPackBytes;
  if (shared_bytes > device.max_shared_bytes) return false;

  const int threads =
      std::min<int>(device.max_threads, slice_bytes(cluster) > kSliceBytes / 2 ? kMaxThreads : kMaxThreads / 2);
  SoftmaxArgs args(job, slice_bytes(cluster) / width);
  args.group = {threads, cluster, args.slice};
  args.slices = Divisor(cluster);
  with_type<f16, bf16, float>(job.x.type, [&]<class T>(std::type_identity<T>) {
    launch(softmax_long<T>, {args.row_count * cluster, threads, static_cast<int>(shared_bytes), cluster}, queue,
           args);
  });
  return true;
}

}  // namespace eaves::cuda
