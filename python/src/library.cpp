#include "library.h"

#include <array>
#include <utility>

namespace eaves::python {

Library::Library(std::string_view noun, nb::object array_type)
    : array_type_(std::move(array_type)), noun_(noun) {}

Library* Library::of(nb::handle object) {
  struct Known {
    const char* module;
    Library* (*make)(nb::handle);
    const char* array_type;
    Library* library;
  };
  // The GIL guards this table. A lock of our own could deadlock with it.
  static constinit std::array<Known, 3> known{{{"torch", make_torch, "Tensor", nullptr},
                                               {"numpy", make_numpy, "ndarray", nullptr},
                                               {"cupy", make_cupy, "ndarray", nullptr}}};
  const auto is_a = [&](nb::handle type) {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
  };
  for (const Known& entry : known) {
    if (entry.library != nullptr && is_a(entry.library->array_type_)) return entry.library;
  }
  if (PyTuple_Check(object.ptr()) || PyList_Check(object.ptr())) return nullptr;
  for (Known& entry : known) {
    if (entry.library != nullptr) continue;
    const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), entry.module);
    if (!module.is_valid()) continue;
    const nb::object type = nb::getattr(module, entry.array_type, nb::none());
    if (type.is_type() && is_a(type)) return entry.library = entry.make(module);
  }
  return nullptr;
}

nb::handle Library::dtype(nb::handle name_or_type) {
  if (PyObject* found = PyDict_GetItem(dtypes_.ptr(), name_or_type.ptr())) return found;
  const nb::object found = find_dtype(name_or_type);
  if (!found.is_valid()) return {};
  dtypes_[name_or_type] = found;  // which keeps it alive
  return found.ptr();
}

nb::handle Library::dtype(DType type) {
  nb::handle& found = named_dtypes_.at(static_cast<std::size_t>(type));
  if (!found.is_valid()) found = dtype(nb::str(name_of(type).data(), name_of(type).size()));
  return found;
}

nb::object to_tuple(const Dims& dims) {
  nb::object tuple = own(PyTuple_New(dims.size()));
  for (int i = 0; i < dims.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, own(PyLong_FromLongLong(dims[i])).release().ptr());
  }
  return tuple;
}

std::string printed(nb::handle object) {
  const nb::str text(object);
  if (text.c_str() == nullptr) throw nb::python_error();
  return text.c_str();
}

}  // namespace eaves::python
