#include <algorithm>
#include <utility>

#include "core/axes.h"
#include "core/small_vector.h"
#include "eaves/softmax.h"
#include "ops/call.h"
#include "problem/softmax.h"

namespace eaves {
namespace {

int64_t tile_count(int64_t columns, int64_t tile) { return (columns / tile) + (columns % tile != 0 ? 1 : 0); }

/// The types in which statistics may be stored beside an array of this type.
Types statistics_for(DType type) { return type == DType::f64 ? Types(DType::f64) : kHalves | DType::f32; }

/// The stride of (..., T, M) partials along an axis of their rows, (..., M).
int64_t row_stride(const Argument& partials, int axis) {
  return partials.stride(axis == partials.rank() - 2 ? axis + 1 : axis);
}

/// Checks on the host that the groups lie inside a flat array, and apart.
void check_groups(const Argument& flat, const Argument& sizes, const Argument& offsets, int64_t tile) {
  const int64_t groups = sizes.size(0);
  SmallVector<std::pair<int64_t, int64_t>, 64> ranges(static_cast<std::size_t>(groups));
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t rows = sizes.index_at(group, 0);
    const int64_t columns = sizes.index_at(group, 1);
    if (rows < 0 || columns < 0)
      sizes.refuse("not be negative", text(Dims{rows, columns}, " for group ", group));
    const int64_t offset = offsets.index_at(0, group);
    const int64_t tiles = tile_count(columns, tile);
    int64_t count = 0;
    if (offset < 0 || __builtin_mul_overflow(tiles, rows, &count) || count > flat.size(0) - offset) {
      offsets.refuse(text("keep every group within the ", flat.size(0), " elements of ", flat.name()),
                     text(offset, " for group ", group, " of ", tiles, " tiles by ", rows, " rows"));
    }
    if (count > 0) ranges->emplace_back(offset, offset + count);
  }
  std::ranges::sort(*ranges);
  const auto clash =
      std::ranges::adjacent_find(*ranges, [](auto lower, auto upper) { return upper.first < lower.second; });
  if (clash != ranges->end()) {
    offsets.refuse("give groups that do not overlap", text("two that hold element ", std::next(clash)->first));
  }
}

SoftmaxGroupedProblem::Flat flat_of(const Target& array, const Argument& offsets) {
  return {.array = array.output(),
          .size = array.size(0),
          .stride = array.run_stride(),
          .offsets = offsets.input(),
          .offsets_stride = offsets.run_stride()};
}

}  // namespace

void softmax_partials(const View& x, const MutableView& peak, const MutableView& total,
                      const SoftmaxPartialsOptions& options, const Context& context) {
  const Call call("softmax_partials", x.device(), context);
  const Argument scores = call.input("x", x);
  const Target peaks = call.output("out[0] (peak)", peak);
  const Target totals = call.output("out[1] (total)", total);
  scores.require_type(kFloats);
  peaks.require_type(compute_type(x.dtype()));
  scores.require_rank_at_least(2);
  call.require_at_least("tile", options.tile, 1);
  const int rank = x.rank();
  const int64_t columns = scores.size(-1);
  Dims shape = x.shape();
  shape[rank - 2] = tile_count(columns, options.tile);
  shape[rank - 1] = scores.size(-2);
  peaks.require_shape(shape);
  totals.require_like(peaks);
  peaks.require_apart(scores, totals);
  totals.require_apart(scores);
  if (peaks.empty()) return;
  const auto strides_of = [&](int axis) {
    return PerArray<3>{scores.stride(axis), row_stride(peaks, axis), row_stride(totals, axis)};
  };
  call.run(SoftmaxPartialsProblem{
      .x = scores.input(),
      .peak = peak.data(),
      .total = total.data(),
      .scale = options.scale,
      .columns = columns,
      .tile = std::min(options.tile, columns),
      .x_column_stride = scores.run_stride(),
      .peak_tile_stride = peaks.stride(-2),
      .total_tile_stride = totals.stride(-2),
      .rows = loop_over<3>(x.shape(), rank - 1, SoftmaxPartialsProblem::kX, strides_of)});
}

