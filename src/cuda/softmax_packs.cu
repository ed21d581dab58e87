// Softmax over contiguous rows, in aligned packs.

#include "cuda/device/row_group.cuh"
#include "cuda/softmax.cuh"

namespace eaves::cuda {
namespace {

/// Where a row takes one pack of each thread, a thread takes so many rows, to have enough in flight.
constexpr int kShortRows = 4;

template <bool Plain, class T, int Packs>
EAVES_DEVICE auto scores_of(const SoftmaxArgs& args, const Slice& slice, const SlicePacks<T>& places,
                            int visible, Pack<T> (&packs)[Packs]) {
  using C = Compute<T>;
  constexpr int N = kLanes<T>;
  Values<C, Packs * N> scores;
  const auto scale = static_cast<C>(args.scoring.scale);
  // Each branch starts from the packs, so that scores and a wide mask are never all held at once.
  const auto fill = [&](int p, auto adjust) {
    const auto values = widen(packs[p]);
#pragma unroll
    for (int i = 0; i < N; ++i) scores[p * N + i] = adjust(rounded_product(values[i], scale), i);
  };
  if (Plain || args.scoring.mask.data == nullptr) {
#pragma unroll
    for (int p = 0; p < Packs; ++p) fill(p, [](C score, int) { return score; });
  } else {
    switch_mask<T>(args.scoring.mask.type, [&]<class M>(std::type_identity<M>) {
      const M* mask = static_cast<const M*>(args.scoring.mask.data) + slice.offset(args, SoftmaxTask::kMask);
#pragma unroll
      for (int p = 0; p < Packs; ++p) {
        const auto pack = places.position(p) < visible ? load<M, N>(mask + places.position(p)) : Pack<M, N>{};
        keep_packed(packs[p]);
        fill(p, [&](C score, int i) { return masked(score, pack, i); });
      }
    });
  }
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    if (places.within(p, visible)) continue;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!places.holds(p, i, visible)) scores[p * N + i] = -kInfinity<C>;
    }
  }
  return scores;
}

template <class T, int Rows, int Packs, Mode M>
__global__ void __launch_bounds__(1024) softmax_packs(const __grid_constant__ SoftmaxArgs args) {
  using C = Compute<T>;
  constexpr int N = kLanes<T>;
  constexpr bool kPlain = M != Mode::general;
  const RowGroup group(args.group);
  const auto slice_of = [&](int r) {
    if (args.slices.value() == 1) return Slice(args, group.slice(r, Rows), 0);
    if (M == Mode::statistics && args.group.threads <= kWarp) {
      // Neighbouring groups take one tile of neighbouring rows, whose statistics are neighbours too.
      const auto [row_block, index] = args.slices.divide(block_index());
      return Slice(args, group.slice_in(row_block), index);
    }
    const auto [row, index] = args.slices.divide(group.slice(r, Rows));
    return Slice(args, row, index);
  };
  begin_kernel();

  SlicePacks<T> places[Rows];
  int visible[Rows];
  Pack<T> packs[Rows][Packs];
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    const Slice slice = slice_of(r);
    const T* x = static_cast<const T*>(args.x.data) + slice.offset(args, SoftmaxTask::kX);
    visible[r] = kPlain ? slice.count : slice.visible(args);
    if constexpr (Rows > 1) {
      places[r] = SlicePacks<T>(nullptr, group.member(), 0);
      packs[r][0] = places[r].first < visible[r] ? load(x + places[r].first) : Pack<T>{};
    } else {
      places[r] = SlicePacks<T>(x, group.member(), args.group.threads);
      places[r].read(x, visible[r], args.x_extent, packs[r]);
      if (group.member() == 0 && args.group.threads >= kWarp && (kPlain || visible[r] == slice.count))
        slice.prefetch_later<T>(args);
    }
  }
  admit_next_kernel();

  const auto reduce = [&](C value, auto op) { return reduce_lanes(value, op, group.lanes()); };
  const auto combine = [&](const Partial<C>& own) {
    if constexpr (Rows > 1) return own;
    return group.combine(own, Partial<C>{-kInfinity<C>, 0},
                         [](const Partial<C>& warp) { return merge_lanes(warp); });
  };
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    const Slice slice = slice_of(r);
    auto scores = scores_of<kPlain>(args, slice, places[r], visible[r], packs[r]);
    if (!normalize<M>(args, slice, group.member() == 0, scores, Packs * N, reduce, combine)) continue;
    T* out = static_cast<T*>(args.out.data) + slice.offset(args, SoftmaxTask::kOut);
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      Values<C, N> values;
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = scores[p * N + i];
      if constexpr (Rows > 1) {
        if (places[r].first < slice.count) store(out + places[r].first, narrow<T>(values));
      } else {
        places[r].write(out, slice.count, p, narrow<T>(values));
      }
    }
  }
}

