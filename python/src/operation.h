// What the files that bind each family of operations share. A bound function gives the shape and type of each
// result, and leaves every check of them to the library: for input that has no result, any shape will do.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

#include "call.h"

namespace eaves::python {

void bind_moves_and_sums(nb::module_& module);
void bind_select(nb::module_& module);
void bind_softmax(nb::module_& module);
void bind_rope(nb::module_& module);
void bind_blas(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_decoder(nb::module_& module);
void bind_layers(nb::module_& module);

/// An operation with its arguments in one tuple, so that all share one nanobind signature.
using Entry = nb::object (*)(Call&, const nb::tuple&);
void define_entry(nb::module_& module, const char* name, Entry entry, std::size_t arity);

template <class... Arguments>
constexpr std::size_t arity_of(nb::object (* /*function*/)(Call&, Arguments...)) {
  return sizeof...(Arguments);
}

template <auto Function>
void define(nb::module_& module, const char* name) {
  const Entry entry = [](Call& call, const nb::tuple& arguments) {
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      return Function(call, PyTuple_GET_ITEM(arguments.ptr(), I)...);
    }(std::make_index_sequence<arity_of(Function)>());
  };
  define_entry(module, name, entry, arity_of(Function));
}

inline DType compute_type(const View& x) { return x.dtype() == DType::f64 ? DType::f64 : DType::f32; }

/// x's type, or f32 for fp8.
inline DType sum_type(const View& x) { return size_of(x.dtype()) == 1 ? DType::f32 : x.dtype(); }

/// The size of an axis, which counts from the end if negative; 0 if there is no such axis.
inline std::int64_t extent(const Dims& shape, std::int64_t axis) {
  if (axis < 0) axis += shape.size();
  return axis >= 0 && axis < shape.size() ? shape[static_cast<int>(axis)] : 0;
}

inline Dims without(const Dims& shape, int axis) {
  if (axis < 0) axis += shape.size();
  Dims rest;
  for (int i = 0; i < shape.size(); ++i) {
    if (i != axis) rest.push_back(shape[i]);
  }
  return rest;
}

/// Sizes that disagree give 0, so that nothing large is allocated for a call that will be refused.
inline Dims broadcast(const Dims& a, const Dims& b) {
  if (a.size() < b.size()) return broadcast(b, a);
  Dims shape = a;
  for (int i = 0; i < b.size(); ++i) {
    std::int64_t& size = shape[a.size() - b.size() + i];
    if (b[i] != 1 && b[i] != size) size = size == 1 ? b[i] : 0;
  }
  return shape;
}

}  // namespace eaves::python
