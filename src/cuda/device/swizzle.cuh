#pragma once

// Rows in shared memory that asynchronous copies fill. Padding would also keep a warp's loads out of each
// other's banks, but a copy whose target is off a line is split and fetches sectors twice: on an H100, linear
// asked L2 for 1.7 times its weight. So rows stay on lines, and the packs within a line change places.

#include "cuda/plan/integers.h"

namespace eaves::cuda {

/// Where byte `column` of a row lies, among rows of `Pitch` bytes that start on a line. Neighbouring rows are
/// read together in runs of `Run` bytes.
template <int Pitch, int Run = kPackBytes>
constexpr int swizzled(int row, int column) {
  constexpr int kSpan = std::min(Pitch, kLineBytes);
  const auto line = static_cast<unsigned>(row) / (kLineBytes / kSpan);
  return row * Pitch + (column ^ static_cast<int>(line * Run % kSpan));
}

/// The place so many bytes further along a swizzled row. They must share no bit with its column.
constexpr int further(int place, int bytes) {
  return (place ^ (bytes & (kLineBytes - 1))) + (bytes & -kLineBytes);
}

}  // namespace eaves::cuda
