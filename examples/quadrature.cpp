#include "quadrature.h"

#include <Eigen/Eigenvalues>
#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <stdexcept>

#include "lanczos_batch.h"

namespace example {
namespace {

/// So many vectors share a pass over the matrix at the speed of memory.
constexpr int kProbesTogether = 8;

/// A run from each row of `starts`. eaves::linear takes no plain fp8 matrix, so those go one at a time.
template <class T>
std::vector<Tridiagonal> runs_from(const eaves::View& matrix, const std::vector<T>& starts, int count,
                                   int steps) {
  const int64_t size = matrix.shape()[0];
  if (eaves::size_of(matrix.dtype()) > 1) {
    const Array rows(starts, {count, size}, matrix.device());
    const LanczosBatch<T> batch(matrix, count, steps);
    batch.run(rows.view());
    return batch.results();
  }
  const Lanczos<T> lanczos(matrix, steps);
  std::vector<Tridiagonal> runs;
  for (auto start = starts.begin(); start != starts.end(); start += size) {
    lanczos.set_start({start, start + size});
    lanczos.run();
    runs.push_back(lanczos.result());
  }
  return runs;
}

template <class T>
Eigen::ArrayXd sample(const eaves::View& matrix, int probes, int steps, unsigned seed) {
  std::mt19937 engine(seed);
  Eigen::ArrayXd samples(probes);
  for (int done = 0; done < probes;) {
    const int count = std::min(kProbesTogether, probes - done);
    std::vector<T> signs(count * matrix.shape()[0]);
    std::ranges::generate(signs, [&] { return engine() % 2 == 0 ? T{1} : T{-1}; });
    for (const Tridiagonal& run : runs_from(matrix, signs, count, steps))
      samples[done++] = log_quadrature(run, std::numeric_limits<T>::epsilon());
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
