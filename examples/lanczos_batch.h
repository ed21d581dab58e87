#pragma once

#include <cmath>
#include <utility>
#include <vector>

#include "lanczos.h"

namespace example {

/// Several independent Lanczos runs, one to a row, which share each pass over the matrix. That is T, or has 16
/// bits when T is float. As in Lanczos, nothing leaves the device until results().
template <class T>
class LanczosBatch {
 public:
  LanczosBatch(const eaves::View& matrix, int runs, int steps)
      : matrix_(matrix),
        runs_(runs),
        steps_(steps),
        size_(matrix.shape()[0]),
        vectors_(kType, {4, runs, size_}, matrix.device()),
        to_unit_length_(std::vector<T>(size_, 1 / std::sqrt(static_cast<T>(size_))), {size_}, matrix.device()),
        gram_(kType, {runs, runs}, matrix.device()),
        alphas_(kType, {steps, runs}, matrix.device()),
        betas_(kType, {steps + 1, runs}, matrix.device()) {}

  /// `starts` has a row for each run.
  void run(const eaves::View& starts, const eaves::Context& context = {}) const {
    eaves::MutableView v = vectors(0);
    eaves::MutableView before = vectors(1);
    const eaves::MutableView w = vectors(2);
    const eaves::MutableView u = vectors(3);
    normalise(starts, v, column(betas_, 0), context);
    for (int j = 0; j < steps_; ++j) {
      eaves::linear(v, matrix_, j == 0 ? u : w, {}, context);
      if (j > 0) eaves::copy(before, u, {.alpha = column(betas_, j), .bias = w}, context);
      negated_dots(u, v, column(alphas_, j), context);
      eaves::copy(v, w, {.alpha = column(alphas_, j), .bias = u}, context);
      normalise(w, before, column(betas_, j + 1), context);
      std::swap(v, before);
    }
  }

  /// After a run on the default stream, or one that has finished.
  [[nodiscard]] std::vector<Tridiagonal> results() const {
    const std::vector<T> alphas = alphas_.read<T>();
    const std::vector<T> betas = betas_.read<T>();
    std::vector<Tridiagonal> runs(runs_);
    for (std::size_t i = 0; i < alphas.size(); ++i) runs[i % runs_].diagonal.push_back(-alphas[i]);
    for (std::size_t i = 0; i < betas.size(); ++i) runs[i % runs_].off_diagonal.push_back(-betas[i]);
    return runs;
  }

 private:
  static constexpr eaves::DType kType = eaves::dtype_of<T>;

  [[nodiscard]] eaves::MutableView vectors(int index) const {
    return {vectors_.data<T>() + (index * size_ * runs_), {runs_, size_}, matrix_.device()};
  }

  [[nodiscard]] eaves::MutableView column(const Array& coefficients, int64_t step) const {
    return {coefficients.data<T>() + (step * runs_), {runs_, 1}, matrix_.device()};
  }

  /// The diagonal of a * b', whose other elements cost next to nothing.
  void negated_dots(const eaves::View& a, const eaves::View& b, const eaves::MutableView& out,
                    const eaves::Context& context) const {
    eaves::linear(a, b, gram_.view(), {}, context);
    const eaves::View diagonal(gram_.data<T>(), {runs_, 1}, {runs_ + 1, 1}, matrix_.device());
    eaves::copy(diagonal, out, {.alpha = -1.0}, context);
  }

  void normalise(const eaves::View& rows, const eaves::MutableView& units,
                 const eaves::MutableView& negated_norms, const eaves::Context& context) const {
    eaves::rms_norm(rows, to_unit_length_.view(), units, {.eps = 0}, context);
    negated_dots(rows, units, negated_norms, context);
  }

  eaves::View matrix_;
  int runs_;
  int steps_;
  int64_t size_;
  Array vectors_;
  Array to_unit_length_;
  Array gram_;
  /// Both are negated, as the steps take them.
  Array alphas_;
  Array betas_;
};

}  // namespace example
