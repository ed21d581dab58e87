#pragma once

#include <cstdlib>
#include <optional>
#include <span>

#include "core/operand.h"

namespace eaves {

/// Turns x into scores: scale * x + mask, with hidden columns at -inf.
struct Scoring {
  double scale;
  /// boolean, the data's type, or the compute type.
  Input mask;
  int64_t mask_column_stride;
  /// i32 or i64, not yet clamped.
  Input lengths;
  /// Row i sees only the columns below i + causal_offset.
  bool causal;
  int64_t causal_offset;
};

enum class SoftmaxForm : std::uint8_t { softmax, log_softmax, logsumexp };

/// out may be exactly x. Only logsumexp, which writes one element a row, can have zero columns.
/// `rows` is in the order of x's memory. The offset of kCausalRow is a row's i, or 0 unless causal.
struct SoftmaxProblem {
  enum Array : std::uint8_t { kOut, kX, kMask, kLengths, kCausalRow };
  SoftmaxForm form;
  Input x;
  Output out;
  Scoring scoring;
  int64_t columns;
  int64_t x_column_stride;
  int64_t out_column_stride;
  Axes<5> rows;
};

/// out may be exactly y or dy.
struct SoftmaxBackwardProblem {
  enum Array : std::uint8_t { kOut, kY, kDy };
  DType type;
  const void* y;
  const void* dy;
  void* out;
  double scale;
  int64_t columns;
  int64_t column_stride[3];
  Axes<3> rows;
};

/// peak and total have the compute type. `tile` is at most `columns`.
struct SoftmaxPartialsProblem {
  enum Array : std::uint8_t { kX, kPeak, kTotal };
  Input x;
  void* peak;
  void* total;
  double scale;
  int64_t columns;
  int64_t tile;
  int64_t x_column_stride;
  int64_t peak_tile_stride;
  int64_t total_tile_stride;
  Axes<3> rows;
};

/// Each array is f16, bf16 or f32, or all are f64. An output may be tile 0 of its input. `tiles` may be 0.
struct SoftmaxFinalizeProblem {
  enum Array : std::uint8_t { kPeak, kTotal, kOutPeak, kOutInverse };
  Input peak;
  Input total;
  Output out_peak;
  Output out_inverse;
  int64_t tiles;
  int64_t peak_tile_stride;
  int64_t total_tile_stride;
  Axes<4> rows;
};

/// Every array has any type from f16 to f64. out may be exactly x.
struct SoftmaxApplyProblem {
  enum Array : std::uint8_t { kOut, kX, kPeak, kInverse };
  Input x;
  Input peak;
  Input inverse;
  Output out;
  double scale;
  int64_t columns;
  int64_t x_column_stride;
  int64_t out_column_stride;
  Axes<4> rows;
};

/// Group g has ceil(N / tile) tiles of M values from its offsets on, and is finalized into tile 0.
/// A group with no tile or no row is left alone. ops/ checks the groups on the CPU; the GPU skips bad ones.
struct SoftmaxGroupedProblem {
  struct Flat {
    Output array;
    int64_t size;
    int64_t stride;
    Input offsets;
    int64_t offsets_stride;
  };
  Flat peak;
  Flat total;
  Input sizes;
  int64_t sizes_stride[2];
  int64_t groups;
  int64_t tile;
};

/// out = softmax(a @ b) with a of (m, k) and b of (k, n), in one type; k may be zero.
struct MatmulSoftmaxProblem {
  enum Array : std::uint8_t { kOut, kA, kB, kMask, kLengths };
  DType type;
  const void* a;
  const void* b;
  void* out;
  Scoring scoring;
  int64_t m;
  int64_t n;
  int64_t k;
  int64_t a_stride[2];
  int64_t b_stride[2];
  int64_t out_stride[2];
  int64_t mask_row_stride;
  int64_t lengths_row_stride;
  Axes<5> batches;
};

/// The parts are `stacks` in turn, each `depth` deep: one deep stack, or a list of stacks of depth 1.
/// There may be no part, and no feature. Every Axes here has the same sizes. The values and out have one
/// type, except that f32 mixes with one 16-bit type. The outputs may be exactly one part.
struct MergeProblem {
  enum Array : std::uint8_t { kValue, kLse };
  struct Stack {
    Input value;
    const void* lse;
    int64_t feature_stride;
    int64_t depth_stride[2];
    Axes<2> rows;
  };
  std::span<const Stack> stacks;
  int64_t depth;
  Output out;
  void* out_lse;
  int64_t features;
  int64_t out_feature_stride;
  Axes<2> rows;
  bool base_two;

  /// The row axis along which the first part's elements lie closest, if that is closer than its features do.
  [[nodiscard]] std::optional<int> transposed_axis() const {
    std::optional<int> found;
    if (stacks.empty()) return found;
    int64_t closest = std::abs(stacks[0].feature_stride);
    for (int axis = 0; axis < rows.rank; ++axis) {
      const int64_t step = std::abs(stacks[0].rows.stride[kValue][axis]);
      if (step == 0 || step >= closest) continue;
      closest = step;
      found = axis;
    }
    return found;
  }
};

}  // namespace eaves
