#pragma once

// Moves a lane's run of quads between registers and a row of any alignment. Memory is accessed in aligned
// quads, and a team's lanes pass each other the elements by which the row is off.

#include "cuda/device/index.cuh"
#include "cuda/engine/reduce/reduce.cuh"
#include "cuda/engine/rows/tree.h"

namespace eaves::cuda {

/// Where a lane's quads lie in a segment.
struct QuadWalk {
  int lanes;
  int member;
  /// The columns between its quads.
  int step;
  /// The columns from its first to the segment's end, and how many of them it takes.
  int reach;
  int count;

  /// The quad that the lane so many places on offers, counting round the team.
  template <class Quad>
  [[nodiscard]] EAVES_DEVICE Quad passed(Quad quad, int places) const {
#pragma unroll
    for (uint32_t& word : quad.word) word = __shfl_sync(kWholeWarp, word, member + lanes + places, lanes);
    return quad;
  }
};

/// By value, since a choice between two addresses would move what they point to out of the registers.
template <class Value>
EAVES_DEVICE Value either(bool first, Value a, Value b) {
  return first ? a : b;
}

/// Of two quads end to end, the one that starts `shift` elements in, which is under kQuad.
template <class T>
EAVES_DEVICE Pack<T, kQuad> straddling(Pack<T, kQuad> low, Pack<T, kQuad> high, int shift) {
  constexpr int kWords = Pack<T, kQuad>::kWords;
  uint32_t words[kWords + 1];
#pragma unroll
  for (int w = 0; w <= kWords; ++w) {
    const auto word = [&](int i) { return i < kWords ? low.word[i] : high.word[i - kWords]; };
    words[w] = either((shift & 2) != 0, word(w + kWords / 2), word(w));
  }
#pragma unroll
  for (int w = 0; w < kWords; ++w) {
    const uint32_t pair = __funnelshift_r(words[w], words[w + 1], 16 * shift);
    low.word[w] = kWidth<T> == 2 ? pair : either((shift & 1) != 0, words[w + 1], words[w]);
  }
  return low;
}

/// Loading and finishing are separate steps, so that one row can be on its way while another is computed.
template <class T, int Quads, bool Aligned>
class QuadLoader {
  using Quad = Pack<T, kQuad>;

 public:
  EAVES_DEVICE void start(const T* run, QuadWalk walk, const Extent& extent) {
    shift_ = Aligned ? 0 : misalignment(run, Quad::kBytes) / kWidth<T>;
    const T* aligned = run - shift_;
    int end = walk.reach + shift_;
    if (Aligned || extent.holds_packs_around(run, run + walk.reach, Quad::kBytes)) {
#pragma unroll
      for (int q = 0; q < kLoaded; ++q, aligned += walk.step, end -= walk.step) {
        if (Aligned ? q * kQuad < walk.count : end > 0) loaded_[q] = load<T, kQuad>(aligned);
      }
    } else {
#pragma unroll
      for (int q = 0; q < kLoaded; ++q, aligned += walk.step, end -= walk.step)
        loaded_[q] = load_some<T, kQuad>(aligned, q == 0 && walk.member == 0 ? shift_ : 0, end);
    }
  }

  /// Those of the first `run` columns that the lane lacks are zero.
  EAVES_DEVICE void finish(Quad (&quads)[Quads], QuadWalk walk, int run) const {
#pragma unroll
    for (int q = 0; q < Quads; ++q) {
      quads[q] = loaded_[q];
      if constexpr (!Aligned) {
        const Quad offered = either(walk.member == 0, loaded_[q + 1], loaded_[q]);
        quads[q] = straddling(loaded_[q], walk.passed(offered, 1), shift_);
      }
    }
    // Without opaque(), a mask for each word would be kept from row to row, and spill.
    if (!Aligned && walk.count < run) clear_from(opaque(walk.count), quads);
  }

 private:
  /// In a team of two or more, the quads after a lane's first partial one are zero already.
  static EAVES_DEVICE void clear_from(int column, Quad (&quads)[Quads]) {
#pragma unroll
    for (int w = 0; w < Quad::kWords; ++w) {
      const int bytes = column % kQuad * kWidth<T> - 4 * w;
      const uint32_t kept = bytes >= 4 ? ~0U : bytes > 0 ? 0xFFFFU : 0;
#pragma unroll
      for (int q = 0; q < Quads; ++q) {
        if ((q + 1) * kQuad > column) quads[q].word[w] &= kept;
      }
    }
  }

  static constexpr int kLoaded = Aligned ? Quads : Quads + 1;
  Quad loaded_[kLoaded] = {};
  int shift_ = 0;
};

/// Takes a run's quads in order, from all lanes of the warp at once.
template <class T, bool Aligned>
class QuadStorer {
  using Quad = Pack<T, kQuad>;

 public:
  /// If the row does not exist, nothing is stored.
  EAVES_DEVICE QuadStorer(T* run, QuadWalk walk, bool exists)
      : walk_(walk),
        lag_(Aligned ? 0 : misalignment(run - 1, Quad::kBytes) / kWidth<T> + 1),
        address_(run - lag_),
        begin_(walk.member == 0 ? lag_ : 0),
        end_(exists ? walk.reach + lag_ : 0),
        has_tail_(end_ > (begin_ == 0 ? 0 : walk.step)) {}

  EAVES_DEVICE void put(Quad quad) {
    if constexpr (Aligned) {
      store_global_if(end_ > 0, address_, quad.word);
    } else {
      const Quad offered = either(walk_.member == walk_.lanes - 1, last_, quad);
      const Quad stored = straddling(walk_.passed(offered, -1), quad, kQuad - lag_);
      last_ = quad;
      store_global_if(begin_ == 0 && end_ >= kQuad, address_, stored.word);
      if (begin_ != 0) store_some(address_, stored, begin_, end_);
      tail_ = either(end_ > 0, stored, tail_);
    }
    address_ += walk_.step;
    begin_ = 0;
    end_ -= walk_.step;
  }

  /// Stores the elements that lag behind the last quad.
  EAVES_DEVICE void flush() {
    if constexpr (!Aligned) {
      put({});
      // A partial last quad waits until here, which spares each put() a branch.
      const int back = -end_ & -walk_.step;
      const int rest = end_ + back + walk_.step;
      if (rest < kQuad && has_tail_) store_some(address_ - back - walk_.step, tail_, 0, rest);
    }
  }

 private:
  QuadWalk walk_;
  /// How many elements before its own quad a lane's store begins: from 1 to kQuad.
  int lag_;
  /// The next aligned quad, and which of its elements are the segment's.
  T* address_;
  int begin_;
  int end_;
  /// Whether the lane stores any quad but the segment's first.
  bool has_tail_;
  Quad last_{};
  /// The latest aligned quad that has any of them.
  Quad tail_{};
};

}  // namespace eaves::cuda
