#pragma once

#include "core/operand.h"

namespace eaves {

/// A row has at least one column. ops/ checks the targets on the CPU; on the GPU a bad one gives NaN for its
/// row.
struct CrossEntropyProblem {
  enum Array : std::uint8_t { kLogits, kGradient, kTargets, kLoss, kRowScale };
  Input logits;
  Input targets;
  /// Of the compute type. row_scale may be null.
  void* loss;
  const void* row_scale;
  /// Null, or of the logits' type and possibly exactly them.
  void* gradient;
  Factor alpha;
  int64_t ignore_index;
  double smoothing;
  /// 0 for none.
  double softcap;
  int64_t columns;
  int64_t column_stride[2];
  Axes<5> rows;
};

}  // namespace eaves
