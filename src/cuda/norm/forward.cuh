#pragma once

// What rms_norm and layer_norm share: their arrays, and the sum into the residual.

#include "cuda/engine/rows/rows.cuh"
#include "problem/norm.h"

namespace eaves::cuda {

enum NormArray : std::uint8_t { kInput, kResidual, kWeight, kResult, kBias };

template <class C>
struct NormOp : RowOp<C> {
  static constexpr unsigned kRead = 1 << kInput | 1 << kResidual | 1 << kWeight;
  static constexpr unsigned kWritten = 1 << kResidual | 1 << kResult;
  static constexpr unsigned kShared = 1 << kWeight;
  static constexpr int kHeldBytes = 128;

  template <class Chunk>
  static EAVES_DEVICE Chunk::Values read(const Chunk& chunk) {
    auto values = chunk.read(kInput);
    if (chunk.has(kResidual)) {
      chunk.visit(kResidual, [&](int k, C residual) { values[k] += residual; });
      chunk.round_for(kResidual, values);
    }
    return values;
  }
};

inline RowJob norm_job(const NormProblem& problem) {
  RowJob job;
  job.columns = problem.columns;
  job.operands[kInput] = {problem.x.data, problem.x.type, problem.column_stride[NormProblem::kX]};
  job.operands[kResidual] = {problem.residual.data, problem.residual.type,
                             problem.column_stride[NormProblem::kResidual]};
  job.operands[kWeight] = {problem.weight.data, problem.weight.type, problem.weight_stride};
  job.operands[kResult] = {problem.out, problem.x.type, problem.column_stride[NormProblem::kOut]};
  job.operands[kBias] = {problem.bias.data, problem.bias.type, problem.bias_stride};
  job.set_rows(problem.rows, {kResult, kInput, kResidual});
  return job;
}

void run_layer_norm(const NormProblem& problem, const Queue& queue);

}  // namespace eaves::cuda
