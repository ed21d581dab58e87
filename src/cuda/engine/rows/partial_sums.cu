#include "cuda/backend.h"
#include "cuda/engine/rows/partial_sums.h"
#include "problem/reduce.h"

namespace eaves::cuda {
namespace {

/// The summed operands before this one.
int64_t count_sums(const RowPlan& plan, int end = kMaxRowOperands) {
  return std::count_if(plan.operands, plan.operands + end,
                       [](const Staging& of) { return of.mover == Mover::sums; });
}

}  // namespace

PartialSums::PartialSums(const RowJob& job, const RowPlan& plan, DType compute, std::span<std::byte*> data,
                         const Queue& queue)
    : job_(job),
      plan_(plan),
      queue_(queue),
      compute_(compute),
      rows_(plan.grid.blocks / plan.slices),
      scratch_(queue, count_sums(plan) * rows_ * job.columns * size_of(compute)) {
  for (int array = 0; array < kMaxRowOperands; ++array) {
    if (plan.operands[array].mover == Mover::sums) data[array] = partials(array);
  }
}

std::byte* PartialSums::partials(int array) const {
  return scratch_.as<std::byte>() + count_sums(plan_, array) * rows_ * job_.columns * size_of(compute_);
}

void PartialSums::join() const {
  for (int array = 0; array < kMaxRowOperands; ++array) {
    if (plan_.operands[array].mover != Mover::sums) continue;
    const RowJob::Operand& result = job_.operands[array];
    MatvecProblem sum{};
    sum.a = {partials(array), compute_};
    sum.out = {const_cast<void*>(result.data), result.type};
    sum.outputs = job_.columns;
    sum.a_output_stride = 1;
    sum.out_stride = result.column_stride;
    sum.terms = {1, {rows_}, {{job_.columns}, {0}}};
    sum.beta = {.value = 0};
    run(sum, queue_);
  }
}

}  // namespace eaves::cuda
