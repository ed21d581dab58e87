#pragma once

// matmul_softmax in two passes on the products of single warps, which every GPU has.

#include "cuda/matmul_softmax/tensor.cuh"

namespace eaves::cuda {

/// b's tile is staged as it lies: as (column, k) or as (k, column).
template <class T, class Shape>
class WarpTile : public ScoreTile<T, Shape, 2> {
  static constexpr int kDepth = Shape::kDepth;

 public:
  static constexpr int kStageElements = kDepth * PaddedLines<kScoreTileColumns>::kPitch;
  static constexpr int kSlackBytes = 0;

  static EAVES_DEVICE T* stages() { return reinterpret_cast<T*>(dynamic_shared()); }

  static EAVES_DEVICE void stage_columns(const MatmulSoftmax& args, T* staged, const T* b, int columns) {
    const int64_t* stride = args.problem.b_stride;
    const auto depth = static_cast<int>(args.problem.k);
    if (args.b_by_columns) {
      stage_patch<Shape, kScoreTileColumns, kDepth>(
          staged, Patch<T>{b, columns, depth, stride[1], stride[0], args.b_in_packs});
    } else {
      stage_patch<Shape, kDepth, kScoreTileColumns>(
          staged, Patch<T>{b, depth, columns, stride[0], stride[1], args.b_in_packs});
    }
  }

  static EAVES_DEVICE void publish() {}

  /// With no mask, `use` follows the product with no branch between, so that the compiler interleaves the two.
  template <bool Masked, class Fetch, class Use>
  EAVES_DEVICE void multiply(const MatmulSoftmax& args, const T* staged, Fetch fetch, Use use) {
    constexpr LaneRows kAll{0, WarpTile::kRows};
    fetch();
    if (args.b_by_columns) {
      multiply_by<true>(staged);
      if constexpr (!Masked) use(kAll);
    } else {
      multiply_by<false>(staged);
      if constexpr (!Masked) use(kAll);
    }
    if constexpr (Masked) use(kAll);
  }

 private:
  template <bool ByColumns>
  EAVES_DEVICE void multiply_by(const T* staged) {
    constexpr int kColumnStride = ByColumns ? PaddedLines<kDepth>::kPitch : 1;
    constexpr int kDepthStride = ByColumns ? 1 : PaddedLines<kScoreTileColumns>::kPitch;
    staged += lane_index() % 8 * (ByColumns ? kColumnStride : kDepthStride) +
              lane_index() / 8 % 2 * 8 * kDepthStride + lane_index() / 16 * 8 * kColumnStride;
#pragma unroll
    for (int group = 0; group < kScoreTileColumns / 8; group += 2) {
#pragma unroll
      for (int step = 0; step < kDepth / 16; ++step) {
        const auto b = load_matrices<!ByColumns>(staged + 16 * step * kDepthStride + 8 * group * kColumnStride);
#pragma unroll
        for (int slab = 0; slab < Shape::kSlabs; ++slab) {
          auto& scores = this->scores_[slab];
          if (step == 0) scores[group] = scores[group + 1] = {};
          multiply_add<T>(scores[group], this->a_[slab][step], {b[0], b[1]});
          multiply_add<T>(scores[group + 1], this->a_[slab][step], {b[2], b[3]});
        }
      }
    }
  }
};

template <class T, bool Masked, int Depth, int Slabs, int Stages, int Blocks>
BandKernel four_warps() {
  return band_kernel_of<WarpTile<T, TensorShape<Depth, Slabs, Stages, Blocks>>, Masked>();
}

template <class T>
BandKernel warp_band_kernel(const MatmulSoftmaxProblem& problem, const DeviceInfo& device) {
  // Tuned on an H100. With a mask, three blocks would spill.
  if (problem.scoring.mask.data != nullptr) {
    if (problem.k <= 64) return four_warps<T, true, 64, 1, 3, 2>();
    if (problem.k <= 128) return four_warps<T, true, 128, 1, 2, 2>();
    return four_warps<T, true, 256, 1, 2, 2>();
  }
  if (problem.k <= 64) return four_warps<T, false, 64, 2, 3, 3>();
  if (problem.k <= 128) return four_warps<T, false, 128, 2, 2, 2>();
  const BandKernel tall = four_warps<T, false, 256, 2, 2, 2>();
  return tall.shared_bytes <= device.max_shared_bytes ? tall : four_warps<T, false, 256, 1, 2, 2>();
}

}  // namespace eaves::cuda
