#include <algorithm>

#include "support/scores.h"
#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

int64_t tile_count(int64_t columns, int64_t tile) { return (columns + tile - 1) / tile; }

int64_t draw_tile(Case& c, int64_t columns) {
  return c.note("tile", c.chance(0.5) ? c.pick({32, 64, 128, 128, 256}) : c.extent(2 * columns));
}

DType statistics_type(Case& c, DType compute) {
  return compute == f64 ? f64 : c.pick({f32, f32, f32, f16, bf16});
}

/// The (..., T, M) shape of the partials of (..., M, N).
Shape partials_shape(const Shape& shape, int64_t tile) {
  return joined(Shape(shape.begin(), shape.end() - 2),
                {tile_count(shape.back(), tile), shape[shape.size() - 2]});
}

TEST(SoftmaxPartials, MatchTheReference) {
  for_cases(200, [](Case& c) {
    const Array x = c.input("x", c.pick(kFloats), c.shape(c.rank(2)));
    const DType compute = compute_type(x.type());
    const int64_t columns = x.size(-1);
    const int64_t tile = draw_tile(c, columns);
    const double scale = c.note("scale", c.pick({1.0, 0.125, 2.5}));
    const Array peak = c.output("peak", compute, partials_shape(x.shape(), tile));
    const Array total = c.output("total", compute, peak.shape());
    spoil_rows(c, x, -1, false);
    Values scores = x.values();
    for (double& score : scores) score *= scale;
    Values peaks;
    Expected totals(0);
    for (int64_t row = 0; row < x.size(); row += columns) {
      for (int64_t first = 0; first < columns; first += tile) {
        const RowTotal part =
            RowTotal::of(std::span(scores).subspan(row + first, std::min(tile, columns - first)));
        peaks.push_back(part.peak);
        totals.values.push_back(part.total);
        totals.slack.push_back(part.total > 0 ? part.total * exp_error(compute, std::abs(part.peak)) : 0);
      }
    }
    c.run([&](const Context& context) {
      softmax_partials(x.in(), peak.out(), total.out(), {.tile = tile, .scale = scale}, context);
    });
    c.expect(peak.axis_last(-2), peaks);
    c.expect_within(total.axis_last(-2), totals);
  });
}

/// Fills (..., T, M) partials. A hidden tile's total is NaN.
void fill_partials(Case& c, const Array& peak, const Array& total) {
  c.fill_normal(peak, 3, c.pick({0, 0, -200}));
  c.fill_from(total, {1, 1.5, 2.75, 7, 19.25, 100});
  for (int i = 0; i < 3 && peak.size() > 0; ++i) {
    if (c.chance(0.6)) continue;
    const int axis = c.pick({-1, -2});
    const int64_t line = c.integer(0, peak.size(axis) - 1);
    peak.select(axis, line).fill(-kInf);
    total.select(axis, line).fill(kNan);
  }
}

struct Finalized {
  Values peaks;
  Expected inverses;
};

Finalized finalize_reference(const Array& peak, const Array& total) {
  const int64_t tiles = peak.size(-2);
  const int64_t rows = count_of(without(peak.shape(), -2));
  const Values peaks = peak.axis_last(-2).values();
  const Values totals = total.axis_last(-2).values();
  Finalized result{Values(rows, -kInf), Expected(rows)};
  for (int64_t row = 0; row < rows; ++row) {
    double& highest = result.peaks[row];
    for (int64_t i = row * tiles; i < (row + 1) * tiles; ++i) highest = std::max(highest, peaks[i]);
    if (highest == -kInf) continue;
    Sum sum;
    for (int64_t i = row * tiles; i < (row + 1) * tiles; ++i) {
      if (peaks[i] != -kInf) sum.add(totals[i] * std::exp(peaks[i] - highest));
    }
    result.inverses.values[row] = 1 / sum.value();
    result.inverses.slack[row] = exp_error(compute_type(peak.type()), std::abs(highest)) / sum.value();
  }
  return result;
}

