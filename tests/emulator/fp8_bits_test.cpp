#include "cuda/device/fp8_bits.cuh"

#include <gtest/gtest.h>

namespace eaves::cuda {
namespace {

/// Every NaN has one pattern here, and the zeros differ.
template <class T>
std::uint32_t exact_bits(T value) {
  return round_to<f16>(to_compute(value)).bits;
}

template <class X>
void check_widening() {
  for (std::uint32_t bytes = 0; bytes <= 0xFFFF; ++bytes) {
    const std::uint32_t pair = widen_e4m3_by_bits<X>(bytes | 0xA5C30000);
    for (int half = 0; half < 2; ++half) {
      ASSERT_EQ(exact_bits(X{static_cast<std::uint16_t>(pair >> 16 * half)}),
                exact_bits(e4m3{static_cast<std::uint8_t>(bytes >> 8 * half)}))
          << "half " << half << " of " << bytes;
    }
  }
}

TEST(Fp8ByBits, WidensEveryPair) {
  check_widening<f16>();
  check_widening<bf16>();
}

/// Every value and every tie of fp8 is a bf16, so these are all of them, with the floats on either side.
template <class Fp8>
void check_narrowing() {
  for (std::uint32_t upper = 0; upper <= 0xFFFF; ++upper) {
    for (const std::uint32_t lower : {0, 1, 0x8000, 0xFFFF}) {
      const auto value = std::bit_cast<float>(upper << 16 | lower);
      ASSERT_EQ(narrow_to_fp8_by_bits<Fp8>(value) & 0xFF, round_to<Fp8>(value).bits) << value;
    }
  }
}

TEST(Fp8ByBits, NarrowsAsTheInstructionDoes) {
  check_narrowing<e4m3>();
  check_narrowing<e5m2>();
}

}  // namespace
}  // namespace eaves::cuda
