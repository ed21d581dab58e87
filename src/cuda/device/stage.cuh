#pragma once

// Short or odd rows are moved as one flat span, in aligned packs, and found again in shared memory.

#include "cuda/device/index.cuh"

namespace eaves::cuda {

/// The block calls whole(i) for each aligned pack within a span, and single(i) for the elements left over.
template <class T, class Whole, class Single>
EAVES_DEVICE void split_span(const T* span, int count, Whole whole, Single single) {
  const int head = std::min(count, (-misalignment(span) & (kPackBytes - 1)) / kWidth<T>);
  const int tail = count - (count - head) % kLanes<T>;
#pragma unroll 4
  for (int i = head + thread_index() * kLanes<T>; i < tail; i += block_threads() * kLanes<T>) whole(i);
  const int edge = thread_index() < head ? thread_index() : tail + thread_index() - head;
  if (edge < count) single(edge);
}

/// Starts to copy a span, at its own misalignment, and returns the copy. finish_staging() completes it.
template <class T>
EAVES_DEVICE T* stage(std::byte* shared, const T* span, int count) {
  T* copy = reinterpret_cast<T*>(shared + misalignment(span));
  split_span(
      span, count, [&](int i) { copy_async(copy + i, span + i); },
      [&](int i) { store_bits(copy + i, load_bits(span + i)); });
  commit_copies();
  return copy;
}

/// wait_copies() for a number of groups, up to `Most`, that only the plan knows.
template <int Most>
EAVES_DEVICE void wait_copies_but(int pending) {
  if (pending <= Most) wait_copies<Most>();
  if constexpr (Most > 0) wait_copies_but<Most - 1>(pending);
}

EAVES_DEVICE void finish_staging() {
  wait_copies();
  __syncthreads();
}

}  // namespace eaves::cuda