Work finalizing(const Array& peak, const Array& total, const Array& row_peak, const Array& inverse) {
  return [=](const Context& context) {
    softmax_finalize(peak.in(), total.in(), row_peak.out(), inverse.out(), context);
  };
}

TEST(SoftmaxFinalize, MatchesTheReference) {
  for_cases(200, [](Case& c) {
    const DType compute = c.chance(0.2) ? f64 : f32;
    const Shape shape = c.shape(c.rank(2));
    const Array peak = c.in_out("peak", statistics_type(c, compute), shape);
    const Array total = c.in_out("total", statistics_type(c, compute), shape);
    const bool in_place = c.note("in place", peak.size(-2) > 0 && c.chance(0.4));
    const Array row_peak = in_place ? peak.select(-2, 0) : c.output("row peak", compute, without(shape, -2));
    const Array inverse =
        in_place ? total.select(-2, 0) : c.output("inverse", statistics_type(c, compute), row_peak.shape());
    fill_partials(c, peak, total);
    const Finalized expected = finalize_reference(peak, total);
    c.run(finalizing(peak, total, row_peak, inverse));
    c.expect(row_peak, expected.peaks);
    c.expect_within(inverse, expected.inverses);
  });
}

TEST(SoftmaxFinalize, GivesOneOverTheSum) {
  Case c;
  const Array row_peak = c.output("row peak", f32, {1});
  const Array inverse = c.output("inverse", f32, {1});
  c.run(finalizing(c.given("peak", f32, {2, 1}, {1, 3}), c.given("total", f32, {2, 1}, {2, 4}), row_peak,
                   inverse));
  c.expect(row_peak, {3});
  c.expect(inverse, {0.23415527}, 1e-7);
}

TEST(SoftmaxApply, MatchesTheReference) {
  for_cases(150, [](Case& c) {
    const DType type = c.pick(kFloats);
    const Shape shape = c.shape(c.rank(1));
    const bool in_place = c.chance(0.25);
    const Array x = in_place ? c.in_out("x and out", type, shape) : c.input("x", type, shape);
    const Array out = in_place ? x : c.output("out", c.chance(0.7) ? type : c.pick(kFloats), shape);
    const Array peak = c.in_out("peak", statistics_type(c, compute_type(type)), without(shape, -1));
    const Array inverse = c.in_out("inverse", statistics_type(c, compute_type(type)), peak.shape());
    const double scale = c.note("scale", c.pick({1.0, 0.125, -0.75}));
    c.fill_from(peak, {4, 5.5, 7, 9.25});
    c.fill_from(inverse, {1, 0.5, 0.3, 0.01});
    if (peak.rank() > 0 && peak.size() > 0 && c.chance(0.3)) {
      const int64_t hidden = c.integer(0, peak.size(-1) - 1);
      peak.select(-1, hidden).fill(-kInf);
      inverse.select(-1, hidden).fill(0);
    }
    const Values xs = x.values();
    const Values peaks = peak.values();
    const Values inverses = inverse.values();
    Expected expected(x.size());
    for (int64_t i = 0; i < std::ssize(xs); ++i) {
      const int64_t row = i / shape.back();
      expected.values[i] = peaks[row] == -kInf ? 0 : std::exp(scale * xs[i] - peaks[row]) * inverses[row];
      expected.slack[i] = expected.values[i] * exp_error(compute_type(type), 10);
    }
    c.run([&](const Context& context) {
      softmax_apply(x.in(), peak.in(), inverse.in(), out.out(), {.scale = scale}, context);
    });
    c.expect_within(out, expected);
  });
}