template <class T>
bool try_packs_of(const SoftmaxJob& job, bool only_if_snug, const Queue& queue) {
  constexpr int N = kLanes<T>;
  constexpr int kPacks = kHeld<Compute<T>> / N;
  constexpr int kApplyThreads = 256;
  DeviceInfo device = queue.info();
  int64_t columns = job.columns;
  if (job.stage != Stage::whole) device.max_cluster = 1;
  if (job.stage == Stage::partials) columns = job.tile;
  if (job.stage == Stage::apply) {
    const int64_t most = (std::min(device.max_threads, int{kApplyThreads}) * kPacks - 1) * N;
    columns = round_up<int64_t>(ceil_div(columns, ceil_div(columns, most + N)), N);
    if (!starts_aligned(job.x.data, kWidth<T>, job.rows, SoftmaxTask::kX, N)) columns = std::min(columns, most);
  }
  const bool aligned = starts_aligned(job.x.data, kWidth<T>, job.rows, SoftmaxTask::kX, N) &&
                       (columns % N == 0 || columns == job.columns);
  const bool whole_packs = aligned && job.columns % N == 0;
  if (const Input& mask = job.scoring.mask; mask.data != nullptr) {
    if (!whole_packs || job.scoring.mask_column_stride != 1) return false;
    if (!starts_aligned(mask.data, size_of(mask.type), job.rows, SoftmaxTask::kMask, N)) return false;
  }

  const Mode mode = job.mode();
  const bool is_short = mode != Mode::statistics && whole_packs && columns <= kWarp * N;
  const RowShape shape{job.rows.count(), columns, N, is_short ? 1 : kPacks, aligned};
  const std::optional<RowPlan> plan = plan_rows(shape, device);

  constexpr int kCrowdedThreads = 512;  // H100
  const bool crowded =
      plan && plan->threads * plan->cluster > kCrowdedThreads && shape.rows >= device.multiprocessors;
  if ((!plan || (crowded && kWidth<T> == 2)) && try_long(job, queue)) return true;
  if (!plan) return false;
  const bool snug =
      whole_packs && 4 * columns >= int64_t{3} * plan->threads * plan->cluster * shape.packs_per_thread * N;
  if (only_if_snug && !snug) return false;

  SoftmaxArgs args(job, plan->cluster > 1 ? plan->slice : columns);
  args.group = *plan;
  if (plan->cluster > 1) args.slices = Divisor(plan->cluster);
  const int64_t groups = args.row_count * args.slices.value() / plan->cluster;
  Grid grid = plan->grid(groups, is_short ? kShortRows : 1);
  auto kernel =
      is_short ? softmax_packs<T, kShortRows, 1, Mode::general> : softmax_packs<T, 1, kPacks, Mode::general>;
  if (mode == Mode::plain) {
    kernel = is_short ? softmax_packs<T, kShortRows, 1, Mode::plain> : softmax_packs<T, 1, kPacks, Mode::plain>;
  } else if (mode == Mode::statistics) {
    kernel = softmax_packs<T, 1, kPacks, Mode::statistics>;
    if (plan->threads <= kWarp) grid.blocks = plan->grid(args.row_count).blocks * args.slices.value();
  }
  launch(kernel, grid, queue, args);
  return true;
}

}  // namespace

bool try_packs(const SoftmaxJob& job, bool only_if_snug, const Queue& queue) {
  if (job.columns == 0 || job.x_stride != 1 || compute_type(job.x.type) != job.compute) return false;
  if (job.writes_rows() && (job.out_stride != 1 || job.out.type != job.x.type ||
                            !equally_aligned(job.x.data, job.out.data, size_of(job.x.type), job.rows,
                                             SoftmaxTask::kX, SoftmaxTask::kOut))) {
    return false;
  }
  return with_float(job.x.type,
                    [&]<class T>(std::type_identity<T>) { return try_packs_of<T>(job, only_if_snug, queue); });
}

}  // namespace eaves::cuda
