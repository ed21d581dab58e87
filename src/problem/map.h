#pragma once

#include <cstdlib>
#include <limits>

#include "core/operand.h"

namespace eaves {

/// Inputs are listed in order. Except in `scale`, all the arrays have one type.
enum class MapOp : std::uint8_t {
  scale,  // alpha * x + bias, capped: from any float, u8 or i8 to any float. Inputs 1 and 2, where present,
          // have the compute type and replace the options alpha and bias
  axpy,   // alpha * a + b, which with alpha 1 is exactly a + b; with alpha 0 nothing is read or written
  gate,   // from gate and up, as GateOptions says; no fp8
  gate_backward,  // from dy, gate and up to dgate and dup
};

/// g * opening(g) * (u + up_offset), where g is min(gate, limit) and u is up clamped to [-limit, limit].
struct GateOptions {
  /// The opening is the normal distribution function, or else sigmoid(slope * g + cubic * g^3).
  bool normal = false;
  double slope = 1;
  double cubic = 0;
  double limit = std::numeric_limits<double>::infinity();
  double up_offset = -0.0;

  /// Beyond this g^2 the cubic has saturated the sigmoid, and its slope must stay finite.
  static constexpr float kLargestSquare = 1e4;
};

struct MapOptions {
  Factor alpha = {};
  /// Adding -0 changes nothing, not even the sign of a zero.
  Factor bias = {.value = -0.0};
  /// 0 for none.
  double softcap = 0;
  GateOptions gate = {};
};

/// The first output's strides are positive and descending. An output may be exactly an input.
struct MapArrays {
  static constexpr int kMaxOutputs = 2;
  static constexpr int kMaxInputs = 3;
  /// Where the outputs and the inputs start among the arrays of `axes`.
  static constexpr int kOut = 0;
  static constexpr int kIn = kMaxOutputs;
  static constexpr int kArrays = kMaxOutputs + kMaxInputs;

  Output out[kMaxOutputs];
  Input in[kMaxInputs];
  Axes<kArrays> axes;

  [[nodiscard]] Input operator[](int array) const {
    return array < kIn ? Input{out[array].data, out[array].type} : in[array - kIn];
  }
  [[nodiscard]] bool has(int array) const { return (*this)[array].data != nullptr; }
  [[nodiscard]] int width(int array) const { return has(array) ? size_of((*this)[array].type) : 0; }
  [[nodiscard]] DType compute() const { return compute_type(out[0].type, in[0].type); }

  /// The axis that an input runs along, if that is not the innermost one; else -1.
  [[nodiscard]] int transposed_axis() const {
    for (int array = kIn; array < kArrays; ++array) {
      int least = axes.rank - 1;
      for (int axis = 0; axis < axes.rank - 1; ++axis) {
        const int64_t stride = std::abs(axes.stride[array][axis]);
        if (stride != 0 && stride < std::abs(axes.stride[array][least])) least = axis;
      }
      if (least != axes.rank - 1) return least;
    }
    return -1;
  }
};

/// An elementwise operation.
struct MapProblem : MapArrays {
  MapOp op;
  MapOptions options;

  /// Whether a `scale` has only scalars, and no cap.
  [[nodiscard]] bool is_plain_scale() const { return !has(kIn + 1) && !has(kIn + 2) && options.softcap == 0; }
};

}  // namespace eaves
