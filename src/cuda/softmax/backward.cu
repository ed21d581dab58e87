#include "cuda/engine/rows/rows.cuh"
#include "problem/softmax.h"

namespace eaves::cuda {
namespace {

enum Array : std::uint8_t { kY, kDy, kOut };

template <class C>
struct SoftmaxBackward : RowOp<C> {
  /// The sum of y * dy.
  using Row = C;
  static constexpr unsigned kRead = 1 << kY | 1 << kDy;
  static constexpr unsigned kWritten = 1 << kOut;
  static constexpr bool kReadsAgain = true;
  /// Large jobs are staged, where 768 columns reached 90% of a copy in short runs, and 97% in long ones (H200).
  static constexpr int kLeastFill = 100;
  C scale;

  static EAVES_DEVICE Row begin(const RowPlace& /*place*/) { return 0; }

  template <class Chunk>
  static EAVES_DEVICE Chunk::Values read(const Chunk& chunk) {
    return chunk.read(kY);
  }

  template <class Chunk>
  static EAVES_DEVICE void measure(const Chunk& chunk, const Chunk::Values& y, Row /*row*/, int /*round*/,
                                   SumState<C>& state) {
    chunk.visit(kDy, [&](int k, C dy) { state.sum = std::fma(y[k], dy, state.sum); });
  }

  static EAVES_DEVICE void conclude(const SumState<C>& state, Row& mean, const RowPlace& /*place*/,
                                    int /*round*/) {
    mean = state.sum;
  }

  template <class Chunk>
  EAVES_DEVICE void write(const Chunk& chunk, Chunk::Values& y, Row mean) const {
    chunk.visit(kDy, [&](int k, C dy) { y[k] = scale * y[k] * (dy - mean); });
    chunk.write(kOut, y);
  }
};

}  // namespace

void run(const SoftmaxBackwardProblem& problem, const Queue& queue) {
  using Problem = SoftmaxBackwardProblem;
  RowJob job;
  job.columns = problem.columns;
  job.operands[kY] = {problem.y, problem.type, problem.column_stride[Problem::kY]};
  job.operands[kDy] = {problem.dy, problem.type, problem.column_stride[Problem::kDy]};
  job.operands[kOut] = {problem.out, problem.type, problem.column_stride[Problem::kOut]};
  job.set_rows(problem.rows, {kOut, kY, kDy});
  with_type<float, double>(compute_type(problem.type), [&]<class C>(std::type_identity<C>) {
    run_rows(SoftmaxBackward<C>{{}, static_cast<C>(problem.scale)}, job, queue);
  });
}

}  // namespace eaves::cuda
