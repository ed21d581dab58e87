#pragma once

// An f32 is exactly the sum of three bf16, so a small weight can meet it on the tensor cores too: each row of x
// becomes three, whose products are added afterwards.

#include "cuda/linear/restore.cuh"

namespace eaves::cuda {

inline constexpr int kPieces = 3;
/// Each piece is stored scaled up by so much more than the one before, so that none underflows.
inline constexpr float kPieceStep = 256;

EAVES_DEVICE float piece_of(float value, int piece) {
  if (!(fabsf(value) < kInfinity<float>)) return piece == 0 ? value : 0;
  const auto truncated = [](float rest) {
    return std::bit_cast<float>(std::bit_cast<uint32_t>(rest) & 0xFFFF0000);
  };
  for (int i = 0; i < piece; ++i) value = (value - truncated(value)) * kPieceStep;
  return truncated(value);
}

/// From the products of the pieces, which lie `pitch` apart.
EAVES_DEVICE float joined_pieces(const float* products, int64_t pitch) {
  // An infinite weight times a piece that is zero would turn the first's infinity into NaN.
  if (!(fabsf(products[0]) < kInfinity<float>)) return products[0];
  return fmaf(fmaf(products[2 * pitch], 1 / kPieceStep, products[pitch]), 1 / kPieceStep, products[0]);
}

}  // namespace eaves::cuda
