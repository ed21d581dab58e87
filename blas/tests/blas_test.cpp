// What Netlib's testers leave out: long vectors, zero increments, aliasing, NaN and the quick returns.

#include <gtest/gtest.h>

#include <cfenv>
#include <cmath>
#include <cstddef>
#include <cstdlib>
#include <limits>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace {

/// The routine and the place of each argument that was refused.
using Refusals = std::vector<std::pair<std::string, int>>;

Refusals& refusals() {
  static Refusals list;
  return list;
}

}  // namespace

extern "C" {
void cblas_dcopy(int n, const double* x, int incx, double* y, int incy);
void cblas_daxpy(int n, double alpha, const double* x, int incx, double* y, int incy);
void cblas_dscal(int n, double alpha, double* x, int incx);
double cblas_ddot(int n, const double* x, int incx, const double* y, int incy);
double cblas_dnrm2(int n, const double* x, int incx);
float cblas_snrm2(int n, const float* x, int incx);
void cblas_dgemv(int layout, int trans, int m, int n, double alpha, const double* a, int lda, const double* x,
                 int incx, double beta, double* y, int incy);
void sgemv_(const char* trans, const int* m, const int* n, const float* alpha, const float* a, const int* lda,
            const float* x, const int* incx, const float* beta, float* y, const int* incy);

void xerbla_(const char* routine, const int* place, std::size_t length) {
  refusals().emplace_back(std::string(routine, length), *place);
}
void cblas_xerbla(int place, const char* routine, const char* /*format*/, ...) {
  refusals().emplace_back(routine, place);
}
}

