#pragma once

#include "cuda/linear/plan.h"
#include "cuda/linear/restore.cuh"

namespace eaves::cuda {

/// A LinearProblem whose x has the kernel's type and rows of whole aligned packs, and which does not mix.
struct LinearArgs {
  LinearPlan plan;
  const std::byte* x;
  int x_width;
  Output out;
  int64_t out_stride;
  /// Whether four results from a multiple of four on can be stored at once.
  bool out_aligned;
  /// Whether the weight can be copied to shared memory as it lies.
  bool direct;
  int64_t row_bytes;
  int64_t row_pitch;
  Weight weight;
  WeightReader reader;
  /// For the tensor cores, whose quantized weights are small enough for 32 bits.
  SmallDivisor block_rows;
  SmallDivisor block_columns;
  /// From one row's scales to the next's, within a warp's tiles.
  int scale_row_step;
  /// Of each row, so many scales are prefetched, so many at a time.
  int early_scales;
  int scales_per_fetch;
  Plane bias;
  bool routed;
  Input choices;
  int64_t experts;
  std::array<int64_t, Weight::kArrays> expert_strides;
  int64_t row_count;
  Indexer<LinearProblem::kArrays> rows;
};

/// The kernels of one format.
struct LinearKernels {
  ChunkFormat chunk;
  DType x_type;
  /// By the log2 of a warp's tiles of x.
  std::array<void (*)(LinearArgs), 4> kernels;
};

/// For f16 and bf16. A quantized weight has blocks of whole `group`s, which is 16, 32 or 128.
template <class X>
LinearKernels tensor_kernels(const Weight& weight, int group);

}  // namespace eaves::cuda
