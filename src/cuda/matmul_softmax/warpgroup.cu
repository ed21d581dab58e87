// matmul_softmax in two passes on Hopper's warpgroup products. Only this file is compiled for sm_90a.

#include "cuda/device/warpgroup.cuh"
#include "cuda/matmul_softmax/tensor.cuh"

namespace eaves::cuda {
namespace {

/// 64 columns of b by 64 of k, in the 128-byte swizzle that the tensor cores read: a column is a line of eight
/// packs, and line n has its pack p in place p ^ n % 8.
struct Panel {
  static constexpr int kPitch = 64;
  static constexpr int kElements = kScoreTileColumns * kPitch;
  /// The swizzle goes by the address, and repeats after so many bytes.
  static constexpr int kAlignment = 1024;

  static constexpr int place_of(int line, int k) { return k ^ line % 8 * kLanes<f16>; }
  /// A lane gets the products of lines 8 * i + 2 * (lane % 4) and the next. Swapping two fields of the number
  /// makes those whole packs of columns.
  static constexpr int source_of(int line) {
    return (line & 0b100001) | (line & 0b110) << 2 | (line >> 2 & 0b110);
  }

  /// The matrix descriptor of 16 along k, from `start` on: the address, the distance from eight lines to the
  /// next eight, both in packs, and the kind of swizzle.
  static EAVES_DEVICE std::uint64_t descriptor(const void* start) {
    constexpr std::uint64_t kLayout = std::uint64_t{kAlignment / kPackBytes} << 32 | std::uint64_t{1} << 62;
    return kLayout | (address_of(start) / kPackBytes & 0x3FFF);
  }
};

/// For a b whose columns run along k.
template <class T, class Shape>
class WarpgroupTile : public ScoreTile<T, Shape, kLanes<T>> {
  static_assert(Shape::kWarps == 4 && Shape::kSlabs <= 2);

 public:
  static constexpr int kStageElements = Shape::kDepth / Panel::kPitch * Panel::kElements;
  static constexpr int kSlackBytes = Panel::kAlignment;

  static EAVES_DEVICE T* stages() {
    return reinterpret_cast<T*>(dynamic_shared() + (-address_of(dynamic_shared()) & (Panel::kAlignment - 1)));
  }

  static EAVES_DEVICE void stage_columns(const MatmulSoftmax& args, T* staged, const T* b, int columns) {
#pragma unroll
    for (int k = 0; k < Shape::kDepth; k += Panel::kPitch, staged += Panel::kElements) {
      stage_patch<Shape, kScoreTileColumns, Panel::kPitch, Panel>(
          staged, Patch<T>{b + k, columns, static_cast<int>(args.problem.k) - k, args.problem.b_stride[1], 1,
                           args.b_in_packs});
    }
  }

  static EAVES_DEVICE void publish() { publish_to_products(); }

  /// The first slab's exponentials overlap the second's products.
  template <bool Masked, class Fetch, class Use>
  EAVES_DEVICE void multiply(const MatmulSoftmax& /*args*/, const T* staged, Fetch fetch, Use use) {
    const std::uint64_t b = Panel::descriptor(staged);
    begin_products();
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
#pragma unroll
      for (int k = 0; k < Shape::kDepth; k += 16) {
        const int packs = (k / Panel::kPitch * Panel::kElements + k % Panel::kPitch) / kLanes<T>;
        start_product<T>(this->scores_[slab], this->a_[slab][k / 16], b + packs, k > 0);
      }
      commit_products();
    }
    fetch();
    wait_for_products<Shape::kSlabs - 1>(this->scores_[0]);
    use(LaneRows{0, 2});
    if constexpr (Shape::kSlabs == 2) {
      wait_for_products<0>(this->scores_[1]);
      use(LaneRows{2, 4});
    }
  }
};

template <class T, bool Masked, int Depth, int Slabs, int Stages, int Blocks>
BandKernel one_warpgroup() {
  return band_kernel_of<WarpgroupTile<T, TensorShape<Depth, Slabs, Stages, Blocks>>, Masked>();
}

}  // namespace

BandKernel warpgroup_band_kernel(const MatmulSoftmaxProblem& problem) {
  // The tallest bands that the registers hold, since each band reads b from L2 twice. On an H100, six other
  // shapes at a depth of 128, with up to four warpgroups, were 4 to 18% slower.
  return with_type<f16, bf16>(problem.type, [&]<class T>(std::type_identity<T>) {
    if (problem.scoring.mask.data != nullptr) {
      if (problem.k <= 64) return one_warpgroup<T, true, 64, 2, 3, 2>();
      if (problem.k <= 128) return one_warpgroup<T, true, 128, 2, 3, 2>();
      return one_warpgroup<T, true, 256, 1, 2, 2>();
    }
    if (problem.k <= 64) return one_warpgroup<T, false, 64, 2, 3, 3>();
    if (problem.k <= 128) return one_warpgroup<T, false, 128, 2, 3, 2>();
    return one_warpgroup<T, false, 256, 2, 2, 2>();
  });
}

}  // namespace eaves::cuda
