#include "cuda/softmax/scores.cuh"
#include "problem/loss.h"

namespace eaves::cuda {
namespace {

enum Array : std::uint8_t { kLogits, kGradient, kTargets, kLoss, kRowScale };

/// Online softmax, and the mean score that label smoothing needs.
template <class C>
struct LossState {
  SoftmaxState<C> softmax;
  SumState<C> mean;

  [[nodiscard]] EAVES_DEVICE LossState merged(const LossState& other) const {
    return {softmax.merged(other.softmax), mean.merged(other.mean)};
  }
  [[nodiscard]] EAVES_DEVICE LossState across(int lanes) const {
    return {softmax.across(lanes), mean.across(lanes)};
  }
};

/// The loss alone.
template <class C>
struct CrossEntropy : RowOp<C> {
  using State = LossState<C>;
  struct Row {
    int64_t target;
  };
  static constexpr unsigned kRead = 1 << kLogits;
  static constexpr unsigned kWritten = 0;
  static constexpr bool kShortRows = false;
  /// With 128, the gradient of 262144 columns took 396 us instead of 383 (H100).
  static constexpr int kRunBytes = 256;
  /// Staged, the gradient of 1540 columns reached 96% of a copy, and 89% held.
  static constexpr int kLeastFill = 100;

  Input logits;
  int64_t column_stride;
  Input targets;
  C* loss;
  int64_t ignore_index;
  int64_t columns;
  C inverse_columns;
  C smoothing;
  C cap;
  C inverse_cap;

  explicit CrossEntropy(const CrossEntropyProblem& problem)
      : logits(problem.logits),
        column_stride(problem.column_stride[CrossEntropyProblem::kLogits]),
        targets(problem.targets),
        loss(static_cast<C*>(problem.loss)),
        ignore_index(problem.ignore_index),
        columns(problem.columns),
        inverse_columns(static_cast<C>(1 / static_cast<double>(problem.columns))),
        smoothing(static_cast<C>(problem.smoothing)),
        cap(static_cast<C>(problem.softcap)),
        inverse_cap(cap > 0 ? 1 / cap : 0) {}

  /// Nothing waits for the target until the row has been measured.
  [[nodiscard]] EAVES_DEVICE Row begin(const RowPlace& place) const {
    return {load_index(targets, place.offset(kTargets))};
  }

  [[nodiscard]] EAVES_DEVICE C capped(C logit) const { return cap * std::tanh(logit * inverse_cap); }

  template <class Chunk>
  [[nodiscard]] EAVES_DEVICE Chunk::Values read(const Chunk& chunk) const {
    auto scores = chunk.read(kLogits);
    if (cap > 0) chunk.each([&](int k) { scores[k] = capped(scores[k]); });
    return scores;
  }

  template <class Chunk, class AnyRow>
  EAVES_DEVICE void measure(const Chunk& chunk, Chunk::Values scores, const AnyRow& row, int round,
                            State& state) const {
    if (smoothing > 0)
      chunk.each([&](int k) { state.mean.sum = std::fma(scores[k], inverse_columns, state.mean.sum); });
    chunk.hide(scores, -kInfinity<C>);
    ScoresOp<C>::measure(chunk, scores, row, round, state.softmax);
  }

  [[nodiscard]] EAVES_DEVICE bool counts(int64_t target) const {
    return target != ignore_index && target >= 0 && target < columns;
  }
  /// The loss and the gradient of a row that does not count.
  [[nodiscard]] EAVES_DEVICE C blank(int64_t target) const {
    return target == ignore_index ? 0 : std::numeric_limits<C>::quiet_NaN();
  }

  [[nodiscard]] EAVES_DEVICE C loss_of(C score, const State& state) const {
    const auto [peak, total] = state.softmax.partial;
    C gap = peak - score;
    if (smoothing > 0) gap = std::fma(smoothing, peak - state.mean.sum, (1 - smoothing) * gap);
    return gap + std::log(total);
  }

