#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <ranges>
#include <span>
#include <type_traits>

#include "eaves/device.h"
#include "eaves/dtype.h"

namespace eaves {

inline constexpr int kMaxRank = 16;

/// A shape, strides or a list of axes. More than kMaxRank values are a ValueError.
class Dims {
 public:
  Dims() = default;
  Dims(std::span<const std::int64_t> values);
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values.begin(), values.size())) {}

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + size_; }
  std::int64_t operator[](int i) const { return values_[static_cast<std::size_t>(i)]; }
  std::int64_t& operator[](int i) { return values_[static_cast<std::size_t>(i)]; }
  void push_back(std::int64_t value);
  friend bool operator==(const Dims&, const Dims&) = default;

 private:
  int size_ = 0;
  std::array<std::int64_t, kMaxRank> values_{};
};

/// The strides of a C-contiguous array of this shape.
Dims contiguous_strides(const Dims& shape);

/// An array that someone else owns. Strides count elements, and may be zero or negative.
template <class Void>
class BasicView {
 public:
  /// The general form, which checks that the sizes, the ranks and the alignment make sense.
  BasicView(Void* data, DType dtype, const Dims& shape, const Dims& strides, Device device = {});
  BasicView(Void* data, DType dtype, const Dims& shape, Device device = {})
      : BasicView(data, dtype, shape, contiguous_strides(shape), device) {}

  template <class T>
    requires std::convertible_to<T*, Void*>
  BasicView(T* data, const Dims& shape, const Dims& strides, Device device = {})
      : BasicView(data, dtype_of<std::remove_const_t<T>>, shape, strides, device) {}
  template <class T>
    requires std::convertible_to<T*, Void*>
  BasicView(T* data, const Dims& shape, Device device = {})
      : BasicView(data, dtype_of<std::remove_const_t<T>>, shape, device) {}

  /// A 1-D view of a span, a vector or an array.
  template <std::ranges::contiguous_range Range>
    requires(sizeof(std::ranges::range_value_t<Range>) <= 16 &&
             std::convertible_to<decltype(std::ranges::data(std::declval<Range&>())), Void*>)
  BasicView(Range&& range, Device device = {})
      : BasicView(std::ranges::data(range), Dims{std::ranges::ssize(range)}, device) {}

  /// A view of a strided std::mdspan, or of any class with its interface.
  template <class Mdspan>
    requires requires(const Mdspan& m) {
      { m.data_handle() } -> std::convertible_to<Void*>;
      m.stride(0);
    }
  BasicView(const Mdspan& span, Device device = {})
      : BasicView(span.data_handle(), per_axis(span.rank(), [&](auto axis) { return span.extent(axis); }),
                  per_axis(span.rank(), [&](auto axis) { return span.stride(axis); }), device) {}

  /// A view of a DLTensor. DLPack's struct has no tag, so it cannot be named here without its header.
  template <class Tensor>
    requires requires(const Tensor& tensor) { tensor.dtype.lanes; }
  BasicView(const Tensor& tensor);

  /// Whatever can be written can be read.
  template <class Other>
    requires(std::is_const_v<Void> && !std::is_const_v<Other>)
  BasicView(const BasicView<Other>& other)
      : data_(other.data()),
        dtype_(other.dtype()),
        device_(other.device()),
        shape_(other.shape()),
        strides_(other.strides()) {}

  [[nodiscard]] Void* data() const { return data_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const Dims& shape() const { return shape_; }
  [[nodiscard]] const Dims& strides() const { return strides_; }
  [[nodiscard]] int rank() const { return shape_.size(); }
  /// The number of elements.
  [[nodiscard]] std::int64_t size() const;
  /// The same data with the last two axes swapped.
  [[nodiscard]] BasicView transposed() const;

 private:
  template <class Get>
  static Dims per_axis(std::size_t rank, Get get) {
    Dims values;
    for (std::size_t axis = 0; axis < rank; ++axis) values.push_back(static_cast<std::int64_t>(get(axis)));
    return values;
  }

  Void* data_;
  DType dtype_;
  Device device_;
  Dims shape_;
  Dims strides_;
};

extern template class BasicView<const void>;
extern template class BasicView<void>;

using View = BasicView<const void>;
using MutableView = BasicView<void>;

/// A number, or a one-element array of the compute type that is read when the kernel runs.
class Scalar {
 public:
  Scalar(double value) : value_(value) {}
  /// A view of more or fewer than one element is a ValueError.
  Scalar(const View& element);
  Scalar(const MutableView& element) : Scalar(View(element)) {}

  /// The element's address, or null for a number.
  [[nodiscard]] const void* data() const { return data_; }
  [[nodiscard]] double value() const { return value_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] Device device() const { return device_; }

 private:
  double value_ = 0;
  const void* data_ = nullptr;
  DType dtype_ = DType::f64;
  Device device_;
};

}  // namespace eaves
