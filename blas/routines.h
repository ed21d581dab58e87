#pragma once

// The six routines under reference BLAS's rules. They hand Problems straight to the CPU back end: the
// checks of the C++ API refuse calls that BLAS allows, and would outlast the arithmetic on short vectors.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>

#include "core/axes.h"
#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "problem/map.h"
#include "problem/move.h"
#include "problem/reduce.h"

namespace eaves::blas {

/// n elements, walked from the far end of their memory if the increment is negative.
template <class T>
struct Vector {
  Vector(T* memory, int64_t n, int64_t increment)
      : low(memory), high(memory + ((n - 1) * std::abs(increment))), stride(increment) {}

  [[nodiscard]] T* first() const { return stride < 0 ? high : low; }
  T& operator[](int64_t i) const { return first()[i * stride]; }

  T* low;
  T* high;
  int64_t stride;
};

/// Whether the order of the writes to y may matter: it repeats an element, or lies among those of x.
template <class T>
bool needs_order(const Vector<const T>& x, const Vector<T>& y) {
  const auto address = [](const T* element) { return reinterpret_cast<std::uintptr_t>(element); };
  return y.stride == 0 || (address(x.low) <= address(y.high) && address(y.low) <= address(x.high));
}

/// Turns both vectors round if that makes y run forwards.
template <class T, class Y>
void face_forwards(Vector<const T>& x, Vector<Y>& y) {
  if (y.stride >= 0) return;
  x.stride = -x.stride;
  y.stride = -y.stride;
}

template <class T>
void copy(int n, const T* x_memory, int incx, T* y_memory, int incy) noexcept {
  if (n <= 0) return;
  Vector x(x_memory, n, incx);
  Vector y(y_memory, n, incy);
  if (needs_order(x, y)) {
    for (int i = 0; i < n; ++i) y[i] = x[i];
    return;
  }
  face_forwards(x, y);
  MoveProblem problem;
  problem.in = x.first();
  problem.out = y.first();
  problem.width = sizeof(T);
  push_axis(problem.axes, n, {y.stride, x.stride});
  cpu::run(problem);
}

template <class T>
void axpy(int n, T alpha, const T* x_memory, int incx, T* y_memory, int incy) noexcept {
  if (n <= 0 || alpha == 0) return;
  Vector x(x_memory, n, incx);
  Vector y(y_memory, n, incy);
  if (needs_order(x, y)) {
    const cpu::DefaultFloatMode mode;
    for (int i = 0; i < n; ++i) y[i] += alpha * x[i];
    return;
  }
  face_forwards(x, y);
  MapProblem problem;
  problem.op = MapOp::axpy;
  problem.in[0] = {.data = x.first(), .type = dtype_of<T>};
  problem.in[1] = {.data = y.first(), .type = dtype_of<T>};
  problem.out[0] = {.data = y.first(), .type = dtype_of<T>};
  problem.options.alpha.value = alpha;
  push_axis(problem.axes, n, {y.stride, 0, x.stride, y.stride});
  cpu::run(problem);
}

template <class T>
void scal(int n, T alpha, T* x, int incx) noexcept {
  if (n <= 0 || incx <= 0 || alpha == 1) return;
  MapProblem problem;
  problem.op = MapOp::scale;
  problem.in[0] = {.data = x, .type = dtype_of<T>};
  problem.out[0] = {.data = x, .type = dtype_of<T>};
  problem.options.alpha.value = alpha;
  push_axis(problem.axes, n, {incx, 0, incx});
  cpu::run(problem);
}

template <class T>
T dot(int n, const T* x_memory, int incx, const T* y_memory, int incy) noexcept {
  T result = 0;
  if (n <= 0) return result;
  Vector x(x_memory, n, incx);
  Vector y(y_memory, n, incy);
  face_forwards(x, y);
  cpu::run(DotProblem{.type = dtype_of<T>,
                      .x = x.first(),
                      .y = y.first(),
                      .out = &result,
                      .count = n,
                      .x_stride = x.stride,
                      .y_stride = y.stride});
  return result;
}

template <class T>
T nrm2(int n, const T* x, int incx) noexcept {
  T result = 0;
  if (n <= 0) return result;
  const cpu::DefaultFloatMode mode;
  cpu::run(
      Nrm2Problem{.type = dtype_of<T>, .x = x, .out = &result, .count = n, .stride = std::abs(int64_t{incx})});
  // The kernel tries the plain squares first, which may overflow or underflow where the norm does not.
  if (!std::isinf(result)) mode.forget_flags();
  return result;
}

/// For a column-major matrix of m by n. Returns 0, or the place of the first bad argument in Fortran's list.
template <class T>
[[gnu::always_inline]] inline int gemv(bool transposed, int m, int n, T alpha, const T* a, int lda, const T* x,
                                       int incx, T beta, T* y, int incy) noexcept {
  if (m < 0) return 2;
  if (n < 0) return 3;
  if (lda < std::max(1, m)) return 6;
  if (incx == 0) return 8;
  if (incy == 0) return 11;
  if (m == 0 || n == 0 || (alpha == 0 && beta == 1)) return 0;
  const int outputs = transposed ? n : m;
  const int terms = transposed ? m : n;
  MatvecProblem problem;
  problem.a = {.data = a, .type = dtype_of<T>};
  problem.x = {.data = Vector(x, terms, incx).first(), .type = dtype_of<T>};
  problem.out = {.data = Vector(y, outputs, incy).first(), .type = dtype_of<T>};
  problem.outputs = outputs;
  problem.a_output_stride = transposed ? lda : 1;
  problem.out_stride = incy;
  push_axis(problem.terms, terms, {transposed ? 1 : lda, incx});
  problem.alpha.value = alpha;
  problem.beta.value = beta;
  problem.row_scale = nullptr;
  problem.row_scale_stride = 0;
  cpu::run(problem);
  return 0;
}

}  // namespace eaves::blas
