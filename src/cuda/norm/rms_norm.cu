#include "cuda/norm/forward.cuh"

namespace eaves::cuda {
namespace {

template <class C>
struct RmsNorm : NormOp<C> {
  using State = SquaresState<C>;
  /// Short runs cost this little arithmetic nothing, and are quicker in a step of decoding.
  static constexpr int kLeastFill = 0;
  /// A value is multiplied by one and then the other, since their product may be out of range.
  struct Row {
    C scale;
    C factor;
  };

  C weight_offset;
  C inverse_columns;
  /// eps at each of the State's scales.
  C eps;
  C eps_scaled_down;
  C eps_scaled_up;
  /// Under this, a sum of squares may have lost terms that matter beside eps.
  C least_sum;

  explicit RmsNorm(const NormProblem& problem)
      : weight_offset(static_cast<C>(problem.weight_offset)),
        inverse_columns(static_cast<C>(1.0 / static_cast<double>(problem.columns))),
        eps(static_cast<C>(problem.eps)),
        eps_scaled_down(static_cast<C>(problem.eps / State::kRescale / State::kRescale)),
        eps_scaled_up(static_cast<C>(std::min<double>(problem.eps, 1 / State::kLimit) * State::kRescale *
                                     State::kRescale)),
        least_sum(problem.eps < 1 / State::kLimit ? 1 / State::kLimit : 0) {}

  static EAVES_DEVICE Row begin(const RowPlace& /*place*/) { return {}; }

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
    const C factor = rsqrt(std::fma(state.sum, inverse_columns, floor));
    // Scaling down comes last, or small values would underflow before the factor brings them back.
    row = state.scale < 1 ? Row{factor, state.scale} : Row{state.scale, factor};
  }

  template <class Chunk>
  EAVES_DEVICE void write(const Chunk& chunk, Chunk::Values& values, const Row& row) const {
    if (chunk.has(kResidual)) chunk.write(kResidual, values);
    if (row.scale != 1) chunk.each([&](int k) { values[k] *= row.scale; });
    chunk.each([&](int k) { values[k] *= row.factor; });
    if (chunk.has(kWeight)) chunk.visit(kWeight, [&](int k, C weight) { values[k] *= weight + weight_offset; });
    chunk.write(kResult, values);
  }
};

}  // namespace

void run(const NormProblem& problem, const Queue& queue) {
  if (problem.centred) return run_layer_norm(problem, queue);
  const RowJob job = norm_job(problem);
  with_type<float, double>(compute_type(problem.x.type),
                           [&]<class C>(std::type_identity<C>) { run_rows(RmsNorm<C>(problem), job, queue); });
}

}  // namespace eaves::cuda
