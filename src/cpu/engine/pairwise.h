#pragma once

// Pairwise summation, whose error grows with the logarithm of the number of terms. The tree follows that number
// alone and is the same in both forms, so aligned runs of a power of two terms may be summed apart.

#include <bit>
#include <cstdint>

#include "cpu/simd/target.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// The slots that sum_pairwise uses for up to so many terms.
constexpr int pairwise_slots(int64_t terms) { return std::bit_width(static_cast<std::uint64_t>(terms)); }

/// For terms that come one by one. next(slot) puts one in that slot and returns whether more follow, and
/// add(into, from) joins two slots. The sum ends in slot 0.
template <class Next, class Add>
HWY_INLINE void sum_pairwise(const Next& next, const Add& add) {
  int top = 0;
  for (std::uint64_t done = 0;; ++done, ++top) {
    const bool more = next(top);
    for (int joins = more ? std::countr_one(done) : top; joins > 0; --joins, --top) add(top - 1, top);
    if (!more) return;
  }
}

/// For terms that each have their own slot already.
template <class Add>
HWY_INLINE void join_pairwise(int64_t terms, const Add& add) {
  for (int64_t step = 1; step < terms; step *= 2) {
    for (int64_t into = 0; into + step < terms; into += 2 * step) add(into, into + step);
  }
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
