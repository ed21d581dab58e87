#pragma once

namespace eaves {

struct MoveProblem;
struct ConcatProblem;
struct MapProblem;
struct MatvecProblem;
struct DotProblem;
struct Nrm2Problem;
struct SoftmaxProblem;
struct SoftmaxBackwardProblem;
struct SoftmaxPartialsProblem;
struct SoftmaxFinalizeProblem;
struct SoftmaxApplyProblem;
struct SoftmaxGroupedProblem;
struct MatmulSoftmaxProblem;
struct MergeProblem;
struct RopeProblem;
struct RopeTableProblem;
struct AppendProblem;
struct RmsNormProblem;
struct DecodeAttentionProblem;

}  // namespace eaves
