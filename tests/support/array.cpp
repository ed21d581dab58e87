#include "support/array.h"

#include <cstring>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "support/target.h"

namespace eaves::test {
namespace {

/// Calls visit(first index, first offset, count, stride) for each run along the last axis, in C order.
void for_each_run(const Layout& layout, const std::function<void(int64_t, int64_t, int64_t, int64_t)>& visit) {
  const int64_t count = count_of(layout.shape);
  int outer = static_cast<int>(layout.shape.size());
  int64_t length = 1;
  int64_t stride = 1;
  for (; outer > 0; --outer) {
    if (length == 1) stride = layout.strides[outer - 1];
    if (layout.shape[outer - 1] > 1 && layout.strides[outer - 1] != length * stride) break;
    length *= layout.shape[outer - 1];
  }
  Shape place(outer);
  int64_t offset = layout.origin;
  for (int64_t index = 0; index < count; index += length) {
    visit(index, offset, length, stride);
    for (int axis = outer - 1; axis >= 0; --axis) {
      offset += layout.strides[axis];
      if (++place[axis] < layout.shape[axis]) break;
      offset -= std::exchange(place[axis], 0) * layout.strides[axis];
    }
  }
}

void copy_run(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride, int64_t count,
              int64_t width) {
  if (to_stride == 1 && from_stride == 1) width *= std::exchange(count, 1);
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to + i * to_stride * width, from + i * from_stride * width, width);
}

}  // namespace

int64_t count_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

Shape without(Shape shape, int axis) {
  shape.erase((axis < 0 ? shape.end() : shape.begin()) + axis);
  return shape;
}

Shape joined(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

std::string text_of(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

Layout Layout::contiguous(const Shape& shape) {
  Layout layout{.shape = shape, .strides = shape};
  std::exclusive_scan(shape.rbegin(), shape.rend(), layout.strides.rbegin(), int64_t{1}, std::multiplies());
  return layout;
}

void copy_elements(const Layout& layout, int width, const Bytes& from, Bytes& to) {
  for_each_run(layout, [&](int64_t, int64_t offset, int64_t count, int64_t stride) {
    copy_run(&to[offset * width], stride, &from[offset * width], stride, count, width);
  });
}

Array::Array(std::string name, DType type, Layout layout, std::shared_ptr<Buffer> buffer)
    : name_(std::move(name)), type_(type), layout_(std::move(layout)), buffer_(std::move(buffer)) {}

std::string Array::description() const {
  return name_ + ": " + std::string(name_of(type_)) + text_of(shape()) + ", strides " +
         text_of(layout_.strides) +
         ", address % 256 = " + std::to_string(reinterpret_cast<std::uintptr_t>(in().data()) % 256);
}

View Array::in() const {
  const void* data = buffer_->memory.get() + layout_.origin * size_of(type_);
  return {data, type_, Dims(shape()), Dims(layout_.strides), target().traits.device};
}

MutableView Array::out() const {
  buffer_->writable.push_back(layout_);
  const View view = in();
  return {const_cast<void*>(view.data()), type_, view.shape(), view.strides(), view.device()};
}

Values Array::values() const {
  const int width = size_of(type_);
  Values values(size());
  for_each_run(layout_, [&](int64_t index, int64_t offset, int64_t count, int64_t stride) {
    for (int64_t i = 0; i < count; ++i)
      values[index + i] = decode(type_, &buffer_->host[(offset + i * stride) * width]);
  });
  return values;
}

Bytes Array::bits() const {
  const int width = size_of(type_);
  Bytes bits(size() * width);
  for_each_run(layout_, [&](int64_t index, int64_t offset, int64_t count, int64_t stride) {
    copy_run(&bits[index * width], 1, &buffer_->host[offset * width], stride, count, width);
  });
  return bits;
}

void Array::assign(const Values& values) const {
  const int width = size_of(type_);
  Bytes bits(values.size() * width);
  for (std::size_t i = 0; i < values.size(); ++i) encode(type_, values[i], &bits[i * width]);
  assign_bits(bits);
}

void Array::assign_bits(const Bytes& bits) const {
  const int width = size_of(type_);
  if (std::ssize(bits) != size() * width) throw std::logic_error("the wrong number of elements for " + name_);
  for_each_run(layout_, [&](int64_t index, int64_t offset, int64_t count, int64_t stride) {
    copy_run(&buffer_->host[offset * width], stride, &bits[index * width], 1, count, width);
  });
}

void Array::fill(double value) const {
  const int width = size_of(type_);
  Bytes element(width);
  encode(type_, value, element.data());
  for_each_run(layout_, [&](int64_t, int64_t offset, int64_t count, int64_t stride) {
    copy_run(&buffer_->host[offset * width], stride, element.data(), 0, count, width);
  });
}

Array Array::with(Layout layout) const { return {name_, type_, std::move(layout), buffer_}; }

Array Array::slice(int axis, int64_t start, int64_t count, int64_t step) const {
  if (axis < 0) axis += rank();
  Layout layout = layout_;
  layout.shape[axis] = count;
  layout.strides[axis] *= step;
  if (count_of(layout.shape) > 0) layout.origin += start * layout_.strides[axis];
  return with(layout);
}

Array Array::select(int axis, int64_t index) const {
  const Layout layout = slice(axis, index, 1).layout_;
  return with({without(layout.shape, axis), without(layout.strides, axis), layout.origin});
}

Array Array::permuted(const Shape& axes) const {
  Layout layout = layout_;
  for (int axis = 0; axis < rank(); ++axis) {
    layout.shape[axis] = layout_.shape[axes[axis]];
    layout.strides[axis] = layout_.strides[axes[axis]];
  }
  return with(layout);
}

Array Array::axis_last(int axis) const {
  Shape axes(rank());
  std::iota(axes.begin(), axes.end(), 0);
  return permuted(joined(without(axes, axis), {axis < 0 ? axis + rank() : axis}));
}

Array Array::broadcast_to(const Shape& shape) const {
  Layout layout{shape, Shape(shape.size()), layout_.origin};
  for (int axis = 0; axis < rank(); ++axis) {
    if (size(axis) != 1) layout.strides[shape.size() - rank() + axis] = layout_.strides[axis];
  }
  return with(layout);
}

Array Array::split_into(const Shape& shape) const {
  Layout layout{shape, Shape(shape.size()), layout_.origin};
  if (size() == 0) return with(layout);
  int source = rank();
  int64_t left = 1;
  int64_t stride = 0;
  for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0; --axis) {
    while (left == 1 && source > 0) {
      left = size(--source);
      stride = layout_.strides[source];
    }
    layout.strides[axis] = stride;
    stride *= shape[axis];
    left /= shape[axis];
  }
  return with(layout);
}

}  // namespace eaves::test