  EAVES_DEVICE void conclude(const State& state, const Row& row, const RowPlace& place, int /*round*/) const {
    if (!place.leads) return;
    C result = blank(row.target);
    if (counts(row.target)) {
      const C logit = load_as<C>(logits, place.offset(kLogits) + row.target * column_stride);
      result = loss_of(cap > 0 ? capped(logit) : logit, state);
    }
    loss[place.offset(kLoss)] = result;
  }
};

/// The gradient may overwrite the target's logit at any time, so the thread that holds it writes the loss.
template <class C>
struct CrossEntropyWithGradient : CrossEntropy<C> {
  using State = LossState<C>;
  struct Row {
    int64_t target;
    /// alpha times the row's scale.
    C weight;
    State state = {};
    /// The gradient is exp(score - peak) * factor - even_share, away from the target.
    C factor = 0;
    C even_share = 0;
    /// The target's among the tile's columns, or -1.
    int column = -1;
    C* loss = nullptr;
  };
  static constexpr unsigned kWritten = 1 << kGradient;
  static constexpr bool kHoldsF32 = false;
  static constexpr bool kMarks = true;
  Factor alpha;
  const C* row_scale;

  explicit CrossEntropyWithGradient(const CrossEntropyProblem& problem)
      : CrossEntropy<C>(problem), alpha(problem.alpha), row_scale(static_cast<const C*>(problem.row_scale)) {}

  [[nodiscard]] EAVES_DEVICE Row begin(const RowPlace& place) const {
    return {CrossEntropy<C>::begin(place).target,
            row_scale != nullptr ? row_scale[place.offset(kRowScale)] : 1};
  }

  EAVES_DEVICE void conclude(const State& state, Row& row, const RowPlace& place, int /*round*/) const {
    row.loss = this->loss + place.offset(kLoss);
    if (!this->counts(row.target)) {
      row.factor = this->blank(row.target);
      if (place.leads) *row.loss = row.factor;
      row.loss = nullptr;
      return;
    }
    row.weight *= value_of<C>(alpha);
    row.state = state;
    row.factor = row.weight * fast_inverse(state.softmax.partial.total);
    row.even_share = row.weight * (this->smoothing * this->inverse_columns);
    const Tile::Place& tile = place.tile;
    const int64_t column = row.target - tile.first_column;
    if (column >= 0 && column < tile.columns) row.column = static_cast<int>(column);
  }

  template <class Chunk>
  EAVES_DEVICE void write(const Chunk& chunk, Chunk::Values& values, const Row& row) const {
    if (row.loss == nullptr) {
      chunk.each([&](int k) { values[k] = row.factor; });
      return chunk.write(kGradient, values);
    }
    chunk.each([&](int k) { values[k] = share_of(values[k], row); });
    if (this->cap > 0) chunk.visit(kLogits, [&](int k, C logit) { values[k] *= slope_at(logit); });
    chunk.write(kGradient, values);
  }

  static EAVES_DEVICE int marked(const Row& row) { return row.column; }

  [[nodiscard]] EAVES_DEVICE C amend(C logit, const Row& row) const {
    const C score = this->cap > 0 ? this->capped(logit) : logit;
    *row.loss = this->loss_of(score, row.state);
    const C gradient = share_of(score, row) - row.weight * (1 - this->smoothing);
    return this->cap > 0 ? gradient * slope_at(logit) : gradient;
  }

 private:
  static EAVES_DEVICE C share_of(C score, const Row& row) {
    return std::fma(fast_exp(score - row.state.softmax.partial.peak), row.factor, -row.even_share);
  }

  /// Of the cap. 1 - tanh^2 would cancel far from zero.
  [[nodiscard]] EAVES_DEVICE C slope_at(C logit) const {
    const C small = fast_exp(std::abs(logit) * (-2 * this->inverse_cap));
    return 4 * small * fast_inverse((1 + small) * (1 + small));
  }
};

}  // namespace

void run(const CrossEntropyProblem& problem, const Queue& queue) {
  using Problem = CrossEntropyProblem;
  const DType type = problem.logits.type;
  RowJob job;
  job.columns = problem.columns;
  job.operands[kLogits] = {problem.logits.data, type, problem.column_stride[Problem::kLogits]};
  job.operands[kGradient] = {problem.gradient, type, problem.column_stride[Problem::kGradient]};
  job.set_rows(problem.rows, {kLogits, kGradient, kTargets, kLoss, kRowScale});
  with_type<float, double>(compute_type(type), [&]<class C>(std::type_identity<C>) {
    if (problem.gradient == nullptr) return run_rows(CrossEntropy<C>(problem), job, queue);
    run_rows(CrossEntropyWithGradient<C>(problem), job, queue);
  });
}

}  // namespace eaves::cuda
