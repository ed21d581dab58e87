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
  int step_log2;
  /// The columns from its first to the segment's end, and how many of them it takes.
  int reach;
  int count;

  template <class T>
  [[nodiscard]] EAVES_DEVICE T* quad(T* first, int q) const {
    return q == 0 ? first : stepped(first, step, q * kWidth<T>);
  }

  /// How many of its quads start within so many columns of its first; 0 or less if none does.
  [[nodiscard]] EAVES_DEVICE int quads_before(int columns) const { return (columns + step - 1) >> step_log2; }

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
  // The words of an element, or one.
  constexpr int kStep = ceil_div(kWords, kQuad);
  uint32_t words[kWords + kStep];
#pragma unroll
  for (int w = 0; w < kWords + kStep; ++w) {
    const auto word = [&](int i) { return i < kWords ? low.word[i] : high.word[i - kWords]; };
    words[w] = either((shift & 2) != 0, word(w + kWords / 2), word(w));
  }
#pragma unroll
  for (int w = 0; w < kWords; ++w) {
    const uint32_t pair = __funnelshift_r(words[w], words[w + 1], 16 * shift);
    low.word[w] = kWidth<T> == 2 ? pair : either((shift & 1) != 0, words[w + kStep], words[w]);
  }
  return low;
}

/// To global memory, or to `Shared`. A quad of f64 takes two stores.
template <bool Shared = false, class T>
EAVES_DEVICE void store_quad_if(bool wanted, T* address, const Pack<T, kQuad>& quad) {
  constexpr int kAtOnce = std::min(kQuad, kLanes<T>);
  const auto parts = std::bit_cast<std::array<Pack<T, kAtOnce>, kQuad / kAtOnce>>(quad);
#pragma unroll
  for (int i = 0; i < kQuad; i += kAtOnce) {
    if constexpr (Shared) {
      store_shared_if(wanted, address + i, parts[i / kAtOnce].word);
    } else {
      store_global_if(wanted, address + i, parts[i / kAtOnce].word);
    }
  }
}

/// Loading and finishing are separate steps, so that one row can be on its way while another is computed.
template <class T, int Quads, bool Aligned>
class QuadLoader {
  using Quad = Pack<T, kQuad>;

 public:
  EAVES_DEVICE void start(const T* run, QuadWalk walk, const Extent& extent) {
    shift_ = Aligned ? 0 : misalignment(run, Quad::kBytes) / kWidth<T>;
    const T* aligned = run - shift_;
    const int end = walk.reach + shift_;
    if (Aligned || extent.holds_packs_around(run, run + walk.reach, Quad::kBytes)) {
      const int taken = Aligned ? walk.count : walk.quads_before(end) * kQuad;
#pragma unroll
      for (int q = 0; q < kLoaded; ++q) {
        if (q * kQuad < taken) loaded_[q] = load<T, kQuad>(walk.quad(aligned, q));
      }
    } else {
#pragma unroll
      for (int q = 0; q < kLoaded; ++q) {
        loaded_[q] = load_some<T, kQuad>(walk.quad(aligned, q), q == 0 && walk.member == 0 ? shift_ : 0,
                                         end - q * walk.step);
      }
    }
  }

  /// The columns that the lane lacks are zero if `Aligned`. Otherwise they are left to clear_from().
  EAVES_DEVICE void finish(Quad (&quads)[Quads], QuadWalk walk, int run) const {
#pragma unroll
    for (int q = 0; q < Quads; ++q) {
      // Most runs that are not the longest lack just the last quarter.
      if (!Aligned && q == Quads * 3 / 4 && run <= q * kQuad) break;
      quads[q] = loaded_[q];
      if constexpr (!Aligned) {
        const Quad offered = either(walk.member == 0, loaded_[q + 1], loaded_[q]);
        quads[q] = straddling(loaded_[q], walk.passed(offered, 1), shift_);
      }
    }
  }

 private:
  static constexpr int kLoaded = Aligned ? Quads : Quads + 1;
  Quad loaded_[kLoaded] = {};
  int shift_ = 0;
};

/// Zeroes the runs from a column on. In a team of two or more, the quads after that column's are zero already.
template <class T, int Runs, int Quads>
EAVES_DEVICE void clear_from(int column, Pack<T, kQuad> (&runs)[Runs][Quads]) {
#pragma unroll
  for (int w = 0; w < Pack<T, kQuad>::kWords; ++w) {
    const int bytes = (column & (kQuad - 1)) * kWidth<T> - 4 * w;
    const uint32_t kept = bytes >= 4 ? ~0U : bytes > 0 ? 0xFFFFU : 0;
#pragma unroll
    for (int i = 0; i < Runs * Quads; ++i) {
      if ((i / Runs + 1) * kQuad > column) runs[i % Runs][i / Runs].word[w] &= kept;
    }
  }
}

/// Takes a run's quads in order, from all lanes of the warp at once.
template <class T, bool Aligned>
class QuadStorer {
  using Quad = Pack<T, kQuad>;

 public:
  /// If the row does not exist, nothing is stored.
  EAVES_DEVICE QuadStorer(T* run, QuadWalk walk, bool exists)
      : walk_(walk),
        lag_(Aligned ? 0 : misalignment(run - 1, Quad::kBytes) / kWidth<T> + 1),
        aligned_(run - lag_),
        end_(exists ? walk.reach + lag_ : 0),
        whole_(walk.quads_before(end_ - (kQuad - 1))) {}

  EAVES_DEVICE void put(int q, Quad quad) {
    if constexpr (Aligned) {
      store_quad_if(q < whole_, walk_.quad(aligned_, q), quad);
    } else {
      const Quad stored = realigned(quad);
      const bool is_head = q == 0 && walk_.member == 0;
      store_quad_if(q < whole_ && !is_head, walk_.quad(aligned_, q), stored);
      if (is_head) store_some(aligned_, stored, lag_, end_);
      tail_ = either(q - 1 < whole_, stored, tail_);
    }
  }

  /// After so many quads, stores the elements that lag behind the last.
  EAVES_DEVICE void flush(int quads) {
    if constexpr (!Aligned) {
      const int q = std::min(quads, whole_);
      const Quad stored = either(q == quads, realigned({}), tail_);
      // A partial last quad waits until here, which spares each put() a branch.
      if (q > 0 || walk_.member != 0) store_some(aligned_ + q * walk_.step, stored, 0, end_ - q * walk_.step);
    }
  }

 private:
  /// The aligned quad that ends within the lane's own.
  EAVES_DEVICE Quad realigned(Quad quad) {
    const Quad offered = either(walk_.member == walk_.lanes - 1, last_, quad);
    last_ = quad;
    return straddling(walk_.passed(offered, -1), quad, kQuad - lag_);
  }

  QuadWalk walk_;
  /// How many elements before its own quad a lane's store begins: from 1 to kQuad.
  int lag_;
  /// The lane's first aligned quad, the elements from there to the segment's end, and the lane's quads that end
  /// by then.
  T* aligned_;
  int end_;
  int whole_;
  Quad last_{};
  /// The aligned quad after those.
  Quad tail_{};
};

}  // namespace eaves::cuda
