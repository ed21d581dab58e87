#pragma once

#include "cuda/device/convert.cuh"

namespace eaves::cuda {

/// A score under one lane of a mask, of bool or of terms to add. What a hidden score held does not matter.
template <class M, int N, class C>
EAVES_DEVICE C masked(C score, const Pack<M, N>& mask, int lane) {
  if constexpr (std::is_same_v<M, bool>) {
    return (mask.word[lane / 4] & 0xFFU << lane % 4 * 8) != 0 ? score : -kInfinity<C>;
  } else {
    const C bias = widen(mask)[lane];
    return bias == -kInfinity<C> ? bias : score + bias;
  }
}

/// Calls body(std::type_identity<M>{}) for the type of a mask on data of type T.
template <class T, class C = Compute<T>, class Body>
EAVES_DEVICE void switch_mask(DType type, Body&& body) {
  if (type == DType::boolean) return body(std::type_identity<bool>{});
  if constexpr (std::is_same_v<C, double>) {
    switch_float<C, false>(type, body);  // f64 may be the result's type alone
  } else if (kWidth<T> == 4 || type == dtype_of<T>) {
    body(std::type_identity<T>{});
  } else {
    body(std::type_identity<float>{});
  }
}

}  // namespace eaves::cuda
