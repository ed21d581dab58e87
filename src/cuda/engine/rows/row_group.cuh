#pragma once

// The device side of a RowPlan: rows that are read once and held in registers.

#include "cuda/engine/reduce/reduce.cuh"
#include "cuda/engine/rows/plan.h"

namespace eaves::cuda {

class RowGroup {
 public:
  /// A block must be running before another may write to it, so this tells the cluster that it is.
  EAVES_DEVICE explicit RowGroup(const RowPlan& plan) : plan_(plan) {
    if (plan.cluster > 1) cluster_arrive();
  }

  [[nodiscard]] EAVES_DEVICE int lanes() const { return plan_.lanes(); }
  [[nodiscard]] EAVES_DEVICE int member() const {
    return plan_.threads > kWarp ? thread_index() : thread_index() & (plan_.threads - 1);
  }

  /// The number in the grid of this group's slice r, where each group takes `rows` of them.
  [[nodiscard]] EAVES_DEVICE int64_t slice(int r = 0, int rows = 1) const {
    if (plan_.threads > kWarp) return block_index();
    return slice_in(block_index() * rows + r);
  }

  /// For groups of a warp or less: the number that this one would have in that block.
  [[nodiscard]] EAVES_DEVICE int64_t slice_in(int64_t block) const {
    const int shift = __popc(plan_.threads - 1);
    return block * (block_threads() >> shift) + (thread_index() >> shift);
  }

  struct Place {
    int64_t row;
    int64_t begin;
    int count;
  };

  /// This group's columns, where each row has one group. Groups past the last row get none.
  [[nodiscard]] EAVES_DEVICE Place place(int64_t rows, int64_t columns) const {
    const int64_t row = slice() >> __popc(plan_.cluster - 1);
    const int64_t begin = (slice() & (plan_.cluster - 1)) * plan_.slice;
    return {row, begin, row < rows ? at_most(columns - begin, plan_.slice) : 0};
  }

  /// Joins the warps' values with merge(value), a reduction over a warp. At most once in a kernel.
  template <class Value, class Merge>
  [[nodiscard]] EAVES_DEVICE Value combine(Value value, const Value& nothing, Merge merge) const {
    if (plan_.threads <= kWarp) return value;
    auto* slots = reinterpret_cast<Value*>(dynamic_shared());
    const int lane = thread_index() % kWarp;
    if (lane == 0) slots[thread_index() / kWarp] = value;
    __syncthreads();
    value = nothing;
    if (lane < plan_.threads / kWarp) value = slots[lane];
    value = merge(value);
    if (plan_.cluster == 1) return value;
    slots += kWarp;
    cluster_wait();
    if (thread_index() < plan_.cluster) {
      *in_cluster_block(slots + (blockIdx.x & (plan_.cluster - 1)), thread_index()) = value;
    }
    cluster_sync();
    value = nothing;
    if (lane < plan_.cluster) value = slots[lane];
    return merge(value);
  }

  template <class C>
  [[nodiscard]] EAVES_DEVICE C sum(C value) const {
    return combine(reduce_lanes(value, Plus{}, lanes()), C{0},
                   [](C term) { return reduce_lanes(term, Plus{}); });
  }

 private:
  const RowPlan& plan_;
};

/// Makes the compiler widen a pack again when it is next used, rather than hold twice the registers.
template <class T, int N>
EAVES_DEVICE void keep_packed(Pack<T, N>& pack) {
#pragma unroll
  for (uint32_t& word : pack.word) asm volatile("" : "+r"(word));
}

/// The aligned packs that cover a slice of a row. Positions count from the slice's first element, so
/// the first pack may start below zero.
template <class T>
struct SlicePacks {
  int first;
  int step;

  SlicePacks() = default;
  EAVES_DEVICE SlicePacks(const T* slice, int member, int threads)
      : first(member * kLanes<T> - misalignment(slice) / kWidth<T>), step(threads * kLanes<T>) {}

  [[nodiscard]] EAVES_DEVICE int position(int pack) const { return first + pack * step; }
  [[nodiscard]] EAVES_DEVICE bool within(int pack, int count) const {
    return (pack > 0 || first >= 0) && position(pack) + kLanes<T> <= count;
  }
  [[nodiscard]] EAVES_DEVICE bool holds(int pack, int lane, int count) const {
    return static_cast<unsigned>(position(pack) + lane) < static_cast<unsigned>(count);
  }

  /// Lanes outside the first `count` elements hold rubbish.
  template <int Packs>
  EAVES_DEVICE void read(const T* slice, int count, const Extent& extent, Pack<T> (&packs)[Packs]) const {
    const bool overhangs = !extent.holds_packs_around(slice, slice + count);
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      packs[p] = {};
      if (count > 0 && position(p) < count && (!overhangs || within(p, count)))
        packs[p] = load(slice + position(p));
    }
    if (!overhangs) return;
    // Of a thread's packs, only its first can cross the start and only one the end.
    const int last = count - ((count - first) & (kLanes<T> - 1));
    const Pack<T> tail = load_some(slice + last, -last, count - last);
#pragma unroll
    for (int p = 0; p < Packs; ++p) {
      if (position(p) == last) packs[p] = tail;
    }
    if (first < 0) packs[0] = load_some(slice + first, -first, count - first);
  }

  /// Makes the compiler work the positions out again, rather than hold them all in registers.
  EAVES_DEVICE void forget() { asm volatile("" : "+r"(first), "+r"(step)); }

  EAVES_DEVICE void write(T* slice, int count, int pack, const Pack<T>& values) const {
    if (within(pack, count)) {
      store_global(slice + position(pack), values.word);
    } else if (position(pack) < count) {
      store_some(slice + position(pack), values, -position(pack), count - position(pack));
    }
  }
};

}  // namespace eaves::cuda
