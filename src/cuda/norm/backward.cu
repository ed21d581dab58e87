// The gradients of rms_norm and layer_norm. The statistics are worked out again from x.

#include "cuda/engine/rows/rows.cuh"
#include "cuda/norm/centring.cuh"
#include "problem/norm.h"

namespace eaves::cuda {
namespace {

enum Array : std::uint8_t { kX, kDy, kWeight, kDx, kDweight, kDbias };

/// The sums of (x * scale)^2 and of pull * x * scale. The scale is a power of two, and 1 for usual rows.
template <class C>
struct ProjectionState {
  C scale = unit_scale(C{0});
  SumsState<C, 2> scaled;

  [[nodiscard]] EAVES_DEVICE SumsState<C, 2> at(C lower_scale) const {
    const C ratio = lower_scale * unit_scale(scale);
    return {{scaled.sums[0] * ratio * ratio, scaled.sums[1] * ratio}};
  }
  [[nodiscard]] EAVES_DEVICE ProjectionState merged(const ProjectionState& other) const {
    const C lower = std::min(scale, other.scale);
    return {lower, at(lower).merged(other.at(lower))};
  }
  [[nodiscard]] EAVES_DEVICE ProjectionState across(int lanes) const {
    const C lower = reduce_lanes(scale, [](C a, C b) { return std::min(a, b); }, lanes);
    return {lower, at(lower).across(lanes)};
  }
};

template <class C>
struct NormBackward : RowOp<C> {
  using Row = Normaliser<C>;
  static constexpr unsigned kRead = 1 << kX | 1 << kDy | 1 << kWeight;
  static constexpr unsigned kWritten = 1 << kDx;
  static constexpr unsigned kShared = 1 << kWeight;
  static_assert((kRead & kShared) == kShared);
  NormConstants<C> constants;
  C weight_offset;

  explicit NormBackward(const NormBackwardProblem& problem)
      : constants(problem.columns, problem.eps), weight_offset(static_cast<C>(problem.weight_offset)) {}

  [[nodiscard]] EAVES_DEVICE C prepare(bool present, C weight) const {
    return present ? weight + weight_offset : 1;
  }

  static EAVES_DEVICE Row begin(const RowPlace& /*place*/) { return {}; }

  template <class Chunk>
  static EAVES_DEVICE Chunk::Values read(const Chunk& chunk) {
    return chunk.read(kX);
  }

  template <class Chunk>
  static EAVES_DEVICE void weigh(const Chunk& chunk, Chunk::Values& dy) {
    const auto weights = chunk.read(kWeight);
    chunk.each([&](int k) { dy[k] *= weights[k]; });
  }
};

/// One round is enough, since there is no mean to find first.
template <class C>
struct RmsNormBackward : NormBackward<C> {
  using State = ProjectionState<C>;
  using Row = Normaliser<C>;
  static constexpr unsigned kSummed = 1 << kDweight;
  static constexpr C kLimit = SquaresState<C>::kLimit;
  /// Under this, a sum of squares may have lost terms that matter beside eps.
  C least_sum;

  explicit RmsNormBackward(const NormBackwardProblem& problem)
      : NormBackward<C>(problem), least_sum(problem.eps < 1 / kLimit ? 1 / kLimit : 0) {}

  template <class Chunk>
  EAVES_DEVICE void measure(const Chunk& chunk, const Chunk::Values& x, const Row& /*row*/, int /*round*/,
                            State& state) const {
    auto pull = chunk.read(kDy);
    this->weigh(chunk, pull);
    const auto sums_at = [&](C scale) {
      SumsState<C, 2> own;
      chunk.each([&](int k) {
        own.sums[0] = std::fma(x[k] * scale, x[k] * scale, own.sums[0]);
        own.sums[1] = std::fma(x[k] * scale, pull[k], own.sums[1]);
      });
      return own;
    };
    const SumsState<C, 2> plain = sums_at(1);
    const bool in_range = !(plain.sums[0] > kLimit || plain.sums[0] < least_sum);
    if (in_range && (state.scale == 1 || state.scaled.sums[0] == 0)) {
      state = {1, state.scaled.merged(plain)};
      return;
    }
    C peak = 0;
    chunk.each([&](int k) { peak = std::fmax(peak, std::abs(x[k])); });
    const C scale = in_range ? 1 : this->constants.scale_for(peak);
    state = state.merged({scale, sums_at(scale)});
  }

