#include "eaves/view.h"

#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "core/text.h"
#include "eaves/error.h"

namespace eaves {
namespace {

using std::int64_t;
using std::uint64_t;

/// Sizes and extents in bytes stay below this, so that sums of a few of them fit in 64 bits.
constexpr uint64_t kMaxBytes = uint64_t{1} << 60;

[[noreturn]] void refuse(std::string_view argument, std::string_view expected, std::string_view got) {
  throw ValueError(complaint("view", argument, expected, got));
}

[[noreturn]] void refuse_rank(int64_t rank) { refuse("rank", text("be from 0 to ", kMaxRank), text(rank)); }

/// Returns whether the shape holds any element. The other axes of an empty shape must fit too.
bool check_shape(const Dims& shape, int width) {
  auto bytes = static_cast<uint64_t>(width);
  bool has_elements = true;
  for (const int64_t size : shape) {
    if (size < 0) refuse("shape", "have no negative size", text(shape));
    if (size == 0) {
      has_elements = false;
    } else if (__builtin_mul_overflow(bytes, size, &bytes) || bytes >= kMaxBytes) {
      refuse("shape", "hold fewer than 2^60 bytes", text(shape));
    }
  }
  return has_elements;
}

void check_extent(const Dims& shape, const Dims& strides, int width) {
  const uint64_t limit = kMaxBytes >> std::countr_zero(static_cast<unsigned>(width));
  uint64_t extent = 0;
  for (int axis = 0; axis < shape.size(); ++axis) {
    const auto stride = static_cast<uint64_t>(strides[axis]);
    uint64_t reach = 0;
    if (__builtin_mul_overflow(strides[axis] < 0 ? -stride : stride, shape[axis] - 1, &reach) ||
        reach >= limit - extent) {
      refuse("strides", "span fewer than 2^60 bytes", text(strides, " for shape ", shape));
    }
    extent += reach;
  }
}

void check_address(const void* data, DType dtype) {
  if (data == nullptr) refuse("data", "point to the elements", "a null pointer");
  // Opaque elements, such as complex numbers, are often aligned to less than their width.
  const int alignment = dtype >= DType::bytes1 ? 1 : size_of(dtype);
  const auto excess = static_cast<int>(reinterpret_cast<std::uintptr_t>(data) & (alignment - 1U));
  if (excess != 0) {
    refuse("data", text("be aligned to ", alignment, " bytes for ", dtype),
           text("an address ", excess, " past that"));
  }
}

DType dtype_from(DLDataType type) {
  const auto is = [&](DLDataTypeCode code, int bits) {
    return type.code == code && type.bits == bits && type.lanes == 1;
  };
  if (is(kDLFloat, 32)) return DType::f32;
  if (is(kDLBfloat, 16)) return DType::bf16;
  if (is(kDLFloat, 16)) return DType::f16;
  if (is(kDLFloat, 64)) return DType::f64;
  if (is(kDLInt, 32)) return DType::i32;
  if (is(kDLInt, 64)) return DType::i64;
  if (is(kDLUInt, 8)) return DType::u8;
  if (is(kDLInt, 8)) return DType::i8;
  if (is(kDLBool, 8)) return DType::boolean;
  if (is(kDLFloat8_e4m3fn, 8)) return DType::e4m3;
  if (is(kDLFloat8_e5m2, 8)) return DType::e5m2;
  const int bits = type.bits * type.lanes;
  for (const DType opaque : {DType::bytes1, DType::bytes2, DType::bytes4, DType::bytes8, DType::bytes16}) {
    if (bits == 8 * size_of(opaque)) return opaque;
  }
  throw TypeError(complaint("view", "elements", "have 1, 2, 4, 8 or 16 bytes", text(bits, " bits")));
}

Device device_from(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu();
  if (device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged) {
    return Device::cuda(device.device_id);
  }
  refuse("device", "be the CPU or a CUDA GPU",
         text("DLPack device type ", static_cast<int>(device.device_type)));
}

Dims dims_from(const int64_t* values, int rank) {
  if (rank < 0) refuse_rank(rank);
  return std::span(values, static_cast<std::size_t>(rank));
}

Dims strides_from(const DLTensor& tensor) {
  if (tensor.strides == nullptr) return contiguous_strides(dims_from(tensor.shape, tensor.ndim));
  Dims strides = dims_from(tensor.strides, tensor.ndim);
  // Older CuPy divides a negative byte stride as an unsigned number: restore the sign that this drops.
  const int shift = std::countr_zero(static_cast<unsigned>(size_of(dtype_from(tensor.dtype))));
  for (int axis = 0; axis < strides.size(); ++axis) {
    const int64_t bytes = strides[axis] << shift;
    if (bytes < 0 && std::cmp_equal(static_cast<uint64_t>(bytes) >> shift, strides[axis])) {
      strides[axis] = bytes >> shift;
    }
  }
  return strides;
}

void* data_from(const DLTensor& tensor) {
  return tensor.data == nullptr ? nullptr : static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

/// In one pass: GCC clears the array with `rep stos`, whose start-up took 5% of a small call on an EPYC.
std::array<int64_t, kMaxRank> padded(std::span<const int64_t> values) {
  if (values.size() > kMaxRank) refuse_rank(std::ssize(values));
  std::array<int64_t, kMaxRank> all;
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = i < values.size() ? values[i] : 0;
  return all;
}

}  // namespace

Dims::Dims(std::span<const int64_t> values) : size_(static_cast<int>(values.size())), values_(padded(values)) {}

void Dims::push_back(int64_t value) {
  if (size_ == kMaxRank) refuse_rank(kMaxRank + 1);
  (*this)[size_++] = value;
}

Dims contiguous_strides(const Dims& shape) {
  check_shape(shape, 1);
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

template <class Void>
BasicView<Void>::BasicView(Void* data, DType dtype, const Dims& shape, const Dims& strides, Device device)
    : data_(data), dtype_(dtype), device_(device), shape_(shape), strides_(strides) {
  if (strides.size() != shape.size()) {
    refuse("strides", text("have one value for each axis of ", shape), text(strides));
  }
  if (check_shape(shape, size_of(dtype))) {
    check_extent(shape, strides, size_of(dtype));
    check_address(data, dtype);
  }
}

template <class Void>
template <class Tensor>
  requires requires(const Tensor& tensor) { tensor.dtype.lanes; }
BasicView<Void>::BasicView(const Tensor& tensor)
    : BasicView(data_from(tensor), dtype_from(tensor.dtype), dims_from(tensor.shape, tensor.ndim),
                strides_from(tensor), device_from(tensor.device)) {}

template <class Void>
int64_t BasicView<Void>::size() const {
  int64_t product = 1;
  for (const int64_t size : shape_) product *= size;
  return product;
}

template <class Void>
BasicView<Void> BasicView<Void>::transposed() const {
  const int last = rank() - 1;
  if (last < 1) {
    throw ValueError(complaint("transposed", "the view", "have at least 2 axes", text("shape ", shape_)));
  }
  BasicView result = *this;
  std::swap(result.shape_[last - 1], result.shape_[last]);
  std::swap(result.strides_[last - 1], result.strides_[last]);
  return result;
}

template class BasicView<const void>;
template class BasicView<void>;
template BasicView<const void>::BasicView(const DLTensor&);
template BasicView<void>::BasicView(const DLTensor&);

Scalar::Scalar(const View& element)
    : data_(element.data()), dtype_(element.dtype()), device_(element.device()) {
  if (element.size() != 1) {
    throw ValueError(complaint("scalar", "an array", "have one element", text("shape ", element.shape())));
  }
}

}  // namespace eaves
