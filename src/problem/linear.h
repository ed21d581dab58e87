#pragma once

#include <array>
#include <cstddef>

#include "core/codes.h"
#include "core/operand.h"

namespace eaves {

/// The last two axes of an array.
struct Plane {
  const std::byte* data = nullptr;
  DType type = DType::u8;
  int width = 1;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  [[nodiscard]] constexpr const std::byte* at(int64_t row, int64_t column) const {
    return data + (row * row_stride + column * column_stride) * width;
  }
  /// For a plane that its Problem says is written.
  [[nodiscard]] constexpr Output target(int64_t row, int64_t column) const {
    return {const_cast<std::byte*>(at(row, column)), type};
  }
  [[nodiscard]] constexpr Plane moved(int64_t offset) const {
    return {data + offset * width, type, width, row_stride, column_stride};
  }
};

/// A matrix of floats or, if it is `quantized`, of codes. A block is no larger than the matrix.
struct Weight {
  enum Array : std::uint8_t { kValues, kScales, kZeros, kFactor, kArrays };
  Plane values;
  int64_t rows;
  int64_t columns;
  bool quantized = false;
  Code code = Code::e4m3;
  Block block = {1, 1};
  Plane scales = {};
  Plane zeros = {};
  /// Its array is f32 whatever the compute type.
  Factor factor = {};

  /// Another matrix of the same stack, from each Array's offset.
  template <class Offsets>
  [[nodiscard]] constexpr Weight moved(const Offsets& offsets) const {
    Weight other = *this;
    other.values = values.moved(offsets[kValues]);
    other.scales = scales.moved(offsets[kScales]);
    other.zeros = zeros.moved(offsets[kZeros]);
    other.factor.data = static_cast<const float*>(factor.data) + offsets[kFactor];
    return other;
  }
  [[nodiscard]] constexpr Weight of_expert(int64_t expert, const std::array<int64_t, kArrays>& step) const {
    return moved(std::array{expert * step[0], expert * step[1], expert * step[2], expert * step[3]});
  }
  template <class C>
  [[nodiscard]] constexpr C factor_as() const {
    return factor.data != nullptr ? *static_cast<const float*>(factor.data) : static_cast<C>(factor.value);
  }
  [[nodiscard]] constexpr int64_t row_bytes() const {
    return quantized ? columns / codes_per_byte(code) : columns * values.width;
  }
};

/// linear and expert_linear. The weight may have no columns.
struct LinearProblem {
  enum Array : std::uint8_t { kX, kOut, kChoice, kMix, kArrays };
  Input x;
  Output out;
  /// If `routed`, its axes are exactly (tokens, choices).
  Axes<kArrays> rows;
  int64_t x_stride;
  int64_t out_stride;
  Weight weight;
  /// A row for each expert.
  Plane bias;
  /// Whether `choices` holds each row's expert. On the CPU, all are below `experts`.
  bool routed = false;
  Input choices;
  int64_t experts = 1;
  std::array<int64_t, Weight::kArrays> expert_strides{};
  /// Whether a token's choices, of which there may then be none, are summed into one row of out.
  bool mixes = false;
  Input mix;
};

/// A stack of small weights, and the floats that they stand for.
struct CodingProblem {
  static constexpr int kDense = Weight::kArrays;
  Weight weight;
  Plane dense;
  Axes<kDense + 1> matrices;
};

/// Writes the weight's values and scales. It has no zeros.
struct QuantizeProblem : CodingProblem {};

/// Writes `dense`.
struct DequantizeProblem : CodingProblem {};

}  // namespace eaves
