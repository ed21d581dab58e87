#include "quadrature.h"

#include <Eigen/Eigenvalues>
#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <stdexcept>

namespace example {
namespace {

template <class T>
Eigen::ArrayXd sample(const eaves::View& matrix, int probes, int steps, unsigned seed) {
  const Lanczos<T> lanczos(matrix, steps);
  std::mt19937 engine(seed);
  std::vector<T> signs(matrix.shape()[0]);
  Eigen::ArrayXd samples(probes);
  for (double& value : samples) {
    std::ranges::generate(signs, [&] { return engine() % 2 == 0 ? T{1} : T{-1}; });
    lanczos.set_start(signs);
    lanczos.run();
    value = log_quadrature(lanczos.result(), std::numeric_limits<T>::epsilon());
  }
  return samples;
}

}  // namespace

double log_quadrature(const Tridiagonal& run, double epsilon) {
  // A run cannot stop early, as the host does not look. Once it has spanned an invariant subspace, what
  // follows is noise or NaN, and is dropped here.
  Eigen::Index size = 1;
  while (size < std::ssize(run.diagonal) &&
         run.off_diagonal[size] > 16 * epsilon * std::abs(run.diagonal[size - 1])) {
    ++size;
  }
  Eigen::SelfAdjointEigenSolver<Eigen::MatrixXd> solver;
  solver.computeFromTridiagonal(Eigen::VectorXd::Map(run.diagonal.data(), size),
                                Eigen::VectorXd::Map(run.off_diagonal.data() + 1, size - 1));
  if (solver.info() != Eigen::Success || !(solver.eigenvalues().array() > 0).all()) {
    throw std::runtime_error("the matrix is not positive definite");
  }
  const Eigen::ArrayXd weights = solver.eigenvectors().row(0).array().square();
  return run.off_diagonal[0] * run.off_diagonal[0] * (weights * solver.eigenvalues().array().log()).sum();
}

Estimate log_determinant(const eaves::View& matrix, int probes, int steps, unsigned seed) {
  const Eigen::ArrayXd samples = matrix.dtype() == eaves::DType::f64
                                     ? sample<double>(matrix, probes, steps, seed)
                                     : sample<float>(matrix, probes, steps, seed);
  const double variance = (samples - samples.mean()).square().sum() / (probes - 1);
  return {.value = samples.mean(), .standard_error = std::sqrt(variance / probes)};
}

}  // namespace example
