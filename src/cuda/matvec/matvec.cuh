#pragma once

// What the kernels of gemv and column_sum share.

#include "cuda/engine/reduce/reduce.cuh"
#include "cuda/matvec/plan.h"
#include "problem/reduce.h"

namespace eaves::cuda {

/// Where sums go: through the scalars into the output, or as they are into one row of partial sums.
template <class C>
struct SumTarget {
  Output out;
  int64_t out_stride;
  Factor alpha;
  Factor beta;
  const C* row_scale;
  int64_t row_scale_stride;
  C* partials;
  int64_t partials_stride;

  static SumTarget of(const MatvecProblem& problem, C* partials, int64_t partials_stride) {
    const Factor alpha = problem.terms.count() > 0 ? problem.alpha : Factor{0};
    return {problem.out,
            problem.out_stride,
            alpha,
            problem.beta,
            static_cast<const C*>(problem.row_scale),
            problem.row_scale_stride,
            partials,
            partials_stride};
  }

  [[nodiscard]] EAVES_DEVICE bool wants_product() const { return value_of<C>(alpha) != 0; }

  EAVES_DEVICE void put(int64_t split, int64_t i, C sum) const {
    if (partials == nullptr) return finish<1>(i, {sum}, 0, 1);
    partials[split * partials_stride + i] = sum;
  }

  /// Writes outputs i + j * step, for j in [first, last). If those make a whole pack, it must be aligned.
  template <int N>
  EAVES_DEVICE void finish(int64_t i, Values<C, N> sums, int first, int last, int step = 1) const {
    const C factor = value_of<C>(alpha);
    const C keep = value_of<C>(beta);
    if (row_scale != nullptr && factor != 0) {
      const auto scales =
          widen(load_some<C, N>(row_scale + i * row_scale_stride, first, last, step * row_scale_stride));
      for (int j = 0; j < N; ++j) sums[j] *= scales[j];
    }
    for (C& sum : sums) sum = factor != 0 ? sum * factor : 0;
    const int64_t stride = step * out_stride;
    const bool packed = N == 1 || (last - first == N && stride == 1);
    switch_float<C>(out.type, [&]<class T>(std::type_identity<T>) {
      T* to = static_cast<T*>(out.data) + i * out_stride;
      if (keep != 0) {
        const auto before = widen(packed ? load<T, N>(to) : load_some<T, N>(to, first, last, stride));
        for (int j = 0; j < N; ++j) sums[j] += keep * before[j];
      }
      packed ? store(to, narrow<T>(sums)) : store_some(to, narrow<T>(sums), first, last, stride);
    });
  }
};

/// The first arguments of the kernels that read a matrix in packs.
template <class A>
struct Product : MatrixShape {
  const A* a;
  Input x;
  int64_t x_stride;
  SumTarget<Compute<A>> target;

  Product(const MatvecProblem& problem, const MatrixShape& shape, Compute<A>* partials = nullptr,
          int64_t partials_stride = 0)
      : MatrixShape(shape),
        a(static_cast<const A*>(problem.a.data)),
        x(problem.x),
        x_stride(problem.terms.inner_stride(MatvecProblem::kX)),
        target(SumTarget<Compute<A>>::of(problem, partials, partials_stride)) {}
};

/// Calls body(std::type_identity<X>{}) for the type of a vector that may meet a matrix of A.
template <class A, class Body>
EAVES_DEVICE void switch_vector(DType type, Body&& body) {
  if (kWidth<A> >= 4 || type == dtype_of<A>) return body(std::type_identity<A>{});
  if constexpr (kWidth<A> == 1) {
    switch_float<float, false>(type, body);
  } else if constexpr (kWidth<A> == 2) {
    body(std::type_identity<float>{});
  }
}

/// The matrix is contiguous along the terms.
void sum_rows(const MatvecProblem& problem, const Queue& queue);

/// The matrix is contiguous along the outputs.
void sum_columns(const MatvecProblem& problem, const Queue& queue);

/// Any strides and types, an element at a time.
void sum_elements(const MatvecProblem& problem, const Queue& queue);

/// Finishes a problem from `rows` rows of partial sums in the compute type.
void sum_partials(const MatvecProblem& problem, const void* partials, int64_t rows, const Queue& queue);

}  // namespace eaves::cuda
