#pragma once

// Whether strided arrays share bytes. The question is NP-complete, so the search has a budget.

#include <cstdint>

#include "eaves/view.h"

namespace eaves {

/// The bytes of an array, and the range [begin, end) that holds them, which is empty if the array is.
struct Footprint {
  Footprint(const void* data, int width, const Dims& shape, const Dims& strides)
      : shape(&shape),
        strides(&strides),
        width(width),
        begin(reinterpret_cast<std::uintptr_t>(data)),
        end(begin + static_cast<std::uintptr_t>(width)) {
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 0) {
        begin = end = 0;
        return;
      }
      // Unsigned, since the strides of an empty array are unchecked.
      (strides[axis] < 0 ? begin : end) +=
          static_cast<std::uintptr_t>(strides[axis]) * static_cast<std::uintptr_t>((shape[axis] - 1) * width);
    }
  }

  [[nodiscard]] bool empty() const { return begin == end; }
  [[nodiscard]] bool range_meets(const Footprint& other) const {
    return begin < other.end && other.begin < end;
  }

  const Dims* shape;
  const Dims* strides;
  int width;
  std::uintptr_t begin;
  std::uintptr_t end;
};

enum class Overlap : std::uint8_t { none, certain, undecided };

Overlap overlap(const Footprint& a, const Footprint& b);

/// Whether two indices lead to one element.
Overlap self_overlap(const Footprint& array);

/// Whether each index leads to the same bytes in both.
bool coincide(const Footprint& a, const Footprint& b);

}  // namespace eaves
