#pragma once

#include <cstdint>
#include <optional>

#include "eaves/move.h"
#include "eaves/view.h"

namespace eaves {

/// How a small weight is stored. The 4-bit codes lie two to a u8, with the even column in the low bits.
enum class Code : std::uint8_t { e4m3, int8, uint4, e2m1 };

/// The elements that share a scale. The last blocks of a matrix may be partial.
struct Block {
  std::int64_t rows;
  std::int64_t columns;
};

/// Describes a weight of (..., M, K), whose element is factor * scale * (code - zero).
struct Quantized {
  /// e4m3 or i8 of (..., M, K), or u8 of (..., M, K / 2).
  View codes;
  /// One for each block: f16, bf16, f32 or e4m3; or u8, meaning 2^(s - 127), with 255 for NaN.
  View scales;
  Code code;
  Block block;
  /// For uint4 alone, whose zero is otherwise 8: u8, of the scales' shape.
  std::optional<View> zeros = std::nullopt;
  /// A number, or an f32 array that broadcasts to the leading axes.
  Coefficient factor = 1.0;
};

struct LinearOptions {
  /// (M,), of x's type or the compute type.
  std::optional<View> bias = std::nullopt;
};

/// out = x @ weight.T + bias, for x of (..., K) and a weight of (M, K).
void linear(const View& x, const View& weight, const MutableView& out, const LinearOptions& options = {},
            const Context& context = {});
void linear(const View& x, const Quantized& weight, const MutableView& out, const LinearOptions& options = {},
            const Context& context = {});

struct ExpertLinearOptions {
  /// (E, M), of x's type or the compute type.
  std::optional<View> bias = std::nullopt;
  /// (T, C), likewise. With it, out is (T, M): the sum of mix times each choice's row.
  std::optional<View> mix = std::nullopt;
};

/// out[t, c] = linear(x[t] or x[t, c], weight[e], bias[e]) with e = experts[t, c], or zeros if e is negative.
void expert_linear(const View& x, const View& weight, const View& experts, const MutableView& out,
                   const ExpertLinearOptions& options = {}, const Context& context = {});
void expert_linear(const View& x, const Quantized& weight, const View& experts, const MutableView& out,
                   const ExpertLinearOptions& options = {}, const Context& context = {});

struct QuantizeOptions {
  Coefficient factor = 1.0;
};

/// Writes the arrays of a Quantized without zeros that stands for x, of (..., M, K).
void quantize(const View& x, Code code, Block block, const MutableView& codes, const MutableView& scales,
              const QuantizeOptions& options = {}, const Context& context = {});

/// out, of (..., M, K) and any float type, becomes the weight.
void dequantize(const Quantized& weight, const MutableView& out, const Context& context = {});

}  // namespace eaves
