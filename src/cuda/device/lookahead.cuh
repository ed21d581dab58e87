#pragma once

// A kernel that computes much, or holds its data for long, keeps too few loads in flight to fill the
// memory bus. So each block asks L2 for the input of a block that will run a little later.

#include "cuda/device/pack.cuh"
#include "cuda/plan/device_info.h"

namespace eaves::cuda {

/// How far ahead to ask, in units of so many bytes.
inline int64_t lookahead(int64_t unit_bytes) {
  return ceil_div(int64_t{kLookaheadBytes}, std::max<int64_t>(1, unit_bytes));
}

/// One thread asks for the whole packs within a span. It is only a hint, and never waits.
template <class T>
EAVES_DEVICE void prefetch_span(const T* span, int count) {
  const int head = -misalignment(span) & (kPackBytes - 1);
  const int bytes = (count * kWidth<T> - head) & -kPackBytes;
  if (bytes > 0) prefetch_packs_to_l2(reinterpret_cast<const std::byte*>(span) + head, bytes);
}

}  // namespace eaves::cuda
