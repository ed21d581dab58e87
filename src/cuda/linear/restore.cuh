#pragma once

// A weight of any format and layout, a few neighbouring elements at a time.

#include "cuda/device/convert.cuh"
#include "cuda/device/index.cuh"
#include "problem/linear.h"

namespace eaves::cuda {

/// What the host works out about a Weight, for the device to read it by.
struct WeightReader {
  Divisor block_rows;
  Divisor block_columns;
  /// Whether each row's values lie side by side from the start of a pack, in every matrix.
  bool aligned;
  /// Whether eight columns from a multiple of eight on always share a block.
  bool wide_blocks;

  /// `matrix_strides` are those of the values along the leading axes, or-ed together.
  WeightReader(const Weight& weight, int64_t matrix_strides)
      : block_rows(weight.block.rows),
        block_columns(weight.block.columns),
        aligned(weight.values.column_stride == 1 && misalignment(weight.values.data) == 0 &&
                (weight.values.row_stride | matrix_strides) * weight.values.width % kPackBytes == 0),
        wide_blocks(weight.block.columns % 8 == 0 || weight.block.columns == weight.columns) {}
};

/// Calls body(std::type_identity<T>{}) for a type of scale, with std::uint8_t for e8m0.
template <class Body>
EAVES_DEVICE void switch_scale(DType type, Body&& body) {
  if (type == DType::u8) return body(std::type_identity<std::uint8_t>{});
  if (type == DType::bf16) return body(std::type_identity<bf16>{});
  if (type == DType::f32) return body(std::type_identity<float>{});
  if (type == DType::f16) return body(std::type_identity<f16>{});
  body(std::type_identity<e4m3>{});
}

template <class T>
EAVES_DEVICE float scale_value(uint32_t bits) {
  if constexpr (std::is_same_v<T, std::uint8_t>) {
    return e8m0_value(bits);
  } else {
    return widen(Pack<T, 1>{{bits}})[0];
  }
}

EAVES_DEVICE float load_scale(const Plane& scales, int64_t band, int64_t block) {
  float scale = 0;
  switch_scale(scales.type, [&]<class T>(std::type_identity<T>) {
    scale = scale_value<T>(load<T, 1>(reinterpret_cast<const T*>(scales.at(band, block))).word[0]);
  });
  return scale;
}

/// N elements, of which the first `count` exist and the others are zero.
template <class T, int N>
EAVES_DEVICE Pack<T, N> load_run(const Plane& plane, bool aligned, int64_t row, int64_t column, int count) {
  const auto* first = reinterpret_cast<const T*>(plane.at(row, column));
  return aligned && count == N ? load<T, N>(first) : load_some<T, N>(first, 0, count, plane.column_stride);
}

/// Quicker than a conversion instruction.
EAVES_DEVICE float small_integer(uint32_t value) { return std::bit_cast<float>(value | 0x4B000000) - 0x1p23F; }

/// The bytes of N codes. Nibbles fill only the first half.
template <int N>
EAVES_DEVICE Pack<e4m3, N> load_codes(const Weight& weight, bool aligned, int64_t row, int64_t column,
                                      int count) {
  if (codes_per_byte(weight.code) == 1) return load_run<e4m3, N>(weight.values, aligned, row, column, count);
  return {{load_run<e4m3, N / 2>(weight.values, aligned, row, column / 2, count / 2).word[0]}};
}

template <int N>
EAVES_DEVICE Values<float, N> widen_codes(Code code, const Pack<e4m3, N>& bytes) {
  const auto each = [&](auto value_of) {
    Values<float, N> codes;
#pragma unroll
    for (int i = 0; i < N; ++i) codes[i] = value_of(bytes.bits(i), bytes.word[0] >> 4 * i & 15);
    return codes;
  };
  if (code == Code::e4m3) return widen(bytes);
  if (code == Code::int8) return each([](uint32_t byte, uint32_t) { return small_integer(byte ^ 128) - 128; });
  if (code == Code::uint4) return each([](uint32_t, uint32_t nibble) { return small_integer(nibble); });
  // The bits of e2m1 are those of an f16 that is 2^14 times smaller.
  return each([](uint32_t, uint32_t nibble) {
    return widen_pair<f16>((nibble << 12 | nibble << 9) & 0x8E00)[0] * 0x1p14F;
  });
}

/// N columns from a multiple of N on, without the factor. Those past the end of the row are zero.
template <class C, int N>
EAVES_DEVICE Values<C, N> restore_codes(const Weight& weight, const WeightReader& reader, int64_t row,
                                        int64_t column) {
  const int count = at_most(weight.columns - column, N);
  const auto codes = widen_codes(weight.code, load_codes<N>(weight, reader.aligned, row, column, count));
  const int64_t band = reader.block_rows.divide(row).quotient;
  Values<C, N> values;
  C scale = 0;
  C zero = weight.code == Code::uint4 ? kMiddleNibble : 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < count && (i == 0 || !reader.wide_blocks)) {
      const int64_t block = reader.block_columns.divide(column + i).quotient;
      scale = load_scale(weight.scales, band, block);
      if (weight.zeros.data != nullptr) zero = static_cast<std::uint8_t>(*weight.zeros.at(band, block));
    }
    values[i] = i < count ? (codes[i] - zero) * scale : 0;
  }
  return values;
}

/// The same for floats too.
template <class C, int N>
EAVES_DEVICE Values<C, N> restore(const Weight& weight, const WeightReader& reader, int64_t row,
                                  int64_t column) {
  if (weight.quantized) return restore_codes<C, N>(weight, reader, row, column);
  Values<C, N> values;
  switch_float<C, false>(weight.values.type, [&]<class T>(std::type_identity<T>) {
    values = widen<C>(
        load_run<T, N>(weight.values, reader.aligned, row, column, at_most(weight.columns - column, N)));
  });
  return values;
}

}  // namespace eaves::cuda
