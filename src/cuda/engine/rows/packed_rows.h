#pragma once

#include <optional>

#include "cuda/engine/rows/job.h"
#include "cuda/runtime/runtime.h"

namespace eaves::cuda {

/// A job for a kernel that takes only rows of unit stride. Other operands are replaced by copies: the first in
/// the result, if that is free, and the rest in scratch. There is one result, of their type, which may replace
/// any.
class PackedRows {
 public:
  /// Queues the copies of those that are read.
  PackedRows(const RowJob& job, const RowTraits& traits, const Queue& queue);

  [[nodiscard]] const RowJob& job() const { return packed_; }

  /// Queues the copy back of the result, if it needs one.
  void unpack() const;

 private:
  void place_in_scratch(int array);
  void move(int array, const RowJob& from, const RowJob& to) const;

  const RowJob& given_;
  int result_;
  const Queue& queue_;
  RowJob packed_;
  std::optional<Scratch> scratch_[kMaxRowOperands];
};

}  // namespace eaves::cuda
