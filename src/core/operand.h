#pragma once

// A Problem is what ops/ hands to a back end: checked, free of overlap beyond what its comment allows,
// and with at least one element to write. Strides count elements and may be zero or negative.
// The compute type is f64 if any float array of the call is f64, and otherwise f32.

#include <cstdint>

#include "eaves/dtype.h"
#include "eaves/view.h"

namespace eaves {

using std::int64_t;

/// permute_matrix splits two axes into five, and an underaligned element is moved along one more.
inline constexpr int kMaxAxes = kMaxRank + 4;

/// A loop nest over several arrays, outermost axis first. Unit axes are dropped and neighbours merged
/// where every array allows, but one axis always remains.
template <int Arrays>
struct Axes {
  int rank = 0;
  int64_t size[kMaxAxes];
  int64_t stride[Arrays][kMaxAxes];

  [[nodiscard]] int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= size[axis];
    return product;
  }
  [[nodiscard]] int64_t inner_size() const { return size[rank - 1]; }
  [[nodiscard]] int64_t inner_stride(int array) const { return stride[array][rank - 1]; }
};

/// An absent array has null data and zero strides.
struct Input {
  const void* data = nullptr;
  DType type = DType::f32;
};

struct Output {
  void* data = nullptr;
  DType type = DType::f32;
};

/// `value`, unless `data` points to an element of the compute type on the problem's device.
struct Factor {
  double value = 1;
  const void* data = nullptr;
};

template <class... Types>
constexpr DType compute_type(Types... types) {
  return ((types == DType::f64) || ...) ? DType::f64 : DType::f32;
}

}  // namespace eaves
