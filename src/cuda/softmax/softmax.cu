// softmax and log_softmax.

#include "cuda/softmax/scores.cuh"

namespace eaves::cuda {
namespace {

template <class C>
struct Softmax : ScoresOp<C> {
  struct Row {
    C shift;
    /// The logarithm of the total, or else its inverse.
    C norm;
  };
  static constexpr unsigned kWritten = 1 << kOut;
  static constexpr int kHeldBytes = 128;
  bool logarithm;

  static EAVES_DEVICE Row begin(const RowPlace& /*place*/) { return {}; }

  EAVES_DEVICE void conclude(const SoftmaxState<C>& state, Row& row, const RowPlace& /*place*/,
                             int /*round*/) const {
    const Partial<C>& all = state.partial;
    row.shift = shift_for(all.peak);
    if (logarithm) {
      row.norm = all.log_total();
    } else {
      row.norm = all.peak == -kInfinity<C> ? 0 : fast_inverse(all.total);
    }
  }

  template <class Chunk>
  EAVES_DEVICE void write(const Chunk& chunk, Chunk::Values& scores, const Row& row) const {
    if (logarithm) {
      chunk.each([&](int k) { scores[k] = scores[k] - row.shift - row.norm; });
    } else {
      chunk.each([&](int k) { scores[k] = fast_exp(scores[k] - row.shift) * row.norm; });
    }
    chunk.write(kOut, scores);
  }
};

}  // namespace

void run(const SoftmaxProblem& problem, const Queue& queue) {
  if (problem.form == SoftmaxForm::logsumexp) return run_logsumexp(problem, queue);
  RowJob job = scores_job(problem);
  job.operands[kOut] = {problem.out.data, problem.out.type, problem.out_column_stride};
  with_type<float, double>(compute_type(problem.x.type, problem.out.type), [&]<class C>(std::type_identity<C>) {
    run_rows(Softmax<C>{ScoresOp<C>(problem.scoring), problem.form == SoftmaxForm::log_softmax}, job, queue);
  });
}

}  // namespace eaves::cuda
