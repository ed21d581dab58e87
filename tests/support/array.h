#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "eaves/view.h"
#include "support/formats.h"

namespace eaves::test {

using std::int64_t;
using Shape = std::vector<int64_t>;
using Bytes = std::vector<std::byte>;
/// Elements in C order, whatever the layout of their array.
using Values = std::vector<double>;

int64_t count_of(const Shape& shape);
Shape without(Shape shape, int axis);
Shape joined(Shape front, const Shape& back);
std::string text_of(const Shape& shape);

/// Where an array's elements lie in a buffer, counted in elements.
struct Layout {
  Shape shape;
  Shape strides;
  int64_t origin = 0;

  static Layout contiguous(const Shape& shape);
};

/// Memory on the target, and the host's copy that the tests read and write.
struct Buffer {
  Bytes host;
  std::shared_ptr<std::byte> memory;
  /// The parts that the running call was given as outputs.
  std::vector<Layout> writable;
  int width;
};

/// A strided view of a Buffer. Copies share the elements.
class Array {
 public:
  Array(std::string name, DType type, Layout layout, std::shared_ptr<Buffer> buffer);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] DType type() const { return type_; }
  [[nodiscard]] const Shape& shape() const { return layout_.shape; }
  [[nodiscard]] int rank() const { return static_cast<int>(shape().size()); }
  [[nodiscard]] int64_t size() const { return count_of(shape()); }
  /// A negative axis counts from the end.
  [[nodiscard]] int64_t size(int axis) const { return shape().at(axis < 0 ? axis + rank() : axis); }
  [[nodiscard]] std::string description() const;

  /// What to pass to an operation. Only elements passed through out() may change.
  [[nodiscard]] View in() const;
  [[nodiscard]] MutableView out() const;

  [[nodiscard]] Values values() const;
  [[nodiscard]] Bytes bits() const;
  void assign(const Values& values) const;
  void assign_bits(const Bytes& bits) const;
  void fill(double value) const;

  [[nodiscard]] Array slice(int axis, int64_t start, int64_t count, int64_t step = 1) const;
  /// Drops the axis.
  [[nodiscard]] Array select(int axis, int64_t index) const;
  [[nodiscard]] Array permuted(const Shape& axes) const;
  [[nodiscard]] Array axis_last(int axis) const;
  [[nodiscard]] Array broadcast_to(const Shape& shape) const;
  /// Splits or adds axes: each axis must be the product of some consecutive new ones.
  [[nodiscard]] Array split_into(const Shape& shape) const;

 private:
  [[nodiscard]] Array with(Layout layout) const;

  std::string name_;
  DType type_;
  Layout layout_;
  std::shared_ptr<Buffer> buffer_;
};

/// Copies the elements of a layout between two images of one buffer.
void copy_elements(const Layout& layout, int width, const Bytes& from, Bytes& to);

}  // namespace eaves::test
