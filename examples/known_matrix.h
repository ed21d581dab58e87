#pragma once

#include <cmath>
#include <cstdlib>
#include <vector>

#include "array.h"

namespace example {

/// The n by n Kac-Murdock-Szego matrix, rho^|i - j|, which is positive definite for |rho| < 1. With
/// rho = 1/2 every float type holds its large entries exactly.
inline Array kms_matrix(int64_t n, double rho, eaves::DType type, eaves::Device device) {
  std::vector<double> powers((2 * n) - 1);
  for (int64_t i = 0; i < std::ssize(powers); ++i) powers[i] = std::pow(rho, std::abs(i - (n - 1)));
  const Array diagonals(powers, {std::ssize(powers)}, device);
  Array matrix(type, {n, n}, device);
  // Each row starts one place earlier than the last.
  eaves::copy(eaves::View(diagonals.data<double>() + n - 1, {n, n}, {-1, 1}, device), matrix.view());
  wait(device);
  return matrix;
}

inline double kms_log_determinant(int64_t n, double rho) {
  return static_cast<double>(n - 1) * std::log1p(-rho * rho);
}

}  // namespace example
