#pragma once

// From single elements, or packs that need no masking within, to the scores that a thread holds.

#include "cuda/softmax/softmax.cuh"

namespace eaves::cuda {

/// A thread's columns are member, member + step, and so on.
struct Comb {
  int member;
  int step;

  /// How many of them lie below `count`; step is a power of two.
  [[nodiscard]] EAVES_DEVICE int below(int count) const {
    return (count - member + step - 1) >> __popc(step - 1);
  }
};

/// Reads `used` columns in packs of N, `jump` elements apart. Those from `seen` on are hidden.
template <int N, class C, std::size_t K, class T, class Stride>
EAVES_DEVICE void read_scores(const SoftmaxTask& args, const T* x, Stride jump, int seen, int used,
                              std::array<C, K>& scores) {
  constexpr int kChunk = ceil_div(4, N);
  Pack<T, N> raw[K / N];
  for_used<K / N, kChunk>(used / N, [&](int p) {
    raw[p] = p * N < seen ? load<T, N>(x) : Pack<T, N>{};
    x += jump;
  });
  const auto scale = static_cast<C>(args.scoring.scale);
  for_used<K / N, kChunk>(used / N, [&](int p) {
    const auto values = widen<C>(raw[p]);
#pragma unroll
    for (int i = 0; i < N; ++i)
      scores[p * N + i] = p * N < seen ? rounded_product(values[i], scale) : -kInfinity<C>;
  });
}

template <class T, class C, int K>
EAVES_DEVICE void apply_mask(const auto& args, const Slice& slice, const Comb& comb, int seen,
                             Values<C, K>& scores) {
  if (args.scoring.mask.data == nullptr) return;
  switch_mask<T, C>(args.scoring.mask.type, [&]<class M>(std::type_identity<M>) {
    const int64_t stride = args.scoring.mask_column_stride;
    const M* mask = static_cast<const M*>(args.scoring.mask.data) +
                    slice.offset(args, SoftmaxTask::kMask, stride) + comb.member * stride;
    for_used<K>(seen, [&](int k) {
      scores[k] = masked(scores[k], k < seen ? load<M, 1>(mask) : Pack<M, 1>{}, 0);
      mask += comb.step * stride;
    });
  });
}

}  // namespace eaves::cuda
