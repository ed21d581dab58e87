#include "cuda/engine/rows/rows.cuh"
#include "problem/softmax.h"

namespace eaves::cuda {
namespace {

enum Array : std::uint8_t { kX, kOut, kPeak, kInverse };

template <class C>
struct Apply : RowOp<C> {
  struct Row {
    C shift;
    C inverse;
  };
  static constexpr int kReductions = 0;
  static constexpr unsigned kRead = 1 << kX;
  static constexpr unsigned kWritten = 1 << kOut;
  Input peak;
  Input inverse;
  C scale;

  [[nodiscard]] EAVES_DEVICE Row begin(const RowPlace& place) const {
    return {shift_for(load_as<C>(peak, place.offset(kPeak))), load_as<C>(inverse, place.offset(kInverse))};
  }

  template <class Chunk>
  static EAVES_DEVICE Chunk::Values read(const Chunk& chunk) {
    return chunk.read(kX);
  }

  template <class Chunk>
  EAVES_DEVICE void write(const Chunk& chunk, Chunk::Values& values, const Row& row) const {
    chunk.each([&](int k) { values[k] = fast_exp(values[k] * scale - row.shift) * row.inverse; });
    chunk.write(kOut, values);
  }
};

}  // namespace

void run(const SoftmaxApplyProblem& problem, const Queue& queue) {
  RowJob job;
  job.columns = problem.columns;
  job.operands[kX] = {problem.x.data, problem.x.type, problem.x_column_stride};
  job.operands[kOut] = {problem.out.data, problem.out.type, problem.out_column_stride};
  job.set_rows(problem.rows, {kOut, kX, kPeak, kInverse});
  const DType compute = compute_type(problem.x.type, problem.out.type, problem.peak.type, problem.inverse.type);
  with_type<float, double>(compute, [&]<class C>(std::type_identity<C>) {
    run_rows(Apply<C>{{}, problem.peak, problem.inverse, static_cast<C>(problem.scale)}, job, queue);
  });
}

}  // namespace eaves::cuda
