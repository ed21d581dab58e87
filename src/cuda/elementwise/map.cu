// add, axpy and swiglu.

#include "cuda/device/math.cuh"
#include "cuda/elementwise/convert.h"
#include "cuda/engine/map/map.cuh"
#include "cuda/engine/map/periodic.cuh"
#include "problem/map.h"

namespace eaves::cuda {
namespace {

/// alpha * a + b. With alpha 1 the fused product is exact, so this is also add.
template <class T>
struct Axpy {
  using In = T;
  using Out = T;
  static constexpr int kInputs = 2;
  Factor factor;
  Compute<T> alpha = 0;

  EAVES_DEVICE void prepare() { alpha = value_of<Compute<T>>(factor); }
  [[nodiscard]] EAVES_DEVICE bool idle() const { return alpha == 0; }
  EAVES_DEVICE Pack<T> operator()(const Pack<T> (&in)[2]) const {
    const auto a = widen(in[0]);
    auto b = widen(in[1]);
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) b[i] = std::fma(alpha, a[i], b[i]);
    return narrow<T>(b);
  }
};

template <class T>
struct Swiglu : PlainOp {
  using In = T;
  using Out = T;
  static constexpr int kInputs = 2;

  EAVES_DEVICE Pack<T> operator()(const Pack<T> (&in)[2]) const {
    const auto gate = widen(in[0]);
    auto up = widen(in[1]);
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) up[i] *= gate[i] * fast_inverse(1 + fast_exp(-gate[i]));
    return narrow<T>(up);
  }
};

}  // namespace

void run(const MapProblem& problem, const Queue& queue) {
  if (problem.op == MapOp::scale) return convert(problem, queue);
  const auto apply = [&](const auto& op) {
    map(op, {problem.a.data, problem.b.data}, problem.out.data, problem.axes, queue);
  };
  if (problem.op == MapOp::swiglu) {
    return with_float(problem.out.type, [&]<class T>(std::type_identity<T>) { apply(Swiglu<T>{}); });
  }
  const Factor alpha = problem.op == MapOp::add ? Factor{} : problem.alpha;
  with_any_float(problem.out.type, [&]<class T>(std::type_identity<T>) {
    const Axpy<T> op{alpha};
    if (!try_periodic(op, {problem.a.data, problem.b.data}, problem.out.data, problem.axes, queue)) apply(op);
  });
}

}  // namespace eaves::cuda
