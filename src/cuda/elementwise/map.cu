// The arithmetic of the elementwise operations. This folder is compiled without contraction into FMA.

#include "cuda/elementwise/gate.cuh"
#include "cuda/engine/map/map.cuh"

namespace eaves::cuda {
namespace {

/// alpha * x + bias. With three inputs, either may come from an array.
template <class C, int Inputs>
struct Scale : Arithmetic<C, Inputs, 1, true> {
  MapOptions options;
  C alpha = 0;
  C bias = 0;

  EAVES_DEVICE void prepare() {
    alpha = value_of<C>(options.alpha);
    bias = value_of<C>(options.bias);
  }
  [[nodiscard]] EAVES_DEVICE C absent(int input) const { return input == 1 ? alpha : bias; }

  EAVES_DEVICE Values<C, 1> operator()(const Values<C, 1>& in) const { return {std::fma(alpha, in[0], bias)}; }
  EAVES_DEVICE Values<C, 1> operator()(const Values<C, 3>& in) const { return {std::fma(in[1], in[0], in[2])}; }
};

template <class C>
struct CappedScale : Scale<C, 3> {
  bool caps = this->options.softcap > 0;
  C cap = static_cast<C>(this->options.softcap);
  C inverse_cap = caps ? 1 / cap : 0;

  EAVES_DEVICE void finish(auto& results) const {
    if (!caps) return;
#pragma unroll
    for (C& y : results) {
      const C ratio = y * inverse_cap;
      const C capped = cap * std::tanh(ratio);
      // Where tanh changes nothing, the ratio may have lost its digits to underflow.
      y = ratio * ratio > std::numeric_limits<C>::epsilon() ? capped : y;
    }
  }
};

template <class C>
struct Axpy : Arithmetic<C, 2> {
  Factor factor;
  C alpha = 0;

  EAVES_DEVICE void prepare() { alpha = value_of<C>(factor); }
  [[nodiscard]] EAVES_DEVICE bool idle() const { return alpha == 0; }
  EAVES_DEVICE Values<C, 1> operator()(const Values<C, 2>& in) const { return {std::fma(alpha, in[0], in[1])}; }
};

template <class C, int Inputs, int Outputs>
struct GateArithmetic : Arithmetic<C, Inputs, Outputs> {
  Gate<C> gate;

  explicit GateArithmetic(const GateOptions& options) : gate(options) {}
  EAVES_DEVICE void choose(auto body) const { gate.choose(body); }
};

template <class C>
struct Gating : GateArithmetic<C, 2, 1> {
  using GateArithmetic<C, 2, 1>::GateArithmetic;

  EAVES_DEVICE Values<C, 1> operator()(const Values<C, 2>& in, auto form) const {
    return {this->gate.forward(in[0], in[1], form)};
  }
};

template <class C>
struct GatingBackward : GateArithmetic<C, 3, 2> {
  using GateArithmetic<C, 3, 2>::GateArithmetic;

  EAVES_DEVICE Values<C, 2> operator()(const Values<C, 3>& in, auto form) const {
    return this->gate.backward(in[0], in[1], in[2], form);
  }
};

/// Pairs of types are many, so only contiguous arrays with one compute type have a kernel for their pair.
void scale(const MapProblem& problem, const Queue& queue) {
  const DType from = problem.in[0].type;
  const DType to = problem.out[0].type;
  const bool typed = problem.is_plain_scale() && (from == to || std::max(from, to) < DType::f64);
  const MapPlan plan = plan_map(problem, typed ? MapKernels::dense : MapKernels::untyped, queue.info());
  if (plan.path != MapPath::dense) {
    return with_type<float, double>(problem.compute(), [&]<class C>(std::type_identity<C>) {
      launch_untyped(CappedScale<C>{{{}, problem.options}}, problem, plan, queue);
    });
  }
  with_any_float(from, [&]<class From>(std::type_identity<From>) {
    with_any_float(to, [&]<class To>(std::type_identity<To>) {
      if constexpr (std::is_same_v<Compute<From>, Compute<To>>)
        launch_dense<From, To>(Scale<Compute<From>, 1>{{}, problem.options}, problem, plan, queue);
    });
  });
}

}  // namespace

void run(const MapProblem& problem, const Queue& queue) {
  const DType type = problem.out[0].type;
  switch (problem.op) {
    case MapOp::scale:
      return scale(problem, queue);
    case MapOp::axpy:
      return with_any_float(type, [&]<class T>(std::type_identity<T>) {
        map<T>(Axpy<Compute<T>>{{}, problem.options.alpha}, problem, queue);
      });
    case MapOp::gate:
      return with_float(type, [&]<class T>(std::type_identity<T>) {
        map<T>(Gating<Compute<T>>(problem.options.gate), problem, queue);
      });
    case MapOp::gate_backward:
      return with_float(type, [&]<class T>(std::type_identity<T>) {
        map<T>(GatingBackward<Compute<T>>(problem.options.gate), problem, queue);
      });
  }
}

}  // namespace eaves::cuda
