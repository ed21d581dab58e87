// The CBLAS and Fortran names, with 32-bit integers and gfortran's calling convention.

#include <cstddef>
#include <cstdio>
#include <string_view>
#include <utility>

#include "routines.h"

// The error handlers belong to the program or to the full BLAS beside it. Defining them here would replace
// that library's own under LD_PRELOAD.
extern "C" [[gnu::weak]] void xerbla_(const char* routine, const int* place, std::size_t routine_length);
extern "C" [[gnu::weak]] void cblas_xerbla(int place, const char* routine, const char* format, ...);

namespace {

namespace blas = eaves::blas;

constexpr int kRowMajor = 101;
constexpr int kColumnMajor = 102;
constexpr int kNoTranspose = 111;
/// Not in the reference, but in OpenBLAS. Real numbers are their own conjugates.
constexpr int kConjugateNoTranspose = 114;

template <class T>
constexpr const char* kFortranGemv = sizeof(T) == sizeof(float) ? "SGEMV " : "DGEMV ";
template <class T>
constexpr const char* kCblasGemv = sizeof(T) == sizeof(float) ? "cblas_sgemv" : "cblas_dgemv";

/// A BLAS routine returns no status, so with no handler this is the only way to tell anyone.
void report_unhandled(const char* routine, int place) {
  std::fprintf(stderr, "libeaves_blas: argument %d is illegal in a call of %s\n", place, routine);
}

void report_fortran(const char* routine, int place) {
  if (xerbla_ != nullptr) {
    xerbla_(routine, &place, std::string_view(routine).size());
  } else {
    report_unhandled(routine, place);
  }
}

void report_cblas(const char* routine, int place, const char* format, int value) {
  if (cblas_xerbla != nullptr) {
    cblas_xerbla(place, routine, format, value);
  } else {
    report_unhandled(routine, place);
  }
}

template <class T>
void fortran_gemv(char trans, int m, int n, T alpha, const T* a, int lda, const T* x, int incx, T beta, T* y,
                  int incy) {
  const bool transposed = trans == 'T' || trans == 't' || trans == 'C' || trans == 'c';
  const bool known = transposed || trans == 'N' || trans == 'n' || trans == 'R' || trans == 'r';
  const int bad = known ? blas::gemv(transposed, m, n, alpha, a, lda, x, incx, beta, y, incy) : 1;
  if (bad != 0) report_fortran(kFortranGemv<T>, bad);
}

/// As in the reference, the layout and the transposition are CBLAS's to refuse and the rest is Fortran's.
template <class T>
void cblas_gemv(int layout, int trans, int m, int n, T alpha, const T* a, int lda, const T* x, int incx, T beta,
                T* y, int incy) {
  if (layout != kRowMajor && layout != kColumnMajor) {
    report_cblas(kCblasGemv<T>, 1, "unknown layout %d\n", layout);
  } else if (trans < kNoTranspose || trans > kConjugateNoTranspose) {
    report_cblas(kCblasGemv<T>, 2, "unknown transposition %d\n", trans);
  } else {
    if (layout == kRowMajor) std::swap(m, n);
    const bool transposed = (trans != kNoTranspose && trans != kConjugateNoTranspose) != (layout == kRowMajor);
    fortran_gemv(transposed ? 'T' : 'N', m, n, alpha, a, lda, x, incx, beta, y, incy);
  }
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type.
// clang-format off
#define EAVES_ENTRY_POINTS(p, T)                                                                               \
  void cblas_##p##copy(int n, const T* x, int incx, T* y, int incy) { blas::copy(n, x, incx, y, incy); }       \
  void cblas_##p##axpy(int n, T alpha, const T* x, int incx, T* y, int incy) {                                 \
    blas::axpy(n, alpha, x, incx, y, incy);                                                                    \
  }                                                                                                            \
  void cblas_##p##scal(int n, T alpha, T* x, int incx) { blas::scal(n, alpha, x, incx); }                      \
  T cblas_##p##dot(int n, const T* x, int incx, const T* y, int incy) {                                        \
    return blas::dot(n, x, incx, y, incy);                                                                     \
  }                                                                                                            \
  T cblas_##p##nrm2(int n, const T* x, int incx) { return blas::nrm2(n, x, incx); }                            \
  void cblas_##p##gemv(int layout, int trans, int m, int n, T alpha, const T* a, int lda, const T* x,          \
                       int incx, T beta, T* y, int incy) {                                                     \
    cblas_gemv(layout, trans, m, n, alpha, a, lda, x, incx, beta, y, incy);                                    \
  }                                                                                                            \
  void p##copy_(const int* n, const T* x, const int* incx, T* y, const int* incy) {                            \
    blas::copy(*n, x, *incx, y, *incy);                                                                        \
  }                                                                                                            \
  void p##axpy_(const int* n, const T* alpha, const T* x, const int* incx, T* y, const int* incy) {            \
    blas::axpy(*n, *alpha, x, *incx, y, *incy);                                                                \
  }                                                                                                            \
  void p##scal_(const int* n, const T* alpha, T* x, const int* incx) { blas::scal(*n, *alpha, x, *incx); }     \
  T p##dot_(const int* n, const T* x, const int* incx, const T* y, const int* incy) {                          \
    return blas::dot(*n, x, *incx, y, *incy);                                                                  \
  }                                                                                                            \
  T p##nrm2_(const int* n, const T* x, const int* incx) { return blas::nrm2(*n, x, *incx); }                   \
  void p##gemv_(const char* trans, const int* m, const int* n, const T* alpha, const T* a, const int* lda,     \
                const T* x, const int* incx, const T* beta, T* y, const int* incy) {                           \
    fortran_gemv(*trans, *m, *n, *alpha, a, *lda, x, *incx, *beta, y, *incy);                                  \
  }
// clang-format on
// NOLINTEND(bugprone-macro-parentheses)

extern "C" {
EAVES_ENTRY_POINTS(s, float)
EAVES_ENTRY_POINTS(d, double)
}