void softmax_finalize(const View& peak, const View& total, const MutableView& out_peak,
                      const MutableView& out_inverse, const Context& context) {
  const Call call("softmax_finalize", peak.device(), context);
  const Argument peaks = call.input("peak", peak);
  const Argument totals = call.input("total", total);
  const Target row_peaks = call.output("out[0] (peak)", out_peak);
  const Target inverses = call.output("out[1] (inverse)", out_inverse);
  peaks.require_type(kFloats);
  const Types statistics = statistics_for(peak.dtype());
  totals.require_type(statistics);
  row_peaks.require_type(statistics);
  inverses.require_type(statistics);
  peaks.require_rank_at_least(2);
  totals.require_shape(peak.shape());
  const int tile_axis = peak.rank() - 2;
  const Dims shape = without(peak.shape(), tile_axis);
  row_peaks.require_shape(shape);
  inverses.require_shape(shape);
  row_peaks.require_apart_or_slice(peaks, tile_axis, 1);
  inverses.require_apart_or_slice(totals, tile_axis, 1);
  row_peaks.require_apart(totals, inverses);
  inverses.require_apart(peaks);
  if (row_peaks.empty()) return;
  const auto strides_of = [&](int axis) {
    return PerArray<4>{row_stride(peaks, axis), row_stride(totals, axis), row_peaks.stride(axis),
                       inverses.stride(axis)};
  };
  call.run(SoftmaxFinalizeProblem{
      .peak = peaks.input(),
      .total = totals.input(),
      .out_peak = row_peaks.output(),
      .out_inverse = inverses.output(),
      .tiles = peaks.size(tile_axis),
      .peak_tile_stride = peaks.stride(tile_axis),
      .total_tile_stride = totals.stride(tile_axis),
      .rows = loop_over<4>(shape, shape.size(), SoftmaxFinalizeProblem::kPeak, strides_of)});
}

void softmax_apply(const View& x, const View& peak, const View& inverse, const MutableView& out,
                   const SoftmaxApplyOptions& options, const Context& context) {
  const Call call("softmax_apply", x.device(), context);
  const Argument scores = call.input("x", x);
  const Argument peaks = call.input("peak", peak);
  const Argument inverses = call.input("inverse", inverse);
  const Target result = call.output("out", out);
  scores.require_type(kFloats);
  peaks.require_type(statistics_for(x.dtype()));
  inverses.require_type(statistics_for(x.dtype()));
  result.require_type(kFloats);
  scores.require_rank_at_least(1);
  peaks.require_shape(without(x.shape(), x.rank() - 1));
  inverses.require_shape(peak.shape());
  result.require_shape(x.shape());
  result.require_apart_or_same(scores);
  result.require_apart(peaks, inverses);
  if (result.empty()) return;
  const auto strides_of = [&](int axis) {
    return PerArray<4>{result.stride(axis), scores.stride(axis), peaks.stride(axis), inverses.stride(axis)};
  };
  call.run(
      SoftmaxApplyProblem{.x = scores.input(),
                          .peak = peaks.input(),
                          .inverse = inverses.input(),
                          .out = result.output(),
                          .scale = options.scale,
                          .columns = scores.size(-1),
                          .x_column_stride = scores.run_stride(),
                          .out_column_stride = result.run_stride(),
                          .rows = loop_over<4>(x.shape(), x.rank() - 1, SoftmaxApplyProblem::kX, strides_of)});
}

void softmax_finalize_grouped(const MutableView& peak, const MutableView& total, const View& sizes,
                              const View& peak_offsets, const View& total_offsets,
                              const SoftmaxFinalizeGroupedOptions& options, const Context& context) {
  const Call call("softmax_finalize_grouped", peak.device(), context);
  const Target peaks = call.output("peak", peak);
  const Target totals = call.output("total", total);
  const Argument groups = call.input("sizes", sizes);
  const Argument peak_starts = call.input("peak_offsets", peak_offsets);
  const Argument total_starts = call.input("total_offsets", total_offsets);
  peaks.require_type(kFloats);
  totals.require_type(statistics_for(peak.dtype()));
  groups.require_type(kIndices);
  peak_starts.require_type(kIndices);
  total_starts.require_type(kIndices);
  peaks.require_rank(1);
  totals.require_rank(1);
  if (groups.rank() != 2 || groups.size(1) != 2) groups.refuse_shape("have shape (G, 2)");
  peak_starts.require_shape({groups.size(0)});
  total_starts.require_shape(peak_offsets.shape());
  call.require_at_least("tile", options.tile, 1);
  peaks.require_apart(totals, groups, peak_starts, total_starts);
  totals.require_apart(groups, peak_starts, total_starts);
  if (call.on_cpu()) {
    check_groups(peaks, groups, peak_starts, options.tile);
    check_groups(totals, groups, total_starts, options.tile);
  }
  if (groups.empty() || peaks.empty() || totals.empty()) return;
  call.run(SoftmaxGroupedProblem{.peak = flat_of(peaks, peak_starts),
                                 .total = flat_of(totals, total_starts),
                                 .sizes = groups.input(),
                                 .sizes_stride = {groups.stride(0), groups.stride(1)},
                                 .groups = groups.size(0),
                                 .tile = options.tile});
}

}  // namespace eaves
