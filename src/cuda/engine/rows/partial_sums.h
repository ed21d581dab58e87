#pragma once

#include <span>

#include "cuda/engine/rows/plan.h"
#include "cuda/runtime/runtime.h"

namespace eaves::cuda {

/// Scratch in which the blocks leave their sums of columns, a row for each block or set of slices.
class PartialSums {
 public:
  /// Points each summed operand's `data` at its rows.
  PartialSums(const RowJob& job, const RowPlan& plan, DType compute, std::span<std::byte*> data,
              const Queue& queue);

  /// Adds the rows up, into the job's operands.
  void join() const;

 private:
  [[nodiscard]] std::byte* partials(int array) const;

  const RowJob& job_;
  const RowPlan& plan_;
  const Queue& queue_;
  DType compute_;
  int64_t rows_;
  Scratch scratch_;
};

}  // namespace eaves::cuda
