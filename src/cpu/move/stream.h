#pragma once

#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// A transposition as three loop nests, whose strides are those of (out, in) in bytes. The input is dense
/// over `rows` and the output over `columns`.
struct Transposition {
  std::byte* out;
  const std::byte* in;
  int64_t element;
  Axes<2> planes;
  Axes<2> rows;
  Axes<2> columns;
};

/// Transposes past the cache, or returns false if the shape does not suit that.
bool stream(const Transposition& transposition);

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
