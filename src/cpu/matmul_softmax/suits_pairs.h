#pragma once

#include <atomic>

#include "cpu/parallel.h"
#include "cpu/simd/pairs.h"
#include "problem/softmax.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// The product of pairs flushes subnormals, which cannot show in a softmax while no factor is huge.
inline bool suits_pairs(const MatmulSoftmaxProblem& problem) {
  constexpr float kHuge = 0x1p30F;
  if (!multiplies_pairs() || problem.type != DType::bf16 || problem.a_stride[1] != 1 ||
      problem.b_stride[0] != 1 || (problem.k | problem.a_stride[0] | problem.b_stride[1]) % 2 != 0 ||
      std::abs(problem.scoring.scale) > kHuge)
    return false;
  std::atomic<bool> suits = true;
  const auto scan = [&](const void* matrix, int64_t offset, int64_t rows, int64_t stride) {
    Vec<float> peak = splat(0.0F);
    for (int64_t row = 0; row < rows; ++row) {
      const bf16* terms = static_cast<const bf16*>(matrix) + offset + row * stride;
      for_each_vector<float>(problem.k, [&](int64_t i, auto lanes) {
        peak = hn::Max(hn::Abs(load<float>(terms + i, lanes)), peak);
      });
    }
    if (hn::ReduceMax(Tag<float>(), peak) > kHuge) suits = false;
  };
  parallel_for(problem.batches.count(), 2 * (problem.m + problem.n) * problem.k,
               [&](int64_t begin, int64_t end) {
                 for (Cursor<5> batch(problem.batches, begin); begin < end; ++begin, batch.step()) {
                   scan(problem.a, batch.offsets()[MatmulSoftmaxProblem::kA], problem.m, problem.a_stride[0]);
                   scan(problem.b, batch.offsets()[MatmulSoftmaxProblem::kB], problem.n, problem.b_stride[1]);
                 }
               });
  return suits;
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
