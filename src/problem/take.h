#pragma once

#include "core/operand.h"

namespace eaves {

/// Copies runs of bytes that lie together in both x and out. A run's source is moved on by `index_bytes` times
/// its index. ops/ checks the indices on the CPU; on the GPU one outside [0, length) gives zeros.
struct TakeProblem {
  enum Array : std::uint8_t { kOut, kX, kIndices };
  const void* x;
  void* out;
  Input indices;
  int64_t length;
  int64_t index_bytes;
  int64_t run_bytes;
  /// The strides of out and x are in bytes.
  Axes<3> runs;
};

}  // namespace eaves
