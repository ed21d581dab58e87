#pragma once

// The warp-wide matrix instructions, apart from the kernels so that they are optimised and not sanitized.

#include <array>
#include <cstdint>

#include "eaves/dtype.h"

namespace eaves::emulator {

struct alignas(16) MatrixRow {
  std::uint16_t elements[8];
};

/// mma.m16n8k16, for f16 or bf16.
void multiply_add(DType type, std::array<float, 4>& c, const std::array<std::uint32_t, 4>& a,
                  const std::array<std::uint32_t, 2>& b);

/// A warp's share of wgmma.m64n64k16, with a in registers, and b along k in the 128-byte swizzle.
void multiply_add_from_shared(DType type, std::array<std::array<float, 4>, 8>& c,
                              const std::array<std::uint32_t, 4>& a, std::uint64_t descriptor);

/// ldmatrix.x4, given this lane's row.
std::array<std::uint32_t, 4> spread_matrices(MatrixRow row, bool transpose);

}  // namespace eaves::emulator
