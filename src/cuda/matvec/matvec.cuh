#pragma once

// What the kernels of gemv and column_sum share.

#include "cuda/engine/reduce/reduce.cuh"
#include "cuda/matvec/plan.h"
#include "problem/reduce.h"

namespace eaves::cuda {

/// A Factor whose host value is already in the compute type, for kernels that count their instructions.
template <class C>
struct Coefficient {
  C value;
  const C* data;

  Coefficient() = default;
  explicit Coefficient(const Factor& factor)
      : value(static_cast<C>(factor.value)), data(static_cast<const C*>(factor.data)) {}
  [[nodiscard]] EAVES_DEVICE C read() const { return data != nullptr ? *data : value; }
};

/// Where sums go: through the scalars into the output, or as they are into one row of partial sums.
template <class C>
struct SumTarget {
  Output out;
  int64_t out_stride;
  Coefficient<C> alpha;
  Coefficient<C> beta;
  const C* row_scale;
  int64_t row_scale_stride;
  C* partials;
  int64_t partials_stride;

  SumTarget() = default;
  SumTarget(const MatvecProblem& problem, C* partial_sums, int64_t width)
      : out(problem.out),
        out_stride(problem.out_stride),
        alpha(problem.alpha),
        beta(problem.beta),
        row_scale(static_cast<const C*>(problem.row_scale)),
        row_scale_stride(problem.row_scale_stride),
        partials(partial_sums),
        partials_stride(width) {}

  [[nodiscard]] EAVES_DEVICE bool wants_product() const { return alpha.read() != 0; }

  EAVES_DEVICE void put(int64_t split, int64_t i, C sum) const {
    if (partials != nullptr) {
      partials[split * partials_stride + i] = sum;
      return;
    }
    C value = 0;
    if (wants_product())
      value = alpha.read() * (row_scale != nullptr ? row_scale[i * row_scale_stride] * sum : sum);
    if (const C keep = beta.read(); keep != 0) value += keep * load_as<C>({out.data, out.type}, i * out_stride);
    store_as(out, i * out_stride, value);
  }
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

/// Takes the problem, and returns true, if its rows are short and lie end to end.
bool try_staged_rows(const MatvecProblem& problem, const MatrixShape& matrix, const Queue& queue);

/// The matrix is contiguous along the outputs.
void sum_columns(const MatvecProblem& problem, const Queue& queue);

/// Any strides and types, an element at a time.
void sum_elements(const MatvecProblem& problem, const Queue& queue);

/// Finishes a problem from `rows` rows of partial sums in the compute type.
void sum_partials(const MatvecProblem& problem, const void* partials, int64_t rows, const Queue& queue);

}  // namespace eaves::cuda
