#pragma once

#include "cuda/device/math.cuh"

namespace eaves::cuda {

/// Turns x into cap * tanh(x / cap). A cap of 0 stands for none.
template <class C, class Numbers>
EAVES_DEVICE void apply_softcap(Numbers& numbers, double softcap) {
  if (softcap == 0) return;
  const auto cap = static_cast<C>(softcap);
  const C inverse = 1 / cap;
#pragma unroll
  for (C& x : numbers) {
    const C ratio = x * inverse;
    const C capped = rounded_product(cap, std::tanh(ratio));
    // Where tanh changes nothing, the ratio may have lost its digits to underflow.
    x = ratio * ratio > std::numeric_limits<C>::epsilon() ? capped : x;
  }
}

}  // namespace eaves::cuda
