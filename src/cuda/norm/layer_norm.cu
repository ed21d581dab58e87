#include "cuda/norm/centring.cuh"
#include "cuda/norm/forward.cuh"

namespace eaves::cuda {
namespace {

template <class C>
struct LayerNorm : NormOp<C> {
  using State = SumsState<C, 2>;
  using Row = Normaliser<C>;
  static constexpr int kReductions = 2;
  /// Whole chunks would spill. The speed of either is not measured against the other.
  static constexpr int kChunk = RowOp<C>::kChunk / 2;
  static constexpr bool kShortRows = false;
  static constexpr unsigned kRead = NormOp<C>::kRead | 1 << kBias;
  static constexpr unsigned kShared = NormOp<C>::kShared | 1 << kBias;
  NormConstants<C> constants;

  static EAVES_DEVICE Row begin(const RowPlace& /*place*/) { return {}; }

  template <class Chunk>
  EAVES_DEVICE void measure(const Chunk& chunk, const Chunk::Values& x, const Row& row, int round,
                            State& state) const {
    add_moments(chunk, x, constants, row, round, state);
  }

  EAVES_DEVICE void conclude(const State& state, Row& row, const RowPlace& /*place*/, int round) const {
    conclude_moments(state, constants, round, row);
  }

  template <class Chunk>
  static EAVES_DEVICE void write(const Chunk& chunk, Chunk::Values& values, const Row& row) {
    if (chunk.has(kResidual)) chunk.write(kResidual, values);
    chunk.each([&](int k) { values[k] = normalised(values[k], row); });
    if (chunk.has(kWeight)) chunk.visit(kWeight, [&](int k, C weight) { values[k] *= weight; });
    if (chunk.has(kBias)) chunk.visit(kBias, [&](int k, C bias) { values[k] += bias; });
    chunk.write(kResult, values);
  }
};

}  // namespace

void run_layer_norm(const NormProblem& problem, const Queue& queue) {
  with_type<float, double>(compute_type(problem.x.type), [&]<class C>(std::type_identity<C>) {
    run_rows(LayerNorm<C>{{}, {problem.columns, problem.eps}}, norm_job(problem), queue);
  });
}

}  // namespace eaves::cuda
