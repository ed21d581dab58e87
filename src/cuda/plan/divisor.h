#pragma once

#include <limits>
#include <type_traits>

#include "cuda/plan/integers.h"

namespace eaves::cuda {

/// Divides any Int that is not negative by a positive one that the host knows, with one multiplication.
template <class Int>
class BasicDivisor {
  using Word = std::make_unsigned_t<Int>;
  using DoubleWord = std::conditional_t<sizeof(Int) == 4, uint64_t, __uint128_t>;
  static constexpr int kBits = std::numeric_limits<Word>::digits;

 public:
  struct Result {
    Int quotient;
    Int remainder;
  };

  BasicDivisor() = default;
  explicit BasicDivisor(int64_t value)
      : value_(static_cast<Int>(value)),
        shift_(static_cast<int>(std::bit_width(static_cast<Word>(value - 1)))) {
    multiplier_ = static_cast<Word>(ceil_div(DoubleWord{1} << (kBits - 1 + shift_), value));
  }

  [[nodiscard]] constexpr Int value() const { return value_; }
  [[nodiscard]] constexpr Result divide(Int number) const {
    const auto high = static_cast<Word>(DoubleWord{multiplier_} * (2 * static_cast<Word>(number)) >> kBits);
    const auto quotient = static_cast<Int>(high >> shift_);
    return {quotient, number - quotient * value_};
  }

  /// No instructions, in a kernel that is compiled for a divisor of 1.
  template <bool IsOne>
  [[nodiscard]] constexpr Result divide_unless(Int number) const {
    return IsOne ? Result{number, 0} : divide(number);
  }

 private:
  Word multiplier_;
  Int value_;
  int shift_;
};

using Divisor = BasicDivisor<int64_t>;
/// A quarter of the instructions, for indices within a block or a grid.
using SmallDivisor = BasicDivisor<int>;

}  // namespace eaves::cuda