  EAVES_DEVICE void conclude(const State& state, Row& row, const RowPlace& /*place*/, int /*round*/) const {
    const auto [squares, products] = state.scaled.sums;
    row = this->constants.normaliser({state.scale, 0}, {0, squares, 0, products}, false, InverseRoot{});
  }

  template <class Chunk>
  EAVES_DEVICE void write(const Chunk& chunk, Chunk::Values& unit, const Row& row) const {
    chunk.each([&](int k) { unit[k] = unit[k] * row.scale * row.factor; });
    auto values = chunk.read(kDy);
    chunk.accumulate(kDweight, [&](int k, C sum) { return std::fma(values[k], unit[k], sum); });
    this->weigh(chunk, values);
    chunk.each(
        [&](int k) { values[k] = std::fma(-unit[k], row.projection, values[k]) * row.factor * row.gain; });
    chunk.write(kDx, values);
  }
};

template <class C>
struct LayerNormBackward : NormBackward<C> {
  using State = SumsState<C, 4>;
  using Row = Normaliser<C>;
  static constexpr int kReductions = 2;
  static constexpr unsigned kSummed = 1 << kDweight | 1 << kDbias;

  using NormBackward<C>::NormBackward;

  template <class Chunk>
  EAVES_DEVICE void measure(const Chunk& chunk, const Chunk::Values& x, const Row& row, int round,
                            State& state) const {
    const auto deviations = add_moments(chunk, x, this->constants, row, round, state);
    if (round == 0) return;
    auto pull = chunk.read(kDy);
    this->weigh(chunk, pull);
    chunk.each([&](int k) {
      state.sums[2] += pull[k];
      state.sums[3] = std::fma(pull[k], deviations[k], state.sums[3]);
    });
  }

  EAVES_DEVICE void conclude(const State& state, Row& row, const RowPlace& /*place*/, int round) const {
    conclude_moments(state, this->constants, round, row);
  }

  template <class Chunk>
  EAVES_DEVICE void write(const Chunk& chunk, Chunk::Values& unit, const Row& row) const {
    chunk.each([&](int k) { unit[k] = normalised(unit[k], row); });
    auto values = chunk.read(kDy);
    chunk.accumulate(kDbias, [&](int k, C sum) { return sum + values[k]; });
    chunk.accumulate(kDweight, [&](int k, C sum) { return std::fma(values[k], unit[k], sum); });
    this->weigh(chunk, values);
    chunk.each([&](int k) {
      values[k] = std::fma(-unit[k], row.projection, values[k] - row.mean_pull) * row.factor * row.gain;
    });
    chunk.write(kDx, values);
  }
};

}  // namespace

void run(const NormBackwardProblem& problem, const Queue& queue) {
  using Problem = NormBackwardProblem;
  const DType type = problem.x.type;
  RowJob job;
  job.columns = problem.columns;
  job.operands[kX] = {problem.x.data, type, problem.column_stride[Problem::kX]};
  job.operands[kDy] = {problem.dy, type, problem.column_stride[Problem::kDy]};
  job.operands[kWeight] = {problem.weight.data, problem.weight.type, problem.weight_stride};
  job.operands[kDx] = {problem.dx, type, problem.column_stride[Problem::kDx]};
  job.operands[kDweight] = {problem.dweight.data, problem.dweight.type, problem.dweight_stride};
  job.operands[kDbias] = {problem.dbias.data, problem.dbias.type, problem.dbias_stride};
  job.set_rows(problem.rows, {kDx, kX, kDy});
  with_type<float, double>(compute_type(type), [&]<class C>(std::type_identity<C>) {
    problem.centred ? run_rows(LayerNormBackward<C>(problem), job, queue)
                    : run_rows(RmsNormBackward<C>(problem), job, queue);
  });
}

}  // namespace eaves::cuda
