// Batch invariance: a row has the same bits alone as among any others, wherever it lies.

#include <algorithm>
#include <cstring>
#include <numbers>
#include <numeric>

#include "support/case.h"

namespace eaves::test {
namespace {

using enum DType;

/// The axes of an array from the outermost in memory to the innermost. Empty for C order.
using Order = Shape;

/// One call on rows drawn from the samples. Its arrays have the row axes first, and each lies in its own way.
class Batch {
 public:
  /// The bits first seen for each result and kind of row.
  using Known = std::vector<std::vector<Bytes>>;

  /// Row i is of kind `kinds[i]`, and holds that sample, counted round.
  Batch(Case& c, Shape shape, Shape kinds, Known& known)
      : c_(c),
        call_(c),
        shape_(std::move(shape)),
        kinds_(std::move(kinds)),
        known_(known),
        tidy_(c.chance(0.35)) {
    static_cast<Draws&>(call_) = Draws();  // its buffers are flat, and place() cuts the views
  }

  [[nodiscard]] int rank() const { return static_cast<int>(shape_.size()); }

  Array rows(const Array& samples, const Order& order = {}) {
    const Array array =
        place(samples.name(), samples.type(), joined(shape_, without(samples.shape(), 0)), order);
    const Bytes all = samples.bits();
    const int64_t row_bytes = std::ssize(all) / samples.size(0);
    Bytes bits(kinds_.size() * row_bytes);
    for (int64_t row = 0; row < std::ssize(kinds_); ++row)
      std::memcpy(&bits[row * row_bytes], &all[kinds_[row] % samples.size(0) * row_bytes], row_bytes);
    array.assign_bits(bits);
    return array;
  }

  /// An array that all rows share.
  Array shared(const Array& whole) {
    const Array array = place(whole.name(), whole.type(), whole.shape(), {});
    array.assign_bits(whole.bits());
    return array;
  }

  /// One row for all: mostly broadcast, and otherwise written out.
  Array repeated(const Array& row) {
    return c_.chance(0.7) ? shared(row) : rows(row.broadcast_to(joined({1}, row.shape())));
  }

  Array output(const std::string& name, DType type, const Shape& row, const Order& order = {}) {
    return place(name, type, joined(shape_, row), order, true);
  }

  /// An output of the input's shape: now and then the input itself.
  Array output_for(const Array& input, DType type, const Order& order = {}) {
    const bool in_place = call_.note("in place", type == input.type() && c_.chance(0.25));
    return in_place ? input : place("out for " + input.name(), type, input.shape(), order, true);
  }

  void run(const std::vector<Array>& results, const Work& work) {
    call_.run(work);
    known_.resize(results.size());
    for (std::size_t i = 0; i < results.size() && !call_.failed(); ++i) compare(results[i], known_[i]);
    if (call_.failed()) c_.fail("A batch of " + text_of(shape_) + " rows failed.");
  }

 private:
  Array place(const std::string& name, DType type, const Shape& shape, Order order, bool guarded = false) {
    // The elements of the widest vector, in the narrowest type.
    constexpr int64_t kWidest = 64;
    const auto rank = std::ssize(shape);
    if (!tidy_ && rank > 2 && c_.chance(0.25)) order = joined(c_.permutation(rank - 1), {rank - 1});
    for (int64_t axis = std::ssize(order); axis < rank; ++axis) order.push_back(axis);
    Shape padded(rank);
    Shape back(rank);
    for (int64_t depth = 0; depth < rank; ++depth) {
      const int64_t size = shape[order[depth]];
      const int64_t gap = depth == rank - 1 ? c_.pick<int64_t>({0, 0, c_.integer(1, 7), 16 - size % 16})
                                            : int64_t{size > 2 && c_.chance(0.2)};
      padded[depth] = size + (tidy_ ? 0 : gap);
      back[order[depth]] = depth;
    }
    const int64_t offset = tidy_ || c_.chance(0.4) ? 0 : c_.integer(1, kWidest - 1);
    // The CPU's buffers end on a boundary, where the others' start on one.
    const int64_t end = offset + count_of(padded);
    const int64_t length = on_cpu() ? (end + kWidest - 1) / kWidest * kWidest : end;
    // Outputs have guard bytes, and inputs end with their allocation, so that a read past them is caught.
    const Array buffer = guarded ? call_.output(name, type, {length}) : call_.input(name, type, {length});
    const Array flat = buffer.slice(0, offset, count_of(padded));
    Array array = rank == 0 ? flat.select(0, 0) : flat.split_into(padded).permuted(back);
    for (int axis = 0; axis < rank; ++axis) array = array.slice(axis, 0, shape[axis]);
    call_.note("viewed as", array.description());
    return array;
  }

