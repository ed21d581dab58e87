#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include "known_matrix.h"
#include "lanczos_batch.h"
#include "quadrature.h"

namespace example {
namespace {

class Logdet : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam() && !is_gpu(best_device())) GTEST_SKIP() << "no GPU";
  }
  static eaves::Device device() { return GetParam() ? eaves::Device::cuda() : eaves::Device::cpu(); }

  /// With every unit vector as a probe, nothing is left to chance.
  template <class T>
  static double whole_trace(const Array& matrix, int n) {
    const Lanczos<T> lanczos(matrix.view(), 24);
    double trace = 0;
    for (int i = 0; i < n; ++i) {
      std::vector<T> unit(n);
      unit[i] = 1;
      lanczos.set_start(unit);
      lanczos.run();
      trace += log_quadrature(lanczos.result(), std::numeric_limits<T>::epsilon());
    }
    return trace;
  }
};

TEST_P(Logdet, QuadratureSumsToTheKnownDeterminantInEveryType) {
  using enum eaves::DType;
  constexpr int kSize = 37;
  const double exact = kms_log_determinant(kSize, 0.5);
  EXPECT_NEAR(whole_trace<double>(kms_matrix(kSize, 0.5, f64, device()), kSize), exact, 1e-10);
  for (const eaves::DType type : {e4m3, e5m2, f16, bf16, f32}) {
    EXPECT_NEAR(whole_trace<float>(kms_matrix(kSize, 0.5, type, device()), kSize), exact, 1e-3)
        << name_of(type);
  }
}

TEST_P(Logdet, RunsInABatchSumToTheKnownDeterminant) {
  constexpr int kSize = 37;
  std::vector<double> identity(std::size_t{kSize} * kSize);
  for (std::size_t i = 0; i < identity.size(); i += kSize + 1) identity[i] = 1;
  const Array units(identity, {kSize, kSize}, device());
  const Array matrix = kms_matrix(kSize, 0.5, eaves::DType::f64, device());
  const LanczosBatch<double> batch(matrix.view(), kSize, 24);
  batch.run(units.view());
  double trace = 0;
  for (const Tridiagonal& run : batch.results())
    trace += log_quadrature(run, std::numeric_limits<double>::epsilon());
  EXPECT_NEAR(trace, kms_log_determinant(kSize, 0.5), 1e-10);
}

TEST_P(Logdet, EveryTypeGivesTheSameEstimate) {
  using enum eaves::DType;
  const auto estimate = [](eaves::DType type) {
    return log_determinant(kms_matrix(64, 0.5, type, device()).view(), 11, 20, 1).value;
  };
  for (const eaves::DType type : {e5m2, f16, bf16, f32})
    EXPECT_NEAR(estimate(type), estimate(f64), 2e-3) << name_of(type);
}

TEST_P(Logdet, EstimateLiesWithinItsStandardError) {
  constexpr int kSize = 300;
  const double exact = kms_log_determinant(kSize, 0.9);
  const Array matrix = kms_matrix(kSize, 0.9, eaves::DType::f32, device());
  const Estimate estimate = log_determinant(matrix.view(), 32, 30, 1);
  EXPECT_NEAR(estimate.value, exact, 4 * estimate.standard_error);
  EXPECT_LT(estimate.standard_error, 0.02 * std::abs(exact));
}

TEST_P(Logdet, SurvivesARunThatEndsAtItsFirstStep) {
  const Array matrix(std::vector<double>{3, 0, 0, 0, 0, 3, 0, 0, 0, 0, 3, 0, 0, 0, 0, 3}, {4, 4}, device());
  EXPECT_NEAR(log_determinant(matrix.view(), 2, 10, 1).value, 4 * std::log(3), 1e-12);
}

TEST_P(Logdet, RefusesAnIndefiniteMatrix) {
  const Array matrix(std::vector<double>{2, 0, 0, -1}, {2, 2}, device());
  EXPECT_THROW(log_determinant(matrix.view(), 2, 10, 1), std::runtime_error);
}

INSTANTIATE_TEST_SUITE_P(On, Logdet, testing::Bool(),
                         [](const auto& info) { return std::string(info.param ? "gpu" : "cpu"); });

}  // namespace
}  // namespace example
