#pragma once

// clang-format off
/// Applies a macro to every Problem. Each back end has a `run` for each, or the library does not link.
#define EAVES_PROBLEMS(apply) \
  apply(MoveProblem) \
  apply(ConcatProblem) \
  apply(TakeProblem) \
  apply(TopKProblem) \
  apply(SampleProblem) \
  apply(MapProblem) \
  apply(MatvecProblem) \
  apply(LinearProblem) \
  apply(QuantizeProblem) \
  apply(DequantizeProblem) \
  apply(DotProblem) \
  apply(Nrm2Problem) \
  apply(SoftmaxProblem) \
  apply(SoftmaxBackwardProblem) \
  apply(SoftmaxPartialsProblem) \
  apply(SoftmaxFinalizeProblem) \
  apply(SoftmaxApplyProblem) \
  apply(SoftmaxGroupedProblem) \
  apply(MatmulSoftmaxProblem) \
  apply(MergeProblem) \
  apply(RopeProblem) \
  apply(RopeTableProblem) \
  apply(AppendProblem) \
  apply(NormProblem) \
  apply(NormBackwardProblem) \
  apply(CrossEntropyProblem) \
  apply(DecodeAttentionProblem)
// clang-format on

namespace eaves {

#define EAVES_DECLARE(Problem) struct Problem;
EAVES_PROBLEMS(EAVES_DECLARE)
#undef EAVES_DECLARE

}  // namespace eaves
