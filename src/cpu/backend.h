#pragma once

#include <string_view>

#include "problem/list.h"

namespace eaves::cpu {

std::string_view instruction_set();
int thread_count();

void run(const MoveProblem& problem);
void run(const ConcatProblem& problem);
void run(const MapProblem& problem);
void run(const MatvecProblem& problem);
void run(const DotProblem& problem);
void run(const Nrm2Problem& problem);
void run(const SoftmaxProblem& problem);
void run(const SoftmaxBackwardProblem& problem);
void run(const SoftmaxPartialsProblem& problem);
void run(const SoftmaxFinalizeProblem& problem);
void run(const SoftmaxApplyProblem& problem);
void run(const SoftmaxGroupedProblem& problem);
void run(const MatmulSoftmaxProblem& problem);
void run(const MergeProblem& problem);
void run(const RopeProblem& problem);
void run(const RopeTableProblem& problem);
void run(const AppendProblem& problem);
void run(const RmsNormProblem& problem);
void run(const DecodeAttentionProblem& problem);

}  // namespace eaves::cpu
