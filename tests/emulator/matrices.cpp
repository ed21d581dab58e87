#include "matrices.h"

#include "conversions.h"
#include "threads.h"

namespace eaves::emulator {
namespace {

/// The four values along k that one lane holds of a row or a column.
using Quad = std::array<float, 4>;

Quad widened(DType type, std::uint32_t low, std::uint32_t high) {
  Quad values{};
  for (int i = 0; i < 4; ++i) {
    const auto bits = static_cast<std::uint16_t>((i < 2 ? low : high) >> i % 2 * 16);
    values[i] = type == DType::f16 ? to_compute(f16{bits}) : to_compute(bf16{bits});
  }
  return values;
}

}  // namespace

void multiply_add(DType type, std::array<float, 4>& c, const std::array<std::uint32_t, 4>& a,
                  const std::array<std::uint32_t, 2>& b) {
  struct Operands {
    Quad rows[2];
    Quad column;
  };
  const auto lanes =
      exchange(Operands{{widened(type, a[0], a[2]), widened(type, a[1], a[3])}, widened(type, b[0], b[1])});
  const auto lane = static_cast<int>(place.thread.x % kLanes);
  for (int holder = 0; holder < 4; ++holder) {
    const Operands left = lanes[lane / 4 * 4 + holder];
    for (int column = 0; column < 2; ++column) {
      const Operands right = lanes[(lane % 4 * 2 + column) * 4 + holder];
      for (int half = 0; half < 2; ++half) {
        for (int k = 0; k < 4; ++k) c[2 * half + column] += left.rows[half][k] * right.column[k];
      }
    }
  }
}

std::array<std::uint32_t, 4> spread_matrices(MatrixRow row, bool transpose) {
  const auto rows = exchange(row);
  const auto lane = static_cast<int>(place.thread.x % kLanes);
  std::array<std::uint32_t, 4> matrices{};
  for (int matrix = 0; matrix < 4; ++matrix) {
    for (int i = 0; i < 2; ++i) {
      const int column = lane % 4 * 2 + i;
      const std::uint32_t element = transpose ? rows[8 * matrix + column].elements[lane / 4]
                                              : rows[8 * matrix + lane / 4].elements[column];
      matrices[matrix] |= element << 16 * i;
    }
  }
  return matrices;
}

}  // namespace eaves::emulator