TEST(SoftmaxSplit, ComposesIntoSoftmax) {
  for_cases(100, [](Case& c) {
    const Array x = c.input("x", c.pick(kFloats), c.shape(c.rank(2)));
    if (x.size() == 0) return;
    const DType compute = compute_type(x.type());
    const int64_t tile = draw_tile(c, x.size(-1));
    Masking masking;
    masking.scale = c.note("scale", c.pick({1.0, 0.125, -0.75}));
    const Array peak = c.output("peak", compute, partials_shape(x.shape(), tile));
    const Array total = c.output("total", compute, peak.shape());
    const Array out = c.output("out", x.type(), x.shape());
    spoil_rows(c, x, -1);
    c.run([&](const Context& context) {
      const Array row_peak = peak.select(-2, 0);
      const Array inverse = total.select(-2, 0);
      softmax_partials(x.in(), peak.out(), total.out(), {.tile = tile, .scale = masking.scale}, context);
      finalizing(peak, total, row_peak, inverse)(context);
      softmax_apply(x.in(), row_peak.in(), inverse.in(), out.out(), {.scale = masking.scale}, context);
    });
    const Values scores = masking.apply(x.values(), x.shape(), x.rank() - 1);
    c.expect_within(out, softmax_reference(Form::softmax, scores, x.size() / x.size(-1), compute));
  });
}

/// Lays out groups of these shapes in any order with gaps, and returns the length that they need.
int64_t place_groups(Case& c, const std::vector<Shape>& shapes, Values& offsets) {
  const bool gaps = c.chance(0.5);
  offsets.resize(shapes.size());
  int64_t end = 0;
  for (const int64_t group : c.permutation(std::ssize(shapes))) {
    offsets[group] = static_cast<double>(end);
    end += count_of(shapes[group]) + (gaps ? c.integer(0, 3) : 0);
  }
  return end;
}

Work finalizing_groups(const Array& peak, const Array& total, const Array& sizes, const Array& peak_offsets,
                       const Array& total_offsets, int64_t tile) {
  return [=](const Context& context) {
    softmax_finalize_grouped(peak.out(), total.out(), sizes.in(), peak_offsets.in(), total_offsets.in(),
                             {.tile = tile}, context);
  };
}

TEST(SoftmaxFinalizeGrouped, MatchesTheReference) {
  for_cases(120, [](Case& c) {
    const DType compute = c.chance(0.2) ? f64 : f32;
    const int64_t groups = c.chance(0.15) ? c.integer(30, 1500) : c.integer(0, 9);
    const int64_t tile = c.note("tile", c.pick({1, 7, 128}));
    std::vector<Shape> shapes;
    Values sizes;
    for (int64_t group = 0; group < groups; ++group) {
      const Shape& shape =
          shapes.emplace_back(c.shape(2, group == groups / 2 ? c.budget() : c.budget() / groups + 1));
      const int64_t columns = std::max<int64_t>(shape[0] * tile - c.integer(0, tile - 1), 0);
      sizes.insert(sizes.end(), {static_cast<double>(shape[1]), static_cast<double>(columns)});
    }
    Values peak_offsets;
    Values total_offsets;
    const Array peak = c.in_out("peak", statistics_type(c, compute), {place_groups(c, shapes, peak_offsets)});
    const Array total =
        c.in_out("total", statistics_type(c, compute), {place_groups(c, shapes, total_offsets)});
    const auto part = [&](const Array& flat, const Values& offsets, int64_t group) {
      return flat.slice(0, std::llround(offsets[group]), count_of(shapes[group])).split_into(shapes[group]);
    };
    for (int64_t g = 0; g < groups; ++g)
      fill_partials(c, part(peak, peak_offsets, g), part(total, total_offsets, g));

    Values peaks = peak.values();
    Expected totals(total.size());
    totals.values = total.values();
    for (int64_t g = 0; g < groups; ++g) {
      if (count_of(shapes[g]) == 0) continue;
      const Finalized group = finalize_reference(part(peak, peak_offsets, g), part(total, total_offsets, g));
      std::ranges::copy(group.peaks, peaks.begin() + std::llround(peak_offsets[g]));
      std::ranges::copy(group.inverses.values, totals.values.begin() + std::llround(total_offsets[g]));
      std::ranges::copy(group.inverses.slack, totals.slack.begin() + std::llround(total_offsets[g]));
    }
    c.run(finalizing_groups(peak, total, c.given("sizes", c.pick(kIndices), {groups, 2}, c.note("M, N", sizes)),
                            c.given("peak_offsets", c.pick(kIndices), {groups}, peak_offsets),
                            c.given("total_offsets", c.pick(kIndices), {groups}, total_offsets), tile));
    c.expect(peak, peaks);
    c.expect_within(total, totals);
  });
}

