#include "call.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "eaves/error.h"

namespace eaves::python {
namespace {

std::string must_be(std::string_view expected, const std::string& got) {
  return "must be " + std::string(expected) + ", got " + got;
}

/// A view's complaint does not know the operation or the argument, and starts with "view: " instead.
std::string_view about_view(const Error& error) {
  std::string_view complaint = error.what();
  constexpr std::string_view kPrefix = "view: ";
  if (complaint.starts_with(kPrefix)) complaint.remove_prefix(kPrefix.size());
  return complaint;
}

bool is_opaque(DType type) { return type >= DType::bytes1; }

}  // namespace

std::string Call::message(std::string_view name, std::string_view problem) const {
  return std::string(operation_) + ": " + std::string(name) + " " + std::string(problem);
}

void Call::bad_type(std::string_view name, std::string_view expected, Argument got) const {
  throw TypeError(message(name, must_be(expected, got.is_none() ? "None" : nb::inst_name(got).c_str())));
}

void Call::bad_value(std::string_view name, std::string_view expected, Argument got) const {
  throw ValueError(message(name, must_be(expected, printed(got))));
}

void Call::admit(const char* name, Argument value) {
  Library* library = Library::of(value);
  if (library_ == nullptr) {
    if (library == nullptr) bad_type(name, "a PyTorch, NumPy or CuPy array", value);
    library_ = library;
    if (guarded_ && library->is_intercepted()) throw NeedsDispatcher();
  } else if (library != library_) {
    bad_type(name, std::string(library_->noun()) + " like the other arguments", value);
  }
  if (guarded_ && library->is_tracked(value)) throw NeedsDispatcher();
}

void Call::count(const MutableView& view) {
  if (device_.kind == Device::Kind::cpu) elements_ += std::min(view.size(), kLongWork);
}

Imported Call::import(const char* name, nb::handle array, bool read) {
  try {
    Imported imported = library_->import(array);
    if (device_.kind == Device::Kind::cpu) device_ = imported.view.device();
    count(imported.view);
    if (is_opaque(imported.view.dtype())) wording_.note_opaque(name, array, imported.view.dtype());
    return imported;
  } catch (const NeedsDispatcher& reason) {
    if (guarded_) throw;
    throw TypeError(message(name, must_be("a dense tensor on the CPU or a CUDA device", reason.got)));
  } catch (const TypeError& error) {
    throw TypeError(message(std::string(name) + "'s", about_view(error)));
  } catch (const ValueError& error) {
    if (nb::object copy = read ? library_->aligned(array) : nb::object(); copy.is_valid()) {
      return import(name, kept_.emplace_back(std::move(copy)));
    }
    throw ValueError(message(std::string(name) + "'s", about_view(error)));
  }
}

Input Call::input(const char* name, Argument value) {
  admit(name, value);
  Input array{import(name, value, true).view, value};
  if (nb::object copy = library_->materialized(value, array.dtype()); copy.is_valid()) {
    array = {import(name, copy).view, copy};
    kept_.push_back(std::move(copy));
  }
  return array;
}

std::optional<View> Call::optional_input(const char* name, Argument value) {
  if (value.is_none()) return std::nullopt;
  return static_cast<const View&>(input(name, value));
}

nb::handle Call::items(const char* name, std::string_view expected, Argument value) {
  if (PyTuple_Check(value.ptr())) return value;
  // A guarded call may be made again, and an iterator would be spent by then.
  if (PyIter_Check(value.ptr()) != 0) bad_type(name, expected, value);
  // A copy, because another thread may change a list while the GIL is released.
  PyObject* tuple = PySequence_Tuple(value.ptr());
  if (tuple == nullptr) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
    PyErr_Clear();
    bad_type(name, expected, value);
  }
  return kept_.emplace_back(nb::steal(tuple));
}

std::vector<Input> Call::inputs(const char* name, Argument value) {
  if (Library::of(value) != nullptr) admit(name, value);  // a tracer must not see a stack being cut
  const auto tuple = nb::borrow<nb::tuple>(items(name, "a sequence of arrays", value));
  if (tuple.empty()) bad_value(name, "at least one array", value);
  std::vector<Input> arrays;
  arrays.reserve(tuple.size());
  for (const nb::handle item : tuple) arrays.push_back(input(name, item));
  return arrays;
}

Output Call::in_place(const char* name, Argument value) {
  admit(name, value);
  const Imported imported = import(name, value);
  if (!imported.writable) throw ValueError(message(name, "must be writable, got a read-only array"));
  if (library_->materialized(value, imported.view.dtype()).is_valid()) {
    throw ValueError(message(name, "must be writable, got a lazily negated or conjugated view"));
  }
  written_.at(written_count_++) = value;
  return {imported.view, nb::borrow(value)};
}

