#pragma once

// What a reduction knows of a set of columns. A State starts as that of no column, and has merged(other), and
// across(lanes), which joins a team's in a butterfly.

#include "cuda/engine/reduce/reduce.cuh"

namespace eaves::cuda {

template <class C>
struct SumState {
  C sum = 0;

  [[nodiscard]] EAVES_DEVICE SumState merged(const SumState& other) const { return {sum + other.sum}; }
  [[nodiscard]] EAVES_DEVICE SumState across(int lanes) const { return {reduce_lanes(sum, Plus{}, lanes)}; }
};

/// Online softmax: the largest score, and the sum of exp(score - peak).
template <class C>
struct SoftmaxState {
  Partial<C> partial{-kInfinity<C>, 0};

  [[nodiscard]] EAVES_DEVICE SoftmaxState merged(const SoftmaxState& other) const {
    const C peak = max_or_nan(partial.peak, other.partial.peak);
    return {{peak, partial.total_under(peak) + other.partial.total_under(peak)}};
  }
  [[nodiscard]] EAVES_DEVICE SoftmaxState across(int lanes) const {
    return lanes == 1 ? *this : SoftmaxState{merge_lanes(partial, lanes)};
  }
};

/// The sum of the squares of value * scale. The scale is a power of two that is 1 unless the squares would
/// leave C's range, as in Blue's nrm2.
template <class C>
struct SquaresState {
  /// Sums beyond kLimit, or under its inverse, are taken again at a scale of 1 / kRescale or kRescale.
  static constexpr C kLimit = kWidth<C> == 4 ? 0x1p80 : 0x1p600;
  static constexpr C kRescale = kWidth<C> == 4 ? 0x1p88 : 0x1p700;

  C scale = kRescale;
  C sum = 0;

  [[nodiscard]] EAVES_DEVICE C sum_at(C lower_scale) const {
    if (lower_scale == scale) return sum;
    const C ratio = scale == 1 || lower_scale == 1 ? 1 / kRescale : 0;
    return sum * ratio * ratio;
  }
  [[nodiscard]] EAVES_DEVICE SquaresState merged(const SquaresState& other) const {
    const C lower = std::min(scale, other.scale);
    return {lower, sum_at(lower) + other.sum_at(lower)};
  }
  [[nodiscard]] EAVES_DEVICE SquaresState across(int lanes) const {
    const C lower = reduce_lanes(scale, [](C a, C b) { return std::min(a, b); }, lanes);
    return {lower, reduce_lanes(sum_at(lower), Plus{}, lanes)};
  }
};

/// To join `count` states, each lane of a team takes every lanes-th in order, and then the lanes join.
template <class State>
EAVES_DEVICE State lane_share(const State* states, int count, int member, int lanes) {
  State joined = member < count ? states[member] : State{};
#pragma unroll 1
  for (int i = member + lanes; i < count; i += lanes) joined = joined.merged(states[i]);
  return joined;
}

}  // namespace eaves::cuda
