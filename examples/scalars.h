#pragma once

#include "eaves/device.h"

namespace example {

/// A number, and the two forms of it that a Lanczos step multiplies by.
template <class T>
struct Coefficient {
  T value;
  T negated;
  T inverse;
};

template <class T>
constexpr void fill_in(Coefficient<T>& coefficient) {
  coefficient.negated = -coefficient.value;
  coefficient.inverse = 1 / coefficient.value;
}

/// Queues fill_in for a coefficient in GPU memory.
template <class T>
void fill_in_on_gpu(Coefficient<T>* coefficient, CUstream_st* stream);

}  // namespace example
