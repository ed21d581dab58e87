#pragma once

// The keywords and built-in functions of CUDA C++ that the kernels use.

#include <math.h>  // NOLINT(modernize-deprecated-headers): kernels call its overloads without std::

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <utility>

#include "threads.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the names are CUDA's

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Right for a cluster of one block, since only one cluster runs at a time.
#define __shared__ static

#define threadIdx (::eaves::emulator::place.thread)
#define blockIdx (::eaves::emulator::place.block)
#define blockDim (::eaves::emulator::place.threads)
#define gridDim (::eaves::emulator::place.blocks)

namespace eaves::cuda {

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp(unsigned mask = ~0U) { emulator::exchange(0, mask); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = emulator::kLanes) {
  const auto lane = static_cast<int>(threadIdx.x % emulator::kLanes);
  return emulator::exchange(value, mask)[lane / width * width + (source & (width - 1))];
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x) ^ bits);
}

inline bool __any_sync(unsigned mask, int vote) {
  const auto votes = emulator::exchange(vote, mask);
  for (int lane = 0; lane < emulator::kLanes; ++lane) {
    if (votes.came(lane) && votes[lane] != 0) return true;
  }
  return false;
}

inline int __popc(unsigned bits) { return std::popcount(bits); }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((std::uint64_t{high} << 32 | low) >> shift % 32);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline std::uint64_t __umul64hi(std::uint64_t a, std::uint64_t b) {
  return static_cast<std::uint64_t>(__uint128_t{a} * b >> 64);
}

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }

inline float __double2float_rz(double value) {
  const auto nearest = static_cast<float>(value);
  return std::abs(nearest) > std::abs(value) ? std::nextafter(nearest, 0.0F) : nearest;
}

inline float __fdividef(float a, float b) { return std::abs(b) > 0x1p126F ? a * (0 / b) : a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }

inline float rsqrt(float x) { return 1 / std::sqrt(x); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }

template <class T>
void sincospi(T x, T* sine, T* cosine) {
  const double angle = std::numbers::pi * std::remainder(x, 2.0);
  *sine = static_cast<T>(std::sin(angle));
  *cosine = static_cast<T>(std::cos(angle));
}
inline void sincospif(float x, float* sine, float* cosine) { sincospi(x, sine, cosine); }

}  // namespace eaves::cuda

// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
