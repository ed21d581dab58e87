#pragma once

// The two rounds of layer_norm and of its backward pass: the first finds a row's Frame, and the second its
// Moments.

#include "core/moments.h"
#include "cuda/engine/reduce/states.cuh"

namespace eaves::cuda {

template <class C, int Count>
struct SumsState {
  C sums[Count] = {};

  [[nodiscard]] EAVES_DEVICE SumsState merged(SumsState other) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) other.sums[i] += sums[i];
    return other;
  }
  [[nodiscard]] EAVES_DEVICE SumsState across(int lanes) const {
    SumsState joined = *this;
#pragma unroll
    for (int bit = 1; bit < kWarp; bit *= 2) {
      if (bit >= lanes) break;
#pragma unroll
      for (C& sum : joined.sums) sum += __shfl_xor_sync(kWholeWarp, sum, bit);
    }
    return joined;
  }
};

struct InverseRoot {
  template <class C>
  EAVES_DEVICE C operator()(C x) const {
    return rsqrt(x);
  }
};

/// Adds x to the first two sums. In the second round it returns the deviations.
template <class Chunk, class C, int Count>
EAVES_DEVICE Chunk::Values add_moments(const Chunk& chunk, typename Chunk::Values x,
                                       const NormConstants<C>& constants, const Frame<C>& frame, int round,
                                       SumsState<C, Count>& state) {
  if (round == 0) {
    chunk.each([&](int k) {
      state.sums[0] = std::fma(x[k], constants.share, state.sums[0]);
      state.sums[1] = std::fma(std::abs(x[k]), constants.share, state.sums[1]);
    });
    return x;
  }
  chunk.each([&](int k) { x[k] = std::fma(x[k], frame.scale, -frame.pivot); });
  chunk.hide(x, 0);
  chunk.each([&](int k) {
    state.sums[0] += x[k];
    state.sums[1] = std::fma(x[k], x[k], state.sums[1]);
  });
  return x;
}

template <class C, int Count>
EAVES_DEVICE void conclude_moments(const SumsState<C, Count>& state, const NormConstants<C>& constants,
                                   int round, Normaliser<C>& row) {
  if (round == 0) {
    static_cast<Frame<C>&>(row) = constants.frame(state.sums[0], state.sums[1]);
    return;
  }
  Moments<C> moments{state.sums[0], state.sums[1], 0, 0};
  if constexpr (Count == 4) moments = {state.sums[0], state.sums[1], state.sums[2], state.sums[3]};
  row = constants.normaliser(row, moments, true, InverseRoot{});
}

template <class C>
EAVES_DEVICE C normalised(C x, const Normaliser<C>& row) {
  return std::fma(std::fma(x, row.scale, -row.pivot), row.factor, row.shift);
}

}  // namespace eaves::cuda
