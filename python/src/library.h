#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <string>
#include <string_view>

#include "eaves/view.h"

namespace eaves::python {

namespace nb = nanobind;

/// An argument that is read, with the Python object that owns its memory.
struct Input : View {
  nb::handle object;
};

struct Imported {
  MutableView view;
  bool writable = true;
};

/// Thrown when a call must go through PyTorch's dispatcher rather than straight to a kernel.
struct NeedsDispatcher {
  /// What a kernel says it got, if the dispatcher hands it the same tensor.
  const char* got = "another kind";
};

/// What the binding needs from PyTorch, NumPy or CuPy. Nothing links to them, and each is looked at only
/// once the program has imported it. An instance lives as long as the process.
class Library {
 public:
  /// The library of an array, or null for any other object.
  static Library* of(nb::handle object);

  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  virtual ~Library() = default;

  /// Such as "a NumPy array".
  [[nodiscard]] std::string_view noun() const { return noun_; }
  /// The library's own type for a name or a type, or null if it has none.
  nb::handle dtype(nb::handle name_or_type);
  nb::handle dtype(DType type);

  virtual Imported import(nb::handle array) = 0;
  /// A new C-contiguous array on the device of `like`.
  virtual nb::object empty(const Input& like, const Dims& shape, nb::handle dtype) = 0;
  /// The memory of an array that `empty` made.
  virtual void* address(nb::handle array) { return import(array).view.data(); }
  /// Swaps the last two axes of an array that `empty` made.
  virtual nb::object transposed(nb::handle array) { return array.attr("swapaxes")(-1, -2); }
  virtual Context context(Device /*gpu*/) { return {}; }

  /// Whether something is tracing or transforming this thread's calls.
  virtual bool is_intercepted() { return false; }
  /// Whether the array is more than its memory: it needs a gradient, or is a fake or a subclass.
  virtual bool is_tracked(nb::handle /*array*/) { return false; }
  /// A copy whose memory holds its values, for a lazily negated or conjugated view; otherwise null.
  virtual nb::object materialized(nb::handle /*array*/, DType /*type*/) { return {}; }
  /// An aligned copy of an array in host memory that is not aligned to its elements; otherwise null.
  virtual nb::object aligned(nb::handle /*array*/) { return {}; }
  virtual void mark_written(nb::handle /*array*/) {}

 protected:
  Library(std::string_view noun, nb::object array_type);
  virtual nb::object find_dtype(nb::handle name_or_type) = 0;

  nb::object array_type_;

 private:
  std::string_view noun_;
  nb::dict dtypes_;
  std::array<nb::handle, static_cast<std::size_t>(DType::bytes1)> named_dtypes_;
};

Library* make_torch(nb::handle module);
Library* make_numpy(nb::handle module);
Library* make_cupy(nb::handle module);

/// Owns a new reference from Python's C API, or throws the error that a null one stands for.
inline nb::object own(PyObject* reference) {
  if (reference == nullptr) throw nb::python_error();
  return nb::steal(reference);
}

inline nb::object interned(const char* name) { return own(PyUnicode_InternFromString(name)); }

nb::object to_tuple(const Dims& dims);

/// What Python's str() gives.
std::string printed(nb::handle object);

}  // namespace eaves::python
