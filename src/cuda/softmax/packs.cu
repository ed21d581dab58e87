// Softmax over contiguous rows, in aligned packs.

#include "cuda/engine/rows/row_group.cuh"
#include "cuda/softmax/plan.h"
#include "cuda/softmax/softmax.cuh"

namespace eaves::cuda {
namespace {

/// Where a row takes one pack of each thread, a thread takes so many rows, to have enough in flight.
constexpr int kShortRows = 4;

/// The packs that a thread holds of a longer row. With masks, f64 has no room for the last two.
template <class T>
constexpr int held_packs(Mode mode) {
  return kHeld<Compute<T>> / kLanes<T> - (kWidth<T> == 8 && mode == Mode::general ? 2 : 0);
}

template <bool Plain, class T, int Packs>
EAVES_DEVICE auto scores_of(const auto& args, const Slice& slice, const SlicePacks<T>& places, int visible,
                            Pack<T> (&packs)[Packs]) {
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
__global__ void __launch_bounds__(1024) softmax_packs(const __grid_constant__ RowArgsFor<M> args) {
  using C = Compute<T>;
  constexpr int N = kLanes<T>;
  constexpr bool kPlain = M != Mode::general;
  const RowGroup group(args.group);
  const auto slice_of = [&](int r) {
    if ((M == Mode::plain && Rows > 1) || args.slices.value() == 1) return Slice(args, group.slice(r, Rows), 0);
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
    places[r].forget();
    auto scores = scores_of<kPlain>(args, slice, places[r], visible[r], packs[r]);
    if (!normalize<M>(args, slice, group.member() == 0, scores, Packs * N, reduce, combine)) continue;
    places[r].forget();
    T* out = static_cast<T*>(args.out.data) + slice.offset(args, SoftmaxTask::kOut);
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      const auto values = part_of<N>(scores, p);
      if constexpr (Rows > 1) {
        if (places[r].first < slice.count) store(out + places[r].first, narrow<T>(values));
      } else {
        places[r].write(out, slice.count, p, narrow<T>(values));
      }
    }
  }
}

struct PackedRows {
  RowPlan group;
  /// Of a row, or of the slice of one that a group takes.
  int64_t columns;
  bool is_short;
};

template <class T, Mode M>
void launch_packs(const SoftmaxJob& job, const PackedRows& rows, const Queue& queue) {
  const RowPlan& plan = rows.group;
  RowArgsFor<M> args(job, plan.cluster > 1 ? plan.slice : rows.columns);
  args.group = plan;
  if (plan.cluster > 1) args.slices = Divisor(plan.cluster);
  Grid grid = plan.grid(args.row_count * args.slices.value() / plan.cluster, rows.is_short ? kShortRows : 1);
  auto kernel = softmax_packs<T, 1, held_packs<T>(M), M>;
  if constexpr (M != Mode::statistics) {
    if (rows.is_short) kernel = softmax_packs<T, kShortRows, 1, M>;
  } else if (plan.threads <= kWarp) {
    grid.blocks = plan.grid(args.row_count).blocks * args.slices.value();
  }
  launch(kernel, grid, queue, args);
}

template <class T>
bool try_packs_of(const SoftmaxJob& job, bool only_if_snug, const Queue& queue) {
  constexpr int N = kLanes<T>;
  const Mode mode = job.mode() == Mode::plain && job.rows.rank > 1 ? Mode::general : job.mode();
  DeviceInfo device = queue.info();
  if (job.stage != Stage::whole) device.max_cluster = 1;
  const bool rows_aligned = starts_aligned(job.x.data, kWidth<T>, job.rows, SoftmaxTask::kX, N);
  RowShape shape{job.rows.count(), job.columns, N, held_packs<T>(mode), rows_aligned};
  if (job.stage == Stage::partials) shape.columns = job.tile;
  if (job.stage == Stage::apply) shape.columns = apply_slice(shape, device);
  shape.aligned = rows_aligned && (shape.columns % N == 0 || shape.columns == job.columns);
  const bool whole_packs = shape.aligned && job.columns % N == 0;
  if (const Input& mask = job.scoring.mask; mask.data != nullptr) {
    if (!whole_packs || job.scoring.mask_column_stride != 1) return false;
    if (!starts_aligned(mask.data, size_of(mask.type), job.rows, SoftmaxTask::kMask, N)) return false;
  }

  const bool is_short = mode != Mode::statistics && whole_packs && shape.columns <= kWarp * N;
  if (is_short) shape.packs_per_thread = 1;
  const std::optional<RowPlan> plan = plan_rows(shape, device);
  if ((!plan || (kWidth<T> == 2 && is_crowded(shape, *plan, device))) && try_long(job, queue)) return true;
  if (!plan || (only_if_snug && !(whole_packs && is_snug(shape, *plan, mode == Mode::plain, device))))
    return false;

  const auto run = mode == Mode::plain     ? launch_packs<T, Mode::plain>
                   : mode == Mode::general ? launch_packs<T, Mode::general>
                                           : launch_packs<T, Mode::statistics>;
  run(job, {*plan, shape.columns, is_short}, queue);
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
