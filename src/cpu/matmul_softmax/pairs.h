#pragma once

// AVX-512's product of bf16 pairs. Where the terms are neighbours, a pair travels as one f32 would.

#include <atomic>

#include "cpu/parallel.h"
#include "cpu/simd/simd.h"
#include "problem/softmax.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

template <bool Pairs, class V>
HWY_API V add_product(V a, V b, V sum) {
#ifdef EAVES_FOR_AVX512
  if constexpr (Pairs) {
    // In assembly, since the rest of this instruction set must run without the extension.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
#endif
  return hn::MulAdd(a, b, sum);
}

#ifdef EAVES_FOR_AVX512
/// The instruction flushes subnormals, which cannot show in a softmax while no factor is huge.
inline bool suits_pairs(const MatmulSoftmaxProblem& problem) {
  constexpr float kHuge = 0x1p30F;
  // It doubles the rate of products on an AMD EPYC (Zen 5). No Intel core was measured.
  if (!__builtin_cpu_is("amd") || !__builtin_cpu_supports("avx512bf16") || problem.type != DType::bf16 ||
      problem.a_stride[1] != 1 || problem.b_stride[0] != 1 ||
      (problem.k | problem.a_stride[0] | problem.b_stride[1]) % 2 != 0 ||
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
#else
inline bool suits_pairs(const MatmulSoftmaxProblem& /*problem*/) { return false; }
#endif

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