Output Call::output(const char* name, Argument out, const Result& result) {
  nb::handle dtype;
  if (!result.dtype.is_none()) {
    dtype = library_->dtype(result.dtype);
    if (!dtype.is_valid()) {
      const std::string expected = "a type of " + std::string(library_->noun()) + ", or its name";
      throw TypeError(message("dtype", must_be(expected, nb::repr(result.dtype).c_str())));
    }
  }
  if (!out.is_none()) {
    Output given = in_place(name, out);
    if (dtype.is_valid() && !dtype.equal(out.attr("dtype"))) {
      const std::string expected = "of the type that dtype names, " + dtype_name(dtype);
      throw TypeError(message(name, must_be(expected, dtype_name(out.attr("dtype")))));
    }
    return given;
  }
  if (dtype.is_valid()) {
    wording_.note_made_by_dtype(name);
    return allocate(name, result, dtype, std::nullopt);
  }
  const DType type = result.type.value_or(result.like.dtype());
  if (is_opaque(type)) return allocate(name, result, result.like.object.attr("dtype"), type);
  return allocate(name, result, library_->dtype(type), type);
}

Output Call::allocate(const char* name, const Result& result, nb::handle dtype, std::optional<DType> type) {
  const int rank = result.shape.size();
  nb::object array;
  if (result.column_major && rank >= 2) {
    Dims stored = result.shape;
    std::swap(stored[rank - 1], stored[rank - 2]);
    array = library_->transposed(library_->empty(result.like, stored, dtype));
  } else {
    array = library_->empty(result.like, result.shape, dtype);
    if (type) {  // then all but the address is known, which saves an import
      const MutableView view(library_->address(array), *type, result.shape, result.like.device());
      count(view);
      return {view, std::move(array)};
    }
  }
  const MutableView view = import(name, array).view;
  return {view, std::move(array)};
}

void Call::require_parts(Argument out, std::size_t count) const {
  if (PyTuple_Check(out.ptr()) && nb::len(out) == count) return;
  const std::string expected = "a tuple of " + (count == 2 ? "two" : std::to_string(count)) + " arrays";
  if (!PyTuple_Check(out.ptr())) bad_type("out", expected + ", with None for any to allocate", out);
  bad_value("out", expected, nb::str("{} items").format(nb::len(out)));
}

void Call::require_same_type(const char* name, nb::handle array, const Input& like) const {
  if (!is_opaque(like.dtype())) return;
  const nb::object expected = like.object.attr("dtype");
  const nb::object got = array.attr("dtype");
  if (!got.equal(expected)) {
    throw TypeError(message(name, "must have type " + dtype_name(expected) + ", got " + dtype_name(got)));
  }
}

double Call::number(const char* name, Argument value) const {
  if (PyFloat_Check(value.ptr())) return PyFloat_AS_DOUBLE(value.ptr());
  // An array has __float__, but reading it would wait for the GPU and drop its gradient.
  if (!PyLong_Check(value.ptr()) && Library::of(value) != nullptr) bad_type(name, "a number", value);
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    bad_type(name, "a number", value);
  }
  return number;
}

std::int64_t Call::integer(const char* name, Argument value) const {
  int overflow = 0;
  const std::int64_t integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow != 0) bad_value(name, "an integer of 64 bits", value);
  if (integer == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    bad_type(name, "an integer", value);
  }
  return integer;
}

int Call::axis(Argument value) const {
  const std::int64_t axis = integer("axis", value);
  if (!std::in_range<int>(axis)) bad_value("axis", "an axis of the array", value);
  return static_cast<int>(axis);
}

Dims Call::integers(const char* name, Argument value) {
  if (PyLong_Check(value.ptr())) return {integer(name, value)};
  const auto tuple = nb::borrow<nb::tuple>(items(name, "a sequence of integers", value));
  if (tuple.size() > kMaxRank) bad_value(name, "at most " + std::to_string(kMaxRank) + " integers", value);
  Dims values;
  for (const nb::handle item : tuple) values.push_back(integer(name, item));
  return values;
}

bool Call::flag(const char* name, Argument value) const {
  if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
  if (PyNumber_Check(value.ptr()) == 0 || Library::of(value) != nullptr) bad_type(name, "True or False", value);
  return number(name, value) != 0;
}

std::string_view Call::text(const char* name, Argument value) const {
  if (!PyUnicode_Check(value.ptr())) bad_type(name, "a string", value);
  Py_ssize_t size = 0;
  const char* characters = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (characters == nullptr) throw nb::python_error();
  return {characters, static_cast<std::size_t>(size)};
}

Scalar Call::scalar(const char* name, Argument value) {
  if (PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()) || Library::of(value) == nullptr) {
    return number(name, value);
  }
  const View element = input(name, value);
  if (element.size() != 1)
    bad_value(name, "a number or an array of one element",
              nb::str("shape {}").format(to_tuple(element.shape())));
  return element;
}

std::optional<Scalar> Call::optional_scalar(const char* name, Argument value) {
  if (value.is_none()) return std::nullopt;
  return scalar(name, value);
}

}  // namespace eaves::python