namespace {

using Values = std::vector<double>;

constexpr int kRowMajor = 101;
constexpr int kColumnMajor = 102;
constexpr int kPlain = 111;
constexpr int kTransposed = 112;
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// Small integers, so that sums are exact in any order.
Values integers(int n, int increment, unsigned seed) {
  std::mt19937 engine(seed);
  Values values(1 + ((n - 1) * std::abs(increment)));
  for (double& value : values) value = static_cast<double>(engine() % 17) - 8;
  return values;
}

int place(int i, int n, int increment) { return (increment < 0 ? i + 1 - n : i) * increment; }

void check_level_one(int n, int incx, int incy) {
  SCOPED_TRACE(testing::Message() << "n " << n << ", incx " << incx << ", incy " << incy);
  const Values x = integers(n, incx, 1);
  const Values y = integers(n, incy, 2);
  Values copied = y;
  Values added = y;
  Values scaled = x;
  double product = 0;
  double squares = 0;
  for (int i = 0; i < n; ++i) {
    const double value = x[place(i, n, incx)];
    copied[place(i, n, incy)] = value;
    added[place(i, n, incy)] += 0.5 * value;
    if (incx > 0) scaled[place(i, n, incx)] *= 3;
    product += value * y[place(i, n, incy)];
    squares += value * value;
  }
  EXPECT_EQ(cblas_ddot(n, x.data(), incx, y.data(), incy), product);
  EXPECT_DOUBLE_EQ(cblas_dnrm2(n, x.data(), incx), std::sqrt(squares));
  Values result = y;
  cblas_dcopy(n, x.data(), incx, result.data(), incy);
  EXPECT_EQ(result, copied);
  result = y;
  cblas_daxpy(n, 0.5, x.data(), incx, result.data(), incy);
  EXPECT_EQ(result, added);
  result = x;
  cblas_dscal(n, 3, result.data(), incx);
  EXPECT_EQ(result, scaled);
}

TEST(Blas, LevelOneTakesEveryIncrement) {
  for (const int n : {1, 67, 40001}) {
    for (const int incx : {-3, -1, 0, 1, 2}) {
      for (const int incy : {-2, -1, 0, 1, 3}) check_level_one(n, incx, incy);
    }
  }
}

void check_gemv(int layout, int trans, int incx, int incy) {
  constexpr int kRows = 203;
  constexpr int kColumns = 331;
  constexpr int kLeading = 340;
  const int outputs = trans == kPlain ? kRows : kColumns;
  const int terms = trans == kPlain ? kColumns : kRows;
  const bool along_memory = (layout == kRowMajor) == (trans == kPlain);
  const Values a = integers(kLeading * kColumns, 1, 3);
  const Values x = integers(terms, incx, 4);
  Values y = integers(outputs, incy, 5);
  Values expected = y;
  for (int i = 0; i < outputs; ++i) {
    double sum = 0;
    for (int j = 0; j < terms; ++j) {
      sum += a[along_memory ? (i * kLeading) + j : (j * kLeading) + i] * x[place(j, terms, incx)];
    }
    expected[place(i, outputs, incy)] = (2 * sum) - (0.5 * y[place(i, outputs, incy)]);
  }
  cblas_dgemv(layout, trans, kRows, kColumns, 2, a.data(), kLeading, x.data(), incx, -0.5, y.data(), incy);
  EXPECT_EQ(y, expected) << layout << " " << trans << " " << incx << " " << incy;
}

TEST(Blas, GemvTakesEveryLayout) {
  for (const int layout : {kRowMajor, kColumnMajor}) {
    for (const int trans : {kPlain, kTransposed}) {
      check_gemv(layout, trans, 1, 1);
      check_gemv(layout, trans, -2, 3);
      check_gemv(layout, trans, 3, -1);
    }
  }
}

TEST(Blas, AliasedVectorsAreWalkedInOrder) {
  Values x{1, 2, 3, 4};
  cblas_dcopy(3, x.data() + 1, 1, x.data(), 1);
  EXPECT_EQ(x, (Values{2, 3, 4, 4}));
  cblas_daxpy(4, 2, x.data(), 1, x.data(), 1);
  EXPECT_EQ(x, (Values{6, 9, 12, 12}));
}

TEST(Blas, NoElementsMeansNoWork) {
  for (const int n : {0, -1}) {
    Values y{5};
    cblas_dcopy(n, nullptr, 1, y.data(), 1);
    cblas_daxpy(n, 2, nullptr, 1, y.data(), 1);
    cblas_dscal(n, 2, y.data(), 1);
    EXPECT_EQ(y, Values{5});
    EXPECT_EQ(cblas_ddot(n, nullptr, 1, nullptr, 1), 0);
    EXPECT_EQ(cblas_dnrm2(n, nullptr, 1), 0);
  }
  Values y{5, 6};
  cblas_dgemv(kColumnMajor, kPlain, 2, 0, 1, nullptr, 2, nullptr, 1, 0, y.data(), 1);
  EXPECT_EQ(y, (Values{5, 6}));
}

TEST(Blas, ZeroScalarsSkipTheirOperandsExceptInScal) {
  const Values nans(4, kNan);
  Values y{1, 2};
  cblas_daxpy(2, 0, nans.data(), 1, y.data(), 1);
  cblas_dgemv(kRowMajor, kPlain, 2, 2, 0, nans.data(), 2, nans.data(), 1, 3, y.data(), 1);
  EXPECT_EQ(y, (Values{3, 6}));
  y = {kNan, std::numeric_limits<double>::infinity()};
  cblas_dgemv(kRowMajor, kPlain, 2, 2, 1, Values{1, 2, 3, 4}.data(), 2, Values{1, 1}.data(), 1, 0, y.data(), 1);
  EXPECT_EQ(y, (Values{3, 7}));
  y = {kNan, 2};
  cblas_dscal(2, 0, y.data(), 1);
  EXPECT_TRUE(std::isnan(y[0]));
  EXPECT_EQ(y[1], 0);
}

TEST(Blas, NormKeepsItsRange) {
  EXPECT_FLOAT_EQ(cblas_snrm2(2, std::vector{3e20F, 4e20F}.data(), 1), 5e20F);
  EXPECT_FLOAT_EQ(cblas_snrm2(2, std::vector{3e-28F, 4e-28F}.data(), 1), 5e-28F);
  EXPECT_DOUBLE_EQ(cblas_dnrm2(2, Values{3e200, 4e200}.data(), 1), 5e200);
}

TEST(Blas, BadArgumentsGoToXerblaAndWriteNothing) {
  refusals().clear();
  const Values a(4, 1);
  Values y{5, 6};
  cblas_dgemv(0, kPlain, 2, 2, 1, a.data(), 2, a.data(), 1, 0, y.data(), 1);
  cblas_dgemv(kRowMajor, 0, 2, 2, 1, a.data(), 2, a.data(), 1, 0, y.data(), 1);
  cblas_dgemv(kColumnMajor, kPlain, 2, 2, 1, a.data(), 1, a.data(), 1, 0, y.data(), 1);
  cblas_dgemv(kColumnMajor, kPlain, 2, 2, 1, a.data(), 2, a.data(), 0, 0, y.data(), 1);
  cblas_dgemv(kColumnMajor, kPlain, 2, 2, 1, a.data(), 2, a.data(), 1, 0, y.data(), 0);
  EXPECT_EQ(y, (Values{5, 6}));
  const int one = 1;
  const float two = 2;
  float out = 1;
  sgemv_("x", &one, &one, &two, &two, &one, &two, &one, &two, &out, &one);
  sgemv_("c", &one, &one, &two, &two, &one, &two, &one, &two, &out, &one);
  EXPECT_EQ(out, 10);
  EXPECT_EQ(refusals(), (Refusals{{"cblas_dgemv", 1},
                                  {"cblas_dgemv", 2},
                                  {"DGEMV ", 6},
                                  {"DGEMV ", 8},
                                  {"DGEMV ", 11},
                                  {"SGEMV ", 1}}));
}

TEST(Blas, ConjugationChangesNothing) {
  constexpr int kConjugateTransposed = 113;
  constexpr int kConjugated = 114;
  const auto product = [](int layout, int trans) {
    Values y(2);
    cblas_dgemv(layout, trans, 2, 2, 1, Values{1, 2, 3, 4}.data(), 2, Values{1, 1}.data(), 1, 0, y.data(), 1);
    return y;
  };
  EXPECT_EQ(product(kRowMajor, kConjugated), (Values{3, 7}));
  EXPECT_EQ(product(kColumnMajor, kConjugated), (Values{4, 6}));
  EXPECT_EQ(product(kRowMajor, kConjugateTransposed), (Values{4, 6}));
  refusals().clear();
  EXPECT_EQ(product(kRowMajor, kConjugated + 1), (Values{0, 0}));
  EXPECT_EQ(refusals(), (Refusals{{"cblas_dgemv", 2}}));
}

TEST(Blas, FortranConjugationChangesNothing) {
  const int one = 1;
  const int two = 2;
  const float a[] = {1, 2, 3, 4};
  const float ones[] = {1, 1};
  for (const char* trans : {"R", "r"}) {
    std::vector<float> y(2);
    sgemv_(trans, &two, &two, ones, a, &two, ones, &one, ones, y.data(), &one);
    EXPECT_EQ(y, (std::vector<float>{4, 6}));
  }
}

/// The flags that programs watch.
constexpr int kFaults = FE_ALL_EXCEPT & ~FE_INEXACT;

TEST(Blas, NormRaisesAFlagOnlyIfItOverflows) {
  for (const int n : {1, 100, 200'000}) {
    for (const double size : {1e30, 1e-30, 1e-22, kNan}) {
      const std::vector<float> singles(n, static_cast<float>(size));
      const Values doubles(n, std::pow(size, 7));
      std::feclearexcept(FE_ALL_EXCEPT);
      cblas_snrm2(n, singles.data(), 1);
      cblas_dnrm2(n, doubles.data(), 1);
      EXPECT_EQ(std::fetestexcept(kFaults), 0) << n << " of " << size;
    }
  }
  EXPECT_TRUE(std::isinf(cblas_snrm2(2, std::vector{3e38F, 3e38F}.data(), 1)));
  EXPECT_EQ(std::fetestexcept(kFaults), FE_OVERFLOW);
  cblas_snrm2(1, std::vector{1e-30F}.data(), 1);
  EXPECT_EQ(std::fetestexcept(kFaults), FE_OVERFLOW) << "the program's own flags must stay";
}

TEST(Blas, LanesPastTheDataRaiseNoFlag) {
  for (const int m : {1, 3, 13, 70, 601}) {
    for (const int n : {1, 5, 37, 530}) {
      for (const int increment : {1, 2}) {
        const Values a = integers(m * n, 1, 1);
        const Values x = integers(std::max(m, n), increment, 2);
        Values y = x;
        for (const int trans : {kPlain, kTransposed}) {
          // This leaves huge numbers wherever the next call's scratch is not filled afresh.
          const Values huge(700 * 700, 1e150);
          Values ignored(1400);
          cblas_dgemv(kRowMajor, trans, m + 7, n + 7, 1, huge.data(), n + 7, huge.data(), increment, 0,
                      ignored.data(), increment);
          std::feclearexcept(FE_ALL_EXCEPT);
          cblas_dgemv(kRowMajor, trans, m, n, 1e20, a.data(), n, x.data(), increment, 2, y.data(), increment);
          cblas_daxpy(n, 1e20, x.data(), increment, y.data(), increment);
          cblas_dscal(n, 1e20, y.data(), increment);
          cblas_ddot(n, x.data(), increment, y.data(), increment);
          EXPECT_EQ(std::fetestexcept(kFaults), 0) << m << " by " << n << ", " << increment << ", " << trans;
        }
      }
    }
  }
}

}  // namespace