  /// Between a result's row axes and its last axis lie only repeats, such as the heads of a token.
  void compare(const Array& result, std::vector<Bytes>& known) {
    const int64_t width = size_of(result.type());
    const int64_t bytes = (result.rank() > rank() ? result.size(-1) : 1) * width;
    const Bytes bits = result.bits();
    const int64_t repeats = std::ssize(bits) / bytes / std::ssize(kinds_);
    known.resize(std::max(std::ssize(known), std::ranges::max(kinds_) + 1));
    for (int64_t line = 0; line < std::ssize(kinds_) * repeats; ++line) {
      const std::byte* got = &bits[line * bytes];
      Bytes& first = known[kinds_[line / repeats]];
      if (first.empty()) first.assign(got, got + bytes);
      if (std::memcmp(got, first.data(), bytes) == 0) continue;
      for (int64_t at = 0; at < bytes; at += width) {
        if (std::memcmp(got + at, &first[at], width) == 0) continue;
        const Values both{decode(result.type(), got + at), decode(result.type(), &first[at])};
        if (std::isnan(both[0]) && std::isnan(both[1])) continue;
        return call_.fail((testing::Message() << "Row " << line / repeats << ", column " << at / width << " of "
                                              << result.name() << " is " << both[0] << ", but was " << both[1]
                                              << " earlier in this batch or in the first.")
                              .GetString());
      }
    }
  }

  Case& c_;
  Case call_;
  Shape shape_;
  Shape kinds_;
  Known& known_;
  bool tidy_;
};

/// A quarter of its usual limit already takes the CPU through every plan.
int64_t most_elements() { return target().traits.max_elements / (on_cpu() ? 4 : 1); }

struct RowAxes {
  int least = 0;
  int most = 3;
  /// A row's result follows its distance from the end of the last row axis, as under `causal`.
  bool from_end = false;
};

/// A few rows of each argument, from which batches of every size are drawn.
class Samples {
 public:
  /// A row of the largest argument has about `row_elements`.
  Samples(Case& c, int64_t row_elements) : c_(c), row_elements_(row_elements) {
    const int64_t elements = most_elements();
    // A real GPU turns to its plans for large calls only past the usual limit.
    const bool huge = !on_cpu() && !target().traits.emulated && c.chance(0.08);
    const int64_t budget = huge ? 4 * elements : elements / c.pick({1, 4, 16, 16, 64});
    const int64_t most_rows = std::max<int64_t>(4096, elements / 32);
    largest_ = c.extent_near(std::min(budget / row_elements, most_rows));
    largest_ = c.note("rows of the first batch", std::max<int64_t>(largest_, 2));
    count_ = std::min<int64_t>(largest_, 64);
  }

  [[nodiscard]] int64_t count() const { return count_; }

  Array shared(const std::string& name, DType type, const Shape& shape, double deviation = 1) {
    const Array array = store_.output(name, type, shape);
    if (is_float(type)) {
      c_.fill_normal(array, deviation);
    } else {
      c_.fill_from(array, {0, 1, 1});
    }
    return array;
  }

  /// Some hold extremes, so that a rare path which one row takes shows if it changes the others.
  Array rows(const std::string& name, DType type, const Shape& row, double deviation = 1) {
    const Array array = shared(name, type, joined({count_}, row), deviation);
    for (int spoiled = is_float(type) && count_ > 2 ? c_.pick({0, 0, 1, 3}) : 0; spoiled > 0; --spoiled) {
      const double far = type == f64 ? 1e200 : 1e30;
      c_.some_stretch(c_.some_line(array, -1)).fill(c_.pick({-kInf, -kInf, kInf, kNan, far, 1 / far, -0.0}));
    }
    return array;
  }

  Array indices(const std::string& name, int64_t low, int64_t high) {
    Values values(count_);
    for (double& value : values) value = static_cast<double>(c_.integer(low, high));
    return store_.given(name, c_.pick(kIndices), {count_}, values);
  }

  /// Calls body(batch) for the largest batch, which holds every sample, and then for smaller ones.
  void expect_invariance(const std::function<void(Batch&)>& body, const RowAxes& axes = {}) {
    Batch::Known known;
    const int64_t tens = std::min(largest_, c_.integer(10, 99));
    for (const int64_t rows : Shape{largest_, c_.extent(largest_), tens, 2, 1, 1}) {
      const Shape shape = draw_shape(rows, axes);
      Shape kinds(count_of(shape));
      for (int64_t row = 0; row < std::ssize(kinds); ++row) {
        const int64_t run = shape.empty() ? 1 : shape.back();
        kinds[row] = axes.from_end                   ? std::min(run - 1 - row % run, row_elements_)
                     : known.empty() && row < count_ ? row
                                                     : c_.integer(0, count_ - 1);
      }
      Batch batch(c_, shape, kinds, known);
      body(batch);
      if (c_.failed()) return;
    }
  }

 private:
  /// At least so many rows, and not many more.
  Shape draw_shape(int64_t rows, const RowAxes& axes) {
    const int rank = std::clamp(c_.pick({0, 1, 1, 2, 2, 3}), std::max(axes.least, int{rows > 1}), axes.most);
    Shape shape(rank);
    for (int left = rank; const int64_t axis : c_.permutation(rank)) {
      shape[axis] = --left == 0 ? rows : c_.extent(std::llround(std::sqrt(rows)));
      rows = (rows + shape[axis] - 1) / shape[axis];
    }
    return shape;
  }

  Case& c_;
  Case store_;
  int64_t row_elements_;
  int64_t largest_;
  int64_t count_;
};

/// From 1 to as many as leave room for two rows.
int64_t draw_columns(Case& c) { return c.note("columns", c.extent(most_elements() / 2)); }

/// Mostly f32: rounding to 16 bits hides most changes in the order of a sum.
DType draw_type(Case& c) { return c.pick({f32, f32, f32, bf16, bf16, f16, f64}); }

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
