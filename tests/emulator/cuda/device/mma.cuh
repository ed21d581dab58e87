#pragma once

// Stands in for src/cuda/device/mma.cuh, which says what each function means.

#include "cuda/device/intrinsics.cuh"

namespace eaves::cuda {

template <class T>
[[gnu::noinline]] void multiply_add(std::array<float, 4>& c, const std::array<std::uint32_t, 4>& a,
                                    const std::array<std::uint32_t, 2>& b) {
  using Pair = std::array<float, 2>;
  struct Operands {
    Pair a[2][2];
    Pair b[2];
  };
  const auto lanes = emulator::exchange(
      Operands{{{widen_pair<T>(a[0]), widen_pair<T>(a[2])}, {widen_pair<T>(a[1]), widen_pair<T>(a[3])}},
               {widen_pair<T>(b[0]), widen_pair<T>(b[1])}});
  const auto lane = static_cast<int>(threadIdx.x % emulator::kLanes);
  for (int holder = 0; holder < 4; ++holder) {
    const Operands rows = lanes[lane / 4 * 4 + holder];
    for (int column = 0; column < 2; ++column) {
      const Operands columns = lanes[(lane % 4 * 2 + column) * 4 + holder];
      for (int half = 0; half < 2; ++half) {
        for (int k = 0; k < 4; ++k)
          c[2 * half + column] += rows.a[half][k / 2][k % 2] * columns.b[k / 2][k % 2];
      }
    }
  }
}

template <bool Transpose>
[[gnu::noinline]] std::array<std::uint32_t, 4> load_matrices(const void* row) {
  if (reinterpret_cast<std::uintptr_t>(row) % 16 != 0) emulator::fail("a matrix row is misaligned");
  std::array<std::uint16_t, 8> elements{};
  std::memcpy(elements.data(), row, sizeof(elements));
  const auto rows = emulator::exchange(elements);
  const auto lane = static_cast<int>(threadIdx.x % emulator::kLanes);
  std::array<std::uint32_t, 4> matrices{};
  for (int matrix = 0; matrix < 4; ++matrix) {
    for (int i = 0; i < 2; ++i) {
      const int column = lane % 4 * 2 + i;
      const std::uint32_t element =
          Transpose ? rows[8 * matrix + column][lane / 4] : rows[8 * matrix + lane / 4][column];
      matrices[matrix] |= element << 16 * i;
    }
  }
  return matrices;
}

inline void copy_async_padded(void* shared, const void* global, int bytes) {
  if (bytes == 16) return copy_async(shared, global);
  std::memset(shared, 0, 16);
  if (bytes > 0) std::memcpy(shared, global, bytes);
}

template <class Fp8>
std::uint32_t fp8_pair_to_f16(std::uint32_t bits) {
  const auto [low, high] = widen_pair<Fp8>(bits);
  return narrow_pair<f16>(low, high);
}

}  // namespace eaves::cuda
