#pragma once

// What an elementwise operation gives the map engine: its arithmetic on one element of each array.

#include "cuda/device/convert.cuh"
#include "cuda/device/index.cuh"
#include "cuda/engine/map/plan.h"

namespace eaves::cuda {

/// The base of an Op, which adds `Results operator()(const Operands&) const` and may hide these defaults.
/// The arrays are floats of one type, unless it `Converts`: then the first input, which may be u8 or i8 too,
/// and the outputs may differ in type, and the other inputs have the compute type.
template <class Value, int Inputs, int Outputs = 1, bool Converts = false>
struct Arithmetic {
  using C = Value;
  using Operands = Values<C, Inputs>;
  using Results = Values<C, Outputs>;
  static constexpr int kInputs = Inputs;
  static constexpr int kOutputs = Outputs;
  static constexpr bool kConverts = Converts;

  /// Reads the scalars that lie on the device.
  static EAVES_DEVICE void prepare() {}
  /// Whether there is nothing to do.
  static EAVES_DEVICE bool idle() { return false; }
  /// What stands in for an absent input, which only an Op that converts may have.
  static EAVES_DEVICE C absent(int /*input*/) { return {}; }
  /// An optional last step on a pack of the first output, which tests its option once for all of them.
  static EAVES_DEVICE void finish(auto& /*results*/) {}
  /// Calls body(tags...), whose tags operator() gets after the operands: a choice made once for a pack.
  static EAVES_DEVICE void choose(auto body) { body(); }
};

/// Moves elements of a Raw type, and so needs no arithmetic.
template <class T>
struct Move : Arithmetic<T, 1> {};

template <class Op>
inline constexpr bool kMoves = std::is_same_v<Op, Move<typename Op::C>>;

/// An Op's outputs and then its inputs, which is how kernels number their arrays.
template <class Op>
inline constexpr int kArraysOf = Op::kOutputs + Op::kInputs;

template <class Op>
Axes<kArraysOf<Op>> axes_for(const MapArrays& arrays) {
  Axes<kArraysOf<Op>> axes;
  axes.rank = arrays.axes.rank;
  std::copy_n(arrays.axes.size, axes.rank, axes.size);
  for (int i = 0; i < kArraysOf<Op>; ++i) {
    const int array = i < Op::kOutputs ? MapArrays::kOut + i : MapArrays::kIn + i - Op::kOutputs;
    std::copy_n(arrays.axes.stride[array], axes.rank, axes.stride[i]);
  }
  return axes;
}

/// The start of every kernel's parameter.
template <class Op>
struct MapArgs {
  Op op;
  Output out[Op::kOutputs];
  Input in[Op::kInputs];

  MapArgs(const Op& operation, const MapArrays& arrays) : op(operation) {
    std::copy_n(arrays.out, Op::kOutputs, out);
    std::copy_n(arrays.in, Op::kInputs, in);
  }
};

/// Calls body(std::type_identity<T>{}) with the type of an Op's array, from those that it can have where the
/// outputs' packs have `Lanes` elements (1: any).
template <class Op, int Lanes, class Body>
EAVES_DEVICE void switch_type(int array, DType type, Body&& body) {
  using C = Op::C;
  constexpr bool kWide = std::is_same_v<C, double> ? !Op::kConverts : Lanes == kLanes<float>;
  if (Op::kConverts && array == Op::kOutputs) {
    if (type == DType::u8) return body(std::type_identity<std::uint8_t>{});
    if (type == DType::i8) return body(std::type_identity<std::int8_t>{});
  } else if (kWide || (Op::kConverts && array > Op::kOutputs)) {
    return body(std::type_identity<C>{});
  }
  switch_float<C>(type, body);
}

/// widen(), for integers too.
template <class C, class T, int N>
EAVES_DEVICE Values<C, N> widen_number(const Pack<T, N>& pack) {
  if constexpr (std::is_integral_v<T>) {
    Values<C, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = static_cast<T>(pack.bits(i));
    return values;
  } else {
    return widen<C>(pack);
  }
}

/// Applies an Op to N elements of each input.
template <class Op, std::size_t N>
EAVES_DEVICE auto evaluate(const Op& op, const std::array<typename Op::C, N> (&in)[Op::kInputs]) {
  std::array<std::array<typename Op::C, N>, Op::kOutputs> out;
  op.choose([&](auto... tags) {
#pragma unroll
    for (std::size_t lane = 0; lane < N; ++lane) {
      typename Op::Operands operands;
#pragma unroll
      for (int i = 0; i < Op::kInputs; ++i) operands[i] = in[i][lane];
      const typename Op::Results results = op(operands, tags...);
#pragma unroll
      for (int i = 0; i < Op::kOutputs; ++i) out[i][lane] = results[i];
    }
  });
  op.finish(out[0]);
  return out;
}

/// Widens, evaluates and narrows.
template <class Out, class Op, class In, int N>
EAVES_DEVICE std::array<Pack<Out, N>, Op::kOutputs> map_packs(const Op& op,
                                                              const Pack<In, N> (&in)[Op::kInputs]) {
  if constexpr (kMoves<Op>) {
    return {in[0]};
  } else {
    Values<typename Op::C, N> values[Op::kInputs];
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) values[i] = widen<typename Op::C>(in[i]);
    const auto results = evaluate(op, values);
    std::array<Pack<Out, N>, Op::kOutputs> out;
#pragma unroll
    for (int i = 0; i < Op::kOutputs; ++i) out[i] = narrow<Out>(results[i]);
    return out;
  }
}

}  // namespace eaves::cuda
