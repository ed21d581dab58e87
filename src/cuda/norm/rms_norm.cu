#include "cuda/engine/rows/rows.cuh"
#include "problem/decoder.h"

namespace eaves::cuda {
namespace {

enum Array : std::uint8_t { kX, kResidual, kWeight, kOut };

template <class C>
struct RmsNorm : RowOp<C> {
  using State = SquaresState<C>;
  /// A value is multiplied by one and then the other, since their product may be out of range.
  struct Row {
    C scale;
    C factor;
  };
  static constexpr unsigned kRead = 1 << kX | 1 << kResidual | 1 << kWeight;
  static constexpr unsigned kWritten = 1 << kResidual | 1 << kOut;

  C inverse_columns;
  /// eps at each of the State's scales.
  C eps;
  C eps_scaled_down;
  C eps_scaled_up;
  /// Under this, a sum of squares may have lost terms that matter beside eps.
  C least_sum;

  explicit RmsNorm(const RmsNormProblem& problem)
      : inverse_columns(static_cast<C>(1.0 / static_cast<double>(problem.columns))),
        eps(static_cast<C>(problem.eps)),
        eps_scaled_down(static_cast<C>(problem.eps / State::kRescale / State::kRescale)),
        eps_scaled_up(static_cast<C>(std::min<double>(problem.eps, 1 / State::kLimit) * State::kRescale *
                                     State::kRescale)),
        least_sum(problem.eps < 1 / State::kLimit ? 1 / State::kLimit : 0) {}

  static EAVES_DEVICE Row begin(const RowPlace& /*place*/) { return {}; }

  template <class Chunk>
  static EAVES_DEVICE Chunk::Values read(const Chunk& chunk) {
    auto values = chunk.read(kX);
    if (chunk.has(kResidual)) {
      chunk.visit(kResidual, [&](int k, C residual) { values[k] += residual; });
      chunk.round_for(kResidual, values);
    }
    return values;
  }

  template <class Chunk>
  EAVES_DEVICE void measure(const Chunk& chunk, const Chunk::Values& values, const Row& /*row*/, int /*round*/,
                            State& state) const {
    C sum = 0;
    chunk.each([&](int k) { sum = std::fma(values[k], values[k], sum); });
    const bool in_range = !(sum > State::kLimit || sum < least_sum);
    if (in_range && (state.scale == 1 || state.sum == 0)) {
      state = {1, state.sum + sum};
      return;
    }
    const C scale = in_range ? 1 : sum > 1 ? 1 / State::kRescale : State::kRescale;
    sum = 0;
    chunk.each([&](int k) { sum = std::fma(values[k] * scale, values[k] * scale, sum); });
    state = state.merged({scale, sum});
  }

  EAVES_DEVICE void conclude(const State& state, Row& row, const RowPlace& /*place*/, int /*round*/) const {
    const C floor = state.scale == 1 ? eps : state.scale < 1 ? eps_scaled_down : eps_scaled_up;
    row = {state.scale, rsqrt(std::fma(state.sum, inverse_columns, floor))};
  }

  template <class Chunk>
  static EAVES_DEVICE void write(const Chunk& chunk, Chunk::Values& values, const Row& row) {
    if (chunk.has(kResidual)) chunk.write(kResidual, values);
    if (row.scale != 1) chunk.each([&](int k) { values[k] *= row.scale; });
    chunk.visit(kWeight, [&](int k, C weight) { values[k] = values[k] * row.factor * weight; });
    chunk.write(kOut, values);
  }
};

}  // namespace

void run(const RmsNormProblem& problem, const Queue& queue) {
  using Problem = RmsNormProblem;
  RowJob job;
  job.columns = problem.columns;
  job.operands[kX] = {problem.x.data, problem.x.type, problem.column_stride[Problem::kX]};
  job.operands[kResidual] = {problem.residual.data, problem.residual.type,
                             problem.column_stride[Problem::kResidual]};
  job.operands[kWeight] = {problem.weight.data, problem.weight.type, problem.weight_stride};
  job.operands[kOut] = {problem.out, problem.x.type, problem.column_stride[Problem::kOut]};
  job.set_rows(problem.rows, {kOut, kX, kResidual});
  with_type<float, double>(compute_type(problem.x.type),
                           [&]<class C>(std::type_identity<C>) { run_rows(RmsNorm<C>(problem), job, queue); });
}

}  // namespace eaves::cuda
