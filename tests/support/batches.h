#pragma once

// The tools of the tests of batch invariance.

#include <algorithm>
#include <cstring>

#include "support/case.h"

namespace eaves::test {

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
inline int64_t most_elements() { return target().traits.max_elements / (on_cpu() ? 4 : 1); }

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
      const double far = type == DType::f64 ? 1e200 : 1e30;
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
inline int64_t draw_columns(Case& c) { return c.note("columns", c.extent(most_elements() / 2)); }

/// Mostly f32: rounding to 16 bits hides most changes in the order of a sum.
inline DType draw_type(Case& c) {
  using enum DType;
  return c.pick({f32, f32, f32, bf16, bf16, f16, f64});
}

}  // namespace eaves::test
