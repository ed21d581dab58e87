#pragma once

#include <utility>
#include <vector>

#include "array.h"
#include "eaves/eaves.h"
#include "scalars.h"

namespace example {

/// The symmetric tridiagonal matrix that a Lanczos run builds. off_diagonal[j] joins rows j - 1 and j, and
/// off_diagonal[0] is the norm of the starting vector.
struct Tridiagonal {
  std::vector<double> diagonal;
  std::vector<double> off_diagonal;
};

/// Lanczos runs on a symmetric matrix of any float type. The vectors and the coefficients have its compute
/// type T, and stay on its device: a run only queues work, so it could be captured as a CUDA graph.
template <class T>
class Lanczos {
 public:
  Lanczos(const eaves::View& matrix, int steps)
      : matrix_(matrix),
        steps_(steps),
        start_(kType, {matrix.shape()[0]}, matrix.device()),
        even_(kType, {matrix.shape()[0]}, matrix.device()),
        odd_(kType, {matrix.shape()[0]}, matrix.device()),
        alphas_(kType, {steps, kForms}, matrix.device()),
        betas_(kType, {steps + 1, kForms}, matrix.device()) {}

  void set_start(const std::vector<T>& start) const { start_.write(start); }

  void run(const eaves::Context& context = {}) const {
    auto* const alpha = alphas_.data<Coefficient<T>>();
    auto* const beta = betas_.data<Coefficient<T>>();
    eaves::MutableView v = even_.view();
    eaves::MutableView w = odd_.view();
    eaves::copy(start_.view(), v, {}, context);
    normalise(v, beta[0], context);
    for (int j = 0; j < steps_; ++j) {
      // w holds the vector before v, which the first step lacks.
      const eaves::Scalar keep = j == 0 ? eaves::Scalar(0.0) : element(beta[j].negated);
      eaves::gemv(matrix_, v, w, {.beta = keep}, context);
      eaves::dot(v, w, element(alpha[j].value), context);
      complete(alpha[j], context);
      eaves::axpy(element(alpha[j].negated), v, w, context);
      normalise(w, beta[j + 1], context);
      std::swap(v, w);
    }
  }

  /// The one trip to the host, after a run on the default stream or one that has finished.
  [[nodiscard]] Tridiagonal result() const {
    return {.diagonal = values_of(alphas_), .off_diagonal = values_of(betas_)};
  }

 private:
  static constexpr eaves::DType kType = eaves::dtype_of<T>;
  static constexpr int kForms = sizeof(Coefficient<T>) / sizeof(T);

  [[nodiscard]] eaves::MutableView element(T& on_device) const {
    return {&on_device, eaves::Dims{}, matrix_.device()};
  }

  void normalise(const eaves::MutableView& vector, Coefficient<T>& norm, const eaves::Context& context) const {
    eaves::nrm2(vector, element(norm.value), context);
    complete(norm, context);
    eaves::scal(element(norm.inverse), vector, context);
  }

  void complete(Coefficient<T>& coefficient, [[maybe_unused]] const eaves::Context& context) const {
#ifdef EXAMPLES_HAVE_CUDA
    if (is_gpu(matrix_.device())) {
      fill_in_on_gpu(&coefficient, context.stream);
      return;
    }
#endif
    fill_in(coefficient);
  }

  static std::vector<double> values_of(const Array& coefficients) {
    const std::vector<T> forms = coefficients.read<T>();
    std::vector<double> values;
    for (std::size_t i = 0; i < forms.size(); i += kForms) values.push_back(forms[i]);
    return values;
  }

  eaves::View matrix_;
  int steps_;
  Array start_;
  Array even_;
  Array odd_;
  Array alphas_;
  Array betas_;
};

}  // namespace example
