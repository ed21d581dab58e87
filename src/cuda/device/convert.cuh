#pragma once

// Between stored elements and the compute type, for types known at compile time or only at run time.

#include <cmath>
#include <limits>

#include "core/floats.h"
#include "core/operand.h"
#include "cuda/device/pack.cuh"
#include "cuda/device/pairs.cuh"

namespace eaves::cuda {

template <class C, int N>
using Values = std::array<C, N>;

template <class C>
inline constexpr C kInfinity = std::numeric_limits<C>::infinity();

template <class C = void, class T, int N>
EAVES_DEVICE auto widen(const Pack<T, N>& pack) {
  Values<std::conditional_t<std::is_void_v<C>, Compute<T>, C>, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (std::is_floating_point_v<T>) {
      values[i] = std::bit_cast<T>(pack.bits(i));
    } else {
      const int pair_byte = i / 2 * 2 * kWidth<T>;
      values[i] = widen_pair<T>(pack.word[pair_byte / 4] >> pair_byte % 4 * 8)[i % 2];
    }
  }
  return values;
}

/// Rounds to odd, so that the narrowing that follows is the only rounding that shows.
EAVES_DEVICE float before_narrowing(double value) {
  const float truncated = __double2float_rz(value);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(truncated) | (truncated != value ? 1U : 0U));
}
EAVES_DEVICE float before_narrowing(float value) { return value; }

template <class T, class C, std::size_t N>
EAVES_DEVICE Pack<T, N> narrow(const std::array<C, N>& values) {
  Pack<T, N> pack{};
#pragma unroll
  for (int i = 0; i < static_cast<int>(N); ++i) {
    if constexpr (std::is_floating_point_v<T>) {
      pack.insert(i, std::bit_cast<Raw<kWidth<T>>>(static_cast<T>(values[i])));
    } else if (i % 2 == 0) {
      const uint32_t pair =
          narrow_pair<T>(before_narrowing(values[i]), N > 1 ? before_narrowing(values[(i + 1) % N]) : 0);
      pack.word[i * kWidth<T> / 4] |= pair << i * kWidth<T> % 4 * 8;
    }
  }
  return pack;
}

template <class T>
EAVES_DEVICE Compute<T> load_value(const T* address) {
  return widen(load<T, 1>(address))[0];
}

template <class T, class C>
EAVES_DEVICE void store_value(T* address, C value) {
  store(address, narrow<T>(Values<C, 1>{value}));
}

/// Calls body(std::type_identity<T>{}) for a float type no wider than C. Keep loops inside the body, so
/// that the branch is taken once and the loads are issued together.
template <class C, bool Fp8 = true, class Body>
EAVES_DEVICE void switch_float(DType type, Body&& body) {
  if constexpr (std::is_same_v<C, double>) {
    if (type == DType::f64) return body(std::type_identity<double>{});
  }
  if (type == DType::f32) return body(std::type_identity<float>{});
  if (type == DType::bf16) return body(std::type_identity<bf16>{});
  if constexpr (Fp8) {
    if (type == DType::e4m3) return body(std::type_identity<e4m3>{});
    if (type == DType::e5m2) return body(std::type_identity<e5m2>{});
  }
  body(std::type_identity<f16>{});
}

template <class C>
EAVES_DEVICE C load_as(const Input& array, int64_t offset) {
  C value = 0;
  switch_float<C>(array.type, [&]<class T>(std::type_identity<T>) {
    value = load_value(static_cast<const T*>(array.data) + offset);
  });
  return value;
}

template <class C>
EAVES_DEVICE void store_as(const Output& array, int64_t offset, C value) {
  switch_float<C>(array.type, [&]<class T>(std::type_identity<T>) {
    store_value(static_cast<T*>(array.data) + offset, value);
  });
}

EAVES_DEVICE int64_t load_index(const Input& array, int64_t offset) {
  if (array.type == DType::i32) return static_cast<const std::int32_t*>(array.data)[offset];
  return static_cast<const int64_t*>(array.data)[offset];
}

template <class C>
EAVES_DEVICE C value_of(const Factor& factor) {
  return factor.data != nullptr ? *static_cast<const C*>(factor.data) : static_cast<C>(factor.value);
}

}  // namespace eaves::cuda
