// Batch invariance: a row has the same bits alone as among any others, wherever it lies.

#include <algorithm>
#include <numbers>
#include <numeric>

#include "support/batches.h"

namespace eaves::test {
namespace {

using enum DType;

TEST(Invariance, Softmaxes) {
  for_cases(120, [](Case& c) {
    const int64_t columns = draw_columns(c);
    const int form = c.note("softmax, log_softmax or logsumexp", c.pick({0, 0, 1, 2}));
    const DType type = draw_type(c);
    const DType result = c.pick({type, type, compute_type(type), draw_type(c)});
    const double scale = c.note("scale", c.pick({1.0, 1.0, 0.37, -1.3}));
    const bool causal = c.note("causal", c.chance(0.2));
    const bool masked = c.chance(0.35);
    const bool one_mask = c.chance(0.5);
    const bool ragged = c.chance(0.25);
    Samples samples(c, columns);
    const Array xs = samples.rows("x", type, {columns}, 3);
    const Array masks = samples.rows("mask", c.pick({boolean, type, compute_type(type, result)}), {columns});
    const Array all_lengths = samples.indices("lengths", 0, columns + 1);
    samples.expect_invariance(
        [&](Batch& batch) {
          const Array x = batch.rows(xs);
          const Array out = form == 2 ? batch.output("out", result, {}) : batch.output_for(x, result);
          SoftmaxOptions options{.scale = scale, .causal = causal};
          if (masked) options.mask = (one_mask ? batch.repeated(masks.select(0, 0)) : batch.rows(masks)).in();
          if (ragged) options.lengths = batch.rows(all_lengths).in();
          batch.run({out}, [&](const Context& context) {
            std::array{softmax, log_softmax, logsumexp}[form](x.in(), out.out(), options, context);
          });
        },
        {.from_end = causal});
  });
}

/// A GPU holds a few such rows in registers, and gives many a thread each. The f32 result shows any change.
TEST(Invariance, LogsumexpOfShortRows) {
  for_cases(24, [](Case& c) {
    const int64_t columns = c.note("columns", c.pick({12, 20, 25, 28, 32}));
    Samples samples(c, columns);
    const Array xs = samples.rows("x", c.pick({bf16, f16}), {columns}, 3);
    samples.expect_invariance([&](Batch& batch) {
      const Array x = batch.rows(xs);
      const Array out = batch.output("out", f32, {});
      batch.run({out}, [&](const Context& context) { logsumexp(x.in(), out.out(), {}, context); });
    });
  });
}

TEST(Invariance, SoftmaxBackward) {
  for_cases(50, [](Case& c) {
    const int64_t columns = draw_columns(c);
    const DType type = draw_type(c);
    const double scale = c.note("scale", c.pick({1.0, 0.37}));
    Samples samples(c, columns);
    const Array ys = samples.rows("y", type, {columns});
    const Array dys = samples.rows("dy", type, {columns});
    samples.expect_invariance([&](Batch& batch) {
      const Array y = batch.rows(ys);
      const Array dy = batch.rows(dys);
      const Array out = batch.output_for(c.chance(0.5) ? y : dy, type);
      batch.run({out}, [&](const Context& context) {
        softmax_backward(y.in(), dy.in(), out.out(), {.scale = scale}, context);
      });
    });
  });
}

TEST(Invariance, RmsNorm) {
  for_cases(60, [](Case& c) {
    const int64_t columns = draw_columns(c);
    const DType type = draw_type(c);
    const double eps = c.note("eps", c.pick({1e-6, 1e-6, 0.0}));
    const bool adds = c.chance(0.4);
    Samples samples(c, columns);
    const Array xs = samples.rows("x", type, {columns});
    const Array residuals = samples.rows("residual", c.pick({type, compute_type(type)}), {columns});
    const Array weights = samples.shared("weight", c.pick({type, compute_type(type)}), {columns});
    samples.expect_invariance([&](Batch& batch) {
      const Array x = batch.rows(xs);
      const Array weight = batch.shared(weights);
      const Array result = batch.output_for(x, type);
      const std::optional<Array> residual = adds ? std::optional(batch.rows(residuals)) : std::nullopt;
      batch.run({result, residual.value_or(result)}, [&](const Context& context) {
        rms_norm(x.in(), weight.in(), result.out(), {.eps = eps, .residual = out(residual)}, context);
      });
    });
  });
}

TEST(Invariance, LayerNormAndBothBackwardPasses) {
  for_cases(60, [](Case& c) {
    const int64_t columns = draw_columns(c);
    const DType type = draw_type(c);
    const int form = c.note("layer_norm, its backward or rms_norm's", c.pick({0, 1, 2}));
    Samples samples(c, columns);
    const Array xs = samples.rows("x", type, {columns});
    const Array dys = samples.rows("dy", type, {columns});
    const Array weights = samples.shared("weight", c.pick({type, compute_type(type)}), {columns});
    samples.expect_invariance([&](Batch& batch) {
      const Array x = batch.rows(xs);
      const Array dy = batch.rows(dys);
      const Array weight = batch.shared(weights);
      const Array sums = batch.shared(weights);
      const Array out = batch.output_for(form == 0 ? x : dy, type);
      batch.run({out}, [&](const Context& context) {
        if (form == 0) layer_norm(x.in(), weight.in(), weight.in(), out.out(), {}, context);
        if (form == 1)
          layer_norm_backward(dy.in(), x.in(), weight.in(), out.out(), sums.out(), {}, {}, context);
        if (form == 2) rms_norm_backward(dy.in(), x.in(), weight.in(), out.out(), sums.out(), {}, context);
      });
    });
  });
}

TEST(Invariance, CrossEntropy) {
  for_cases(40, [](Case& c) {
    const int64_t columns = draw_columns(c);
    const DType type = draw_type(c);
    const CrossEntropyOptions shared{.ignore_index = -1,
                                     .label_smoothing = c.note("label_smoothing", c.pick({0.0, 0.1})),
                                     .softcap = c.chance(0.3) ? std::optional(5.0) : std::nullopt};
    const bool differentiates = c.chance(0.7);
    Samples samples(c, columns);
    const Array xs = samples.rows("logits", type, {columns}, 3);
    const Array all_targets = samples.indices("targets", -1, columns - 1);
    samples.expect_invariance([&](Batch& batch) {
      const Array logits = batch.rows(xs);
      const Array targets = batch.rows(all_targets);
      const Array loss = batch.output("loss", compute_type(type), {});
      const Array gradient = differentiates ? batch.output_for(logits, type) : loss;
      batch.run({loss, gradient}, [&](const Context& context) {
        CrossEntropyOptions options = shared;
        if (differentiates) options.gradient = gradient.out();
        cross_entropy(logits.in(), targets.in(), loss.out(), options, context);
      });
    });
  });
}

TEST(Invariance, GateBackward) {
  for_cases(20, [](Case& c) {
    const int64_t columns = draw_columns(c);
    const DType type = draw_type(c);
    const GegluOptions options{c.pick({GeluApproximation::none, GeluApproximation::tanh})};
    Samples samples(c, columns);
    const Array gates = samples.rows("gate", type, {columns}, 3);
    const Array others = samples.rows("dy and up", type, {columns});
    samples.expect_invariance([&](Batch& batch) {
      const Array dy = batch.rows(others);
      const Array gate = batch.rows(gates);
      const Array up = batch.rows(others);
      const Array dgate = batch.output_for(dy, type);
      const Array dup = batch.output_for(gate, type);
      batch.run({dgate, dup}, [&](const Context& context) {
        geglu_backward(dy.in(), gate.in(), up.in(), dgate.out(), dup.out(), options, context);
      });
    });
  });
}

/// The parts as one array of (P, ...).
void merge_stacked(Batch& batch, const Array& all_values, const Array& all_lse, DType result, double base) {
  Order parts_first(batch.rank());
  std::iota(parts_first.begin(), parts_first.end(), 0);
  parts_first = joined({batch.rank()}, parts_first);
  const Order with_features = joined(parts_first, {batch.rank() + 1});
  const Array values = batch.rows(all_values, with_features).permuted(with_features);
  const Array lse = batch.rows(all_lse, parts_first).permuted(parts_first);
  const Array out = batch.output_for(values.select(0, 0), result);
  const Array out_lse = batch.output_for(lse.select(0, 0), lse.type());
  batch.run({out, out_lse}, [&](const Context& context) {
    merge_attention(values.in(), lse.in(), out.out(), out_lse.out(), {.base = base}, context);
  });
}

void merge_listed(Batch& batch, const Array& all_values, const Array& all_lse, DType result, double base) {
  const Array first_value = batch.rows(all_values.select(1, 0));
  const Array first_lse = batch.rows(all_lse.select(1, 0));
  std::vector values{first_value.in()};
  std::vector lse{first_lse.in()};
  for (int64_t part = 1; part < all_values.size(1); ++part) {
    values.push_back(batch.rows(all_values.select(1, part)).in());
    lse.push_back(batch.rows(all_lse.select(1, part)).in());
  }
  const Array out = batch.output_for(first_value, result);
  const Array out_lse = batch.output_for(first_lse, first_lse.type());
  batch.run({out, out_lse}, [&](const Context& context) {
    merge_attention(std::span<const View>(values), lse, out.out(), out_lse.out(), {.base = base}, context);
  });
}

TEST(Invariance, MergeAttention) {
  for_cases(60, [](Case& c) {
    const int64_t parts = c.note("parts", c.extent(c.chance(0.7) ? 16 : 600));
    const int64_t most_features = most_elements() / 2 / parts;
    const int64_t features =
        c.note("features", c.extent(std::min<int64_t>(most_features, c.pick({256, 8192}))));
    const DType type = draw_type(c);
    const DType result = c.pick({type, compute_type(type)});
    const double base = c.note("base", c.pick({std::numbers::e, 2.0}));
    Samples samples(c, parts * features);
    const Array values = samples.rows("values", type, {parts, features});
    const Array lse = samples.rows("lse", compute_type(type), {parts}, 2);
    samples.expect_invariance([&](Batch& batch) {
      (parts <= 16 && c.chance(0.4) ? merge_listed : merge_stacked)(batch, values, lse, result, base);
    });
  });
}

/// How the tokens of a batch, each with some heads, become q or k.
struct HeadLayout {
  RopeLayout layout;
  /// Before the heads: the sequences that share these tokens' positions, if the batch has no axis for them.
  Shape copies;
  Order order;

