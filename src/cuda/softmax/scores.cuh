#pragma once

// From x to scores, which every form of softmax begins with.

#include "cuda/engine/rows/rows.cuh"
#include "problem/softmax.h"

namespace eaves::cuda {

/// The arrays of a RowJob. A result for each row takes kOut's place, and a second one kTotal.
enum ScoreArray : std::uint8_t { kX, kMask, kOut, kLengths, kCausalRow, kTotal };

template <class C>
struct ScoresOp : RowOp<C> {
  using State = SoftmaxState<C>;
  static constexpr unsigned kRead = 1 << kX | 1 << kMask;

  C scale;
  Input lengths;
  /// Without `causal`, more than any row's length.
  int64_t causal_offset;

  explicit ScoresOp(const Scoring& scoring)
      : scale(static_cast<C>(scoring.scale)),
        lengths(scoring.lengths),
        causal_offset(scoring.causal ? scoring.causal_offset : std::numeric_limits<int64_t>::max()) {}

  [[nodiscard]] EAVES_DEVICE int64_t visible(const RowPlace& place) const {
    const int64_t causal = place.offset(kCausalRow) + causal_offset;
    return lengths.data != nullptr ? std::min(causal, load_index(lengths, place.offset(kLengths))) : causal;
  }

  /// Hidden scores are -inf, whatever x holds there.
  template <class Chunk>
  [[nodiscard]] EAVES_DEVICE Chunk::Values read(const Chunk& chunk) const {
    auto scores = chunk.read(kX);
    // One branch where there would be three, each of which stalls the fetching of instructions.
    if (scores.size() > kQuad && opaque(int{scale == 1 && !chunk.has(kMask)}) != 0 && chunk.is_whole())
      return scores;
    if (scale != 1) chunk.each([&](int k) { scores[k] *= scale; });
    if (chunk.has(kMask)) {
      chunk.template visit<true>(kMask, [&]<class M>(int k, M mask) {
        if constexpr (std::is_same_v<M, bool>) {
          scores[k] = mask ? scores[k] : -kInfinity<C>;
        } else {
          scores[k] = mask == -kInfinity<C> ? mask : scores[k] + mask;
        }
      });
    }
    chunk.hide(scores, -kInfinity<C>);
    return scores;
  }

  template <class Chunk, class Row>
  static EAVES_DEVICE void measure(const Chunk& chunk, const Chunk::Values& scores, const Row& /*row*/,
                                   int /*round*/, State& state) {
    C peak = state.partial.peak;
    chunk.each([&](int k) { peak = max_or_nan(peak, scores[k]); });
    const C shift = shift_for(peak);
    C total = 0;
    chunk.each(
        [&](int k) { total = k == 0 ? fast_exp(scores[k] - shift) : total + fast_exp(scores[k] - shift); });
    state.partial = {peak, std::fma(state.partial.total, fast_exp(state.partial.peak - shift), total)};
  }
};

/// The job of a SoftmaxProblem, apart from its result.
inline RowJob scores_job(const SoftmaxProblem& problem) {
  RowJob job;
  job.columns = problem.columns;
  job.operands[kX] = {problem.x.data, problem.x.type, problem.x_column_stride};
  job.operands[kMask] = {problem.scoring.mask.data, problem.scoring.mask.type,
                         problem.scoring.mask_column_stride};
  job.ragged = problem.scoring.causal || problem.scoring.lengths.data != nullptr;
  job.set_rows(problem.rows, {kOut, kX, kMask, kLengths, kCausalRow});
  return job;
}

void run_logsumexp(const SoftmaxProblem& problem, const Queue& queue);

}  // namespace eaves::cuda