TEST(SoftmaxFinalizeGrouped, RefusesOrSkipsABadGroup) {
  // M, N and the two offsets of the first group; the second is sound.
  for (const Values& bad :
       {Values{1, 2, 3, 2}, Values{1, 2, 2, -1}, Values{-1, 2, 2, 2}, Values{1, -2, 2, 2},
        Values{0x1p32, 0x1p32, 2, 2}, Values{1, 2, 0x1p63 - 1024, 2}, Values{0x1p62, 4, 2, 2}}) {
    Case c;
    c.note("bad group", bad);
    const Array peak = c.in_out("peak", f32, {4}, {1, 3, 5, 7});
    const Array total = c.in_out("total", f32, {4}, {2, 4, 6, 8});
    const Work work = finalizing_groups(peak, total, c.given("sizes", i64, {2, 2}, {bad[0], bad[1], 1, 2}),
                                        c.given("peak_offsets", i64, {2}, {bad[2], 0}),
                                        c.given("total_offsets", i64, {2}, {bad[3], 0}), 1);
    if (on_cpu()) {
      c.expect_refusal("softmax_finalize_grouped: ", work);
      continue;
    }
    c.run(work);
    c.expect(peak, {3, 3, 5, 7});
    c.expect(total, {0.23415527, 4, 6, 8}, 1e-7);
  }
}

TEST(SoftmaxSplit, RefusesBadArguments) {
  Case c;
  const Array x = c.in_out("x", f32, {3, 8});
  const Array peak = c.in_out("peak", f32, {2, 3});
  const Array total = c.in_out("total", f32, {2, 3});
  const Array row_peak = c.in_out("row peak", f32, {3});
  const Array inverse = c.in_out("inverse", f32, {3});
  const auto splitting = [&](int64_t tile) -> Work {
    return [=](const Context& on) { softmax_partials(x.in(), peak.out(), total.out(), {.tile = tile}, on); };
  };
  c.expect_refusal("softmax_partials: tile ", splitting(0));
  c.expect_refusal("softmax_partials: out[0] ", splitting(3));
  c.expect_refusal("softmax_finalize: total ", finalizing(peak, total.slice(0, 0, 1), row_peak, inverse));
  c.expect_refusal<TypeError>("softmax_finalize: total ",
                              finalizing(peak, c.input("total", f64, {2, 3}), row_peak, inverse));
  c.expect_refusal("softmax_finalize: out[0] ", finalizing(peak, total, peak.select(0, 1), inverse));
  c.expect_refusal("softmax_finalize: out[0] ", finalizing(peak, total, inverse, inverse));
  c.expect_refusal("softmax_apply: inverse ", [&](const Context& context) {
    softmax_apply(x.in(), row_peak.in(), inverse.slice(0, 0, 2).in(), x.out(), {}, context);
  });
  const Array sizes = c.given("sizes", i32, {1, 2}, {1, 1});
  const Array offsets = c.given("offsets", i32, {1}, {0});
  c.expect_refusal("softmax_finalize_grouped: tile ",
                   finalizing_groups(row_peak, inverse, sizes, offsets, offsets, 0));
  c.expect_refusal("softmax_finalize_grouped: sizes ",
                   finalizing_groups(row_peak, inverse, offsets, offsets, offsets, 1));
}

}  // namespace
}  // namespace eaves::test