  static HeadLayout draw(Case& c, const Batch& batch) {
    if (batch.rank() == 2)
      return c.pick<HeadLayout>({{RopeLayout::bshd, {}, {0, 1, 2, 3}}, {RopeLayout::bhsd, {}, {0, 2, 1, 3}}});
    const Shape copies{c.integer(1, 2)};
    return c.pick<HeadLayout>({{RopeLayout::thd, {}, {0, 1, 2}},
                               {RopeLayout::bshd, copies, {1, 0, 2, 3}},
                               {RopeLayout::bhsd, copies, {1, 2, 0, 3}}});
  }

  /// Every head of a token holds its sample.
  Array rows(Batch& batch, const Array& samples, int64_t heads) const {
    const Shape repeats = joined(copies, {heads});
    const auto around = [&](const Shape& middle) {
      return joined(joined({samples.size(0)}, middle), {samples.size(1)});
    };
    return batch.rows(samples.split_into(around(Shape(repeats.size(), 1))).broadcast_to(around(repeats)),
                      order);
  }
};

TEST(Invariance, Rope) {
  for_cases(60, [](Case& c) {
    const int64_t pairs = c.chance(0.6) ? c.pick({16, 32, 36, 64}) : c.extent(256);
    const int64_t features = 2 * c.note("pairs", pairs) + c.pick<int64_t>({0, 0, 0, 1, 8, 2 * pairs});
    const int64_t most_heads = c.pick({1, 4, 12});
    const int source = c.note("a row of the tables each, positions in them, or rope_at", c.pick({0, 1, 2, 2}));
    const bool interleaved = c.note("interleaved", c.chance(0.4));
    const bool backward = c.note("backward", c.chance(0.2));
    const DType type = draw_type(c);
    const DType table_type = c.pick({type, compute_type(type)});
    const auto frequencies =
        RopeFrequencies::yarn(static_cast<int>(2 * pairs), 1e4, {c.pick({1.0, 4.0}), 4096});
    Samples samples(c, most_heads * features);
    const Array heads = samples.rows("heads", type, {features});
    const Array cosines = samples.rows("cos", table_type, {pairs});
    const Array sines = samples.rows("sin", table_type, {pairs});
    const Array all_positions =
        samples.indices("positions", 0, source == 1 ? samples.count() - 1 : c.extent(int64_t{1} << 30));
    samples.expect_invariance(
        [&](Batch& batch) {
          const HeadLayout how = HeadLayout::draw(c, batch);
          const Array q = how.rows(batch, heads, c.extent_near(most_heads));
          const Array k = how.rows(batch, heads, c.extent(most_heads));
          const Array q_out = batch.output_for(q, type, how.order);
          const Array k_out = batch.output_for(k, type, how.order);
          const View cos = (source == 0 ? batch.rows(cosines) : batch.shared(cosines)).in();
          const View sin = (source == 0 ? batch.rows(sines) : batch.shared(sines)).in();
          const View positions = batch.rows(all_positions).in();
          const auto in = [&](const Array& array) { return array.permuted(how.order).in(); };
          const auto out = [&](const Array& array) { return array.permuted(how.order).out(); };
          batch.run({q_out, k_out}, [&](const Context& context) {
            if (source == 2) {
              return rope_at(in(q), in(k), frequencies, positions, how.layout, out(q_out), out(k_out),
                             {.interleaved = interleaved, .backward = backward}, context);
            }
            rope(in(q), in(k), cos, sin, how.layout, out(q_out), out(k_out),
                 {.positions = source == 1 ? std::optional(positions) : std::nullopt,
                  .rotary_dim = 2 * pairs,
                  .interleaved = interleaved,
                  .backward = backward},
                 context);
          });
        },
        {.least = 1, .most = 2});
  });
}

TEST(Invariance, Elementwise) {
  enum Operation : std::uint8_t { kAdd, kAddRow, kSwiglu, kConvert, kAxpy, kScal };
  for_cases(60, [](Case& c) {
    const Operation operation = c.pick({kAdd, kAddRow, kSwiglu, kSwiglu, kConvert, kConvert, kAxpy, kScal});
    c.note("add, add of a row, swiglu, copy, axpy or scal", int{operation});
    // BLAS takes only vectors, so there a row is one element.
    const bool vectors = operation == kAxpy || operation == kScal;
    const Shape row = vectors ? Shape{} : Shape{draw_columns(c)};
    const DType type = operation == kConvert ? c.pick(kAnyFloats) : draw_type(c);
    const DType result = operation == kConvert ? c.pick(kAnyFloats) : type;
    const double alpha = c.note("alpha", c.pick({0.37, -1.3}));
    Samples samples(c, count_of(row));
    const Array as = samples.rows("a", type, row, 3);
    const Array bs = samples.rows("b", type, row);
    samples.expect_invariance(
        [&](Batch& batch) {
          const Array a = batch.rows(as);
          const Array b = operation == kAddRow ? batch.repeated(bs.select(0, 0)) : batch.rows(bs);
          const Array out = vectors ? b : batch.output_for(a, result);
          batch.run({out}, [&](const Context& context) {
            switch (operation) {
              case kAdd:
              case kAddRow:
                return add(a.in(), b.in(), out.out(), context);
              case kSwiglu:
                return swiglu(a.in(), b.in(), out.out(), context);
              case kConvert:
                return copy(a.in(), out.out(), {.alpha = alpha}, context);
              case kAxpy:
                return axpy(alpha, a.in(), out.out(), context);
              case kScal:
                return scal(alpha, out.out(), context);
            }
          });
        },
        vectors ? RowAxes{.least = 1, .most = 1} : RowAxes{});
  });
}

}  // namespace
}  // namespace eaves::test
