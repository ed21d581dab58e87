#pragma once

// Which rows of x a block takes. With experts, every block finds its own in the choices, so that grouping them
// needs neither a launch nor scratch.

#include "cuda/engine/reduce/reduce.cuh"
#include "cuda/linear/args.cuh"

namespace eaves::cuda {

class Batches {
 public:
  /// Without experts, neither this nor find() reads global memory.
  EAVES_DEVICE Batches(const LinearArgs& args, int slot) : args_(args) {
    if (args.routed) expert_ = args.plan.slot_is_row ? choice_of(slot) : slot - 1;
  }

  /// Counts the slot's rows.
  EAVES_DEVICE void find(int slot) {
    const LinearArgs& args = args_;
    const LinearPlan& plan = args.plan;
    if (!args.routed) {
      first_ = int64_t{slot} * plan.batch_rows;
      count_ = at_most(args.row_count - first_, plan.batch_rows);
      return;
    }
    // A match before the slot's own row makes the total negative.
    constexpr int kTaken = -(1 << 16);
    int own = 0;
#pragma unroll 4
    for (int64_t row = thread_index(); row < args.row_count; row += block_threads()) {
      if (choice_of(row) == expert_) own += plan.slot_is_row && row < slot ? kTaken : 1;
    }
    const int so_far = sum_up_to_lane(own);
    auto* warp_totals = reinterpret_cast<int*>(places() + plan.batch_rows);
    if (lane_index() == kWarp - 1) warp_totals[thread_index() / kWarp] = so_far;
    __syncthreads();
    first_ = so_far - own;
#pragma unroll 1
    for (int warp = 0; warp < block_threads() / kWarp; ++warp) {
      count_ += warp_totals[warp];
      if (warp < thread_index() / kWarp) first_ += warp_totals[warp];
    }
    own_ = own;
  }

  /// -1 for padding, and the number of experts for a choice out of range.
  [[nodiscard]] EAVES_DEVICE int expert() const { return expert_; }
  [[nodiscard]] EAVES_DEVICE int count() const { return count_; }
  static EAVES_DEVICE BatchRow* places() { return reinterpret_cast<BatchRow*>(dynamic_shared()); }

  /// Fills in the places of a batch, for the block to read after a barrier.
  EAVES_DEVICE void place(int begin, int rows) const {
    const int64_t end =
        args_.routed ? (first_ < begin + rows && first_ + own_ > begin ? args_.row_count : 0) : first_ + rows;
    int64_t index = args_.routed ? first_ - begin : thread_index();
#pragma unroll 1
    for (int64_t row = (args_.routed ? 0 : first_) + thread_index(); row < end && index < rows;
         row += block_threads()) {
      if (args_.routed && choice_of(row) != expert_) continue;
      const auto offsets = args_.rows(row);
      if (index >= 0)
        places()[index] = {args_.x + offsets[LinearProblem::kX] * args_.x_width, offsets[LinearProblem::kOut]};
      index += args_.routed ? 1 : block_threads();
    }
  }

 private:
  [[nodiscard]] EAVES_DEVICE int choice_of(int64_t row) const {
    const int64_t choice = load_index(args_.choices, args_.rows.offset(row, LinearProblem::kChoice));
    return static_cast<int>(choice < 0 ? -1 : std::min(choice, int64_t{args_.experts}));
  }

  const LinearArgs& args_;
  int expert_ = 0;
  int count_ = 0;
  /// The block's first row or, with experts, how many of the rows other threads found before this one's `own_`.
  int64_t first_ = 0;
  int own_ = 0;
};

}  // namespace eaves::cuda
