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

void multiply_add_from_shared(DType type, std::array<std::array<float, 4>, 8>& c,
                              const std::array<std::uint32_t, 4>& a, std::uint64_t descriptor) {
  if (place.threads.x % (4 * kLanes) != 0) fail("a warpgroup's product in a block of no whole warpgroups");
  if (descriptor >> 46 != std::uint64_t{1} << 16) fail("a matrix descriptor of another layout");
  const auto bytes_in = [&](int first_bit) {
    return static_cast<std::uint32_t>(descriptor >> first_bit & 0x3FFF) * 16;
  };
  const auto pair_at = [&](int column, int k) {
    const std::uint32_t plain = bytes_in(0) + column / 8 * bytes_in(32) + column % 8 * 128 + 2 * k;
    std::uint32_t pair = 0;
    std::memcpy(&pair, shared_bytes_at(plain ^ (plain >> 3 & 0x70), sizeof(pair)), sizeof(pair));
    return pair;
  };
  const auto lanes = exchange(std::array{widened(type, a[0], a[2]), widened(type, a[1], a[3])});
  const auto lane = static_cast<int>(place.thread.x % kLanes);
  for (int holder = 0; holder < 4; ++holder) {
    const auto rows = lanes[lane / 4 * 4 + holder];
    for (int i = 0; i < 16; ++i) {
      const int column = i / 2 * 8 + lane % 4 * 2 + i % 2;
      const Quad right = widened(type, pair_at(column, 2 * holder), pair_at(column, 2 * holder + 8));
      for (int half = 0; half < 2; ++half) {
        for (int k = 0; k < 4; ++k) c[i / 2][2 * half + i % 2] += rows[half][k] * right[k];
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
