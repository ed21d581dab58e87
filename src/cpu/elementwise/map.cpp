// The arithmetic of the elementwise operations.

#include "cpu/elementwise/engine.h"
#include "cpu/elementwise/gate.h"
#include "cpu/simd/tanh.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace mapping {
namespace {

template <class C>
struct Scale : Arithmetic<1, 1, true> {
  Vec<C> alpha;
  Vec<C> bias;

  explicit Scale(const MapOptions& options)
      : alpha(splat(value_of<C>(options.alpha))), bias(splat(value_of<C>(options.bias))) {}
  void operator()(const Vec<C>* in, Vec<C>* out) const { out[0] = hn::MulAdd(alpha, in[0], bias); }
};

/// Scale with alpha and bias as inputs, and a cap.
template <class C>
struct GeneralScale : Arithmetic<3> {
  Vec<C> cap;
  bool caps;

  explicit GeneralScale(const MapOptions& options)
      : cap(splat(static_cast<C>(options.softcap))), caps(options.softcap > 0) {}
  void operator()(const Vec<C>* in, Vec<C>* out) const {
    out[0] = hn::MulAdd(in[1], in[0], in[2]);
    if (caps) out[0] = softcap(out[0], cap);
  }
};

template <class C>
struct Axpy : Arithmetic<2, 1, true> {
  Vec<C> alpha;

  explicit Axpy(const MapOptions& options) : alpha(splat(value_of<C>(options.alpha))) {}
  void operator()(const Vec<C>* in, Vec<C>* out) const { out[0] = hn::MulAdd(alpha, in[0], in[1]); }
};

template <class C>
struct Gating : Arithmetic<2> {
  Gate<C> gate;

  explicit Gating(const MapOptions& options) : gate(options.gate) {}
  void operator()(const Vec<C>* in, Vec<C>* out) const { out[0] = gate.forward(in[0], in[1]); }
};

template <class C>
struct GatingBackward : Arithmetic<3, 2> {
  Gate<C> gate;

  explicit GatingBackward(const MapOptions& options) : gate(options.gate) {}
  void operator()(const Vec<C>* in, Vec<C>* out) const { gate.backward(in[0], in[1], in[2], out[0], out[1]); }
};

/// A number becomes an input that is broadcast everywhere.
template <class C>
HWY_NOINLINE void scale_generally(MapProblem problem) {
  const C numbers[] = {value_of<C>(problem.options.alpha), value_of<C>(problem.options.bias)};
  for (int k = 0; k < 2; ++k) {
    if (problem.in[1 + k].data == nullptr) problem.in[1 + k] = {&numbers[k], dtype_of<C>};
  }
  map_patches(problem, kKernel<GeneralScale, C>, false);
}

/// The engine converts integers, and narrow floats that meet f64.
Kernel scale_kernel(DType from, DType to) {
  if (from == DType::f32 && to == DType::f64) return kKernel<Scale, float, double>;
  if (from == DType::f64 && to == DType::f32) return kKernel<Scale, double, float>;
  if (compute_type(from, to) == DType::f64) return kKernel<Scale, double>;
  const auto with_narrow = [](DType type, auto body) {
    return with_type<float, bf16, f16, e4m3, e5m2>(type, body);
  };
  return with_narrow(from > DType::f64 ? DType::f32 : from, [&]<class In>(std::type_identity<In>) {
    return with_narrow(to, []<class Out>(std::type_identity<Out>) { return kKernel<Scale, In, Out>; });
  });
}

}  // namespace
}  // namespace mapping

HWY_FLATTEN void run(const MapProblem& problem) {
  using namespace mapping;
  const DType type = problem.out[0].type;
  const Factor& alpha = problem.options.alpha;
  const bool wide = problem.compute() == DType::f64;
  switch (problem.op) {
    case MapOp::scale:
      if (problem.is_plain_scale()) return map(problem, scale_kernel(problem.in[0].type, type));
      return wide ? scale_generally<double>(problem) : scale_generally<float>(problem);
    case MapOp::axpy:
      if ((wide ? value_of<double>(alpha) : value_of<float>(alpha)) == 0) return;
      return map(problem,
                 with_any_float(type, []<class T>(std::type_identity<T>) { return kKernel<Axpy, T>; }));
    case MapOp::gate:
      return map(problem, with_float(type, []<class T>(std::type_identity<T>) { return kKernel<Gating, T>; }));
    case MapOp::gate_backward:
      return map(problem,
                 with_float(type, []<class T>(std::type_identity<T>) { return kKernel<GatingBackward, T>; }));
  }
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
