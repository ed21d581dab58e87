#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>

#include "support/array.h"

namespace eaves::test {

/// The random choices of one case. The generator is spelled out, so that a seed means the same everywhere.
class Draws {
 public:
  /// For a fixed example: every array is contiguous and aligned.
  Draws() = default;
  explicit Draws(std::uint64_t seed);

  /// From low to high inclusive.
  int64_t integer(int64_t low, int64_t high);
  double uniform(double low, double high);
  bool chance(double probability) { return uniform(0, 1) < probability; }
  template <class Options>
  auto pick(const Options& options) {
    return std::data(options)[integer(0, std::ssize(options) - 1)];
  }
  template <class T>
  T pick(std::initializer_list<T> options) {
    return pick<std::initializer_list<T>>(options);
  }
  Shape permutation(int64_t count);

  /// About how many elements the case's largest array should have.
  [[nodiscard]] int64_t budget() const { return budget_; }
  /// A size from 1 to the limit, on a logarithmic scale.
  int64_t extent(int64_t limit);
  /// A size from half the limit to the limit.
  int64_t extent_near(int64_t limit);
  /// Mostly from `least` to 4, and now and then up to 16.
  int rank(int least = 0);
  /// Now and then empty.
  Shape shape(int rank, int64_t elements);
  Shape shape(int rank) { return shape(rank, budget_); }
  /// A shape that broadcasts to this one, with the same rank if `keep_rank`.
  Shape shrunk(Shape shape, bool keep_rank = false);

  /// Half of all cases are contiguous and aligned throughout. Only if `may_repeat` can strides be zero.
  Layout layout(const Shape& shape, bool may_repeat);

  void fill_bits(const Array& array);
  void fill_from(const Array& array, const Values& choices);
  void fill_normal(const Array& array, double deviation = 1, double mean = 0);
  /// One random line along an axis, and a random stretch of a line. Neither may be empty.
  Array some_line(const Array& array, int axis);
  Array some_stretch(const Array& line);

 private:
  enum class Style : std::uint8_t { dense, aligned_rows, wild };

  std::uint64_t next();
  int64_t styled(int64_t size, int64_t limit);

  std::uint64_t state_ = 0;
  int64_t budget_ = 0;
  Style style_ = Style::dense;
  bool round_sizes_ = false;
};

}  // namespace eaves::test
