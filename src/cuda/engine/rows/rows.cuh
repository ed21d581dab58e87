#pragma once

// The row engine: run_rows() plans a job, and launches the kernels for it. op.cuh says what an operation gives
// it.

#include "cuda/engine/rows/held.cuh"
#include "cuda/engine/rows/launch.cuh"
#include "cuda/engine/rows/staged.cuh"
#include "cuda/engine/rows/summing.cuh"

namespace eaves::cuda {

template <class Op>
RowKernel<Op> kernel_for(const RowPlan& plan) {
  if constexpr (std::is_same_v<typename Op::C, float>) {
    const auto holder = [&]<class T>(std::type_identity<T>) {
      constexpr bool kLight = Op::kHeldBytes > 0;
      if (plan.tree.lanes < kWarp)
        return plan.light ? hold_rows<Op, T, kLight, true> : hold_rows<Op, T, false, true>;
      return plan.light ? hold_rows<Op, T, kLight, false> : hold_rows<Op, T, false, false>;
    };
    if constexpr (Op::kHoldsF32) {
      if (plan.held) return with_type<f16, bf16, float>(plan.operands[0].type, holder);
    } else {
      if (plan.held) return with_type<f16, bf16>(plan.operands[0].type, holder);
    }
  }
  return stage_rows<Op>;
}

template <class Op>
void run_rows(const Op& op, const RowJob& job, const Queue& queue) {
  using C = Op::C;
  const RowTraits traits{.compute_width = kWidth<C>,
                         .reductions = Op::kReductions,
                         .state_bytes = kWidth<typename Op::State>,
                         .run_bytes = Op::kRunBytes,
                         .read = Op::kRead,
                         .written = Op::kWritten,
                         .summed = Op::kSummed,
                         .shared = Op::kShared,
                         .short_rows = Op::kShortRows,
                         .held_bytes = Op::kHeldBytes,
                         .holds_f32 = Op::kHoldsF32,
                         .reads_again = Op::kReadsAgain,
                         .least_fill = Op::kLeastFill};
  if constexpr (Op::kSummed != 0) {
    run_summing(op, job, traits, queue);
  } else {
    const RowPlan plan = plan_rows(job, traits, queue.info());
    RowArgs<Op> args{op, 0, nullptr, nullptr, nullptr, RowLaunch(job, plan)};
    launch_rows(kernel_for<Op>(plan), args, job.rows.count(), queue);
  }
}

}  // namespace eaves::cuda
