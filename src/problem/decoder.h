#pragma once

#include "core/operand.h"
#include "problem/rope.h"

namespace eaves {

/// out has x's type and may be exactly x. weight and residual have x's type or the compute type.
struct RmsNormProblem {
  enum Array : std::uint8_t { kOut, kX, kResidual };
  Input x;
  Input weight;
  Output residual;
  void* out;
  double eps;
  int64_t columns;
  int64_t column_stride[3];
  int64_t weight_stride;
  Axes<3> rows;
};

/// q and out have `type`; their token strides are unused. out_lse has the compute type.
/// Lengths are clamped to [0, pages_per_sequence * page_size]. ops/ checks the pages in use on the CPU;
/// on the GPU a bad one gives NaN for its sequence.
struct DecodeAttentionProblem {
  /// Of `type`, or fp8 that `scale` multiplies.
  struct Cache {
    Input array;
    int64_t features;
    HeadStrides strides;
    Factor scale;
  };
  DType type;
  const void* q;
  HeadStrides q_strides;
  Cache k;
  Cache v;
  void* out;
  HeadStrides out_strides;
  void* out_lse;
  int64_t out_lse_stride[2];
  int64_t sequences;
  int64_t query_heads;
  int64_t cache_heads;
  int64_t pages;
  int64_t page_size;
  Input lengths;
  int64_t lengths_stride;
  /// Where absent, sequence b owns page b and pages_per_sequence is 1.
  Input page_table;
  int64_t page_table_stride[2];
  int64_t pages_per_sequence;
  /// At least 1, and without a window at least the capacity of a sequence.
  int64_t window;
  double scale;
};

}  // namespace eaves
