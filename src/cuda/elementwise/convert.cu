// scal, and copy between float types.

#include "cuda/device/convert.cuh"
#include "cuda/elementwise/convert.h"
#include "cuda/engine/map/map.cuh"
#include "problem/map.h"

namespace eaves::cuda {
namespace {

template <class From, class To>
struct Scale : PlainOp {
  using In = From;
  using Out = To;
  using C = std::common_type_t<Compute<From>, Compute<To>>;
  static constexpr int kInputs = 1;
  Factor factor;
  C alpha = 0;

  EAVES_DEVICE void prepare() { alpha = value_of<C>(factor); }
  template <int N>
  EAVES_DEVICE Pack<To, N> operator()(const Pack<From, N> (&in)[1]) const {
    auto values = widen<C>(in[0]);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= alpha;
    return narrow<To>(values);
  }
};

}  // namespace

void convert(const MapProblem& problem, const Queue& queue) {
  with_any_float(problem.a.type, [&]<class From>(std::type_identity<From>) {
    with_any_float(problem.out.type, [&]<class To>(std::type_identity<To>) {
      map(Scale<From, To>{{}, problem.alpha}, {problem.a.data}, problem.out.data, problem.axes, queue);
    });
  });
}

}  // namespace eaves::cuda
