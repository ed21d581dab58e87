#pragma once

#include "core/operand.h"

namespace eaves {

enum class MapOp : std::uint8_t {
  scale,   // alpha * a, between any two float types; b is absent
  add,     // a + b
  axpy,    // alpha * a + b, where out is b; with alpha 0 nothing is read or written
  swiglu,  // silu(a) * b; no fp8
};

/// An elementwise operation. The output's strides are positive and descending, and it may be exactly an
/// input. Except in `scale`, the arrays have one type.
struct MapProblem {
  enum Array : std::uint8_t { kOut, kA, kB };
  MapOp op;
  Input a;
  Input b;
  Output out;
  Factor alpha;
  Axes<3> axes;
};

}  // namespace eaves
