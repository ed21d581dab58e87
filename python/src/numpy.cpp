// NumPy and CuPy arrays. They are read without DLPack, which neither speaks for ml_dtypes' types.
#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "eaves/error.h"
#include "library.h"

namespace eaves::python {
namespace {

/// What NumPy and CuPy share: NumPy's dtype objects, and strides in bytes.
class NumpyLike : public Library {
 protected:
  NumpyLike(std::string_view noun, nb::handle module)
      : Library(noun, module.attr("ndarray")), empty_(module.attr("empty")) {}

  MutableView view_of(nb::handle array, void* data, const Dims& shape, Dims strides, Device device) {
    const DType type = element_of(array.attr(dtype_));
    const int width = size_of(type);
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] > 1 && strides[axis] % width != 0) {
        throw ValueError("strides must be whole elements of " + std::to_string(width) + " bytes, got one of " +
                         std::to_string(strides[axis]) + " bytes");
      }
      strides[axis] /= width;
    }
    return {data, type, shape, strides, device};
  }

  nb::object empty_on_current_device(const Dims& shape, nb::handle dtype) {
    return empty_(to_tuple(shape), dtype);
  }

 private:
  static DType classify(nb::handle dtype) {
    const std::string name = printed(dtype);  // a foreign byte order has no such name
    for (int code = 0; code <= static_cast<int>(DType::i8); ++code) {
      if (name == name_of(static_cast<DType>(code))) return static_cast<DType>(code);
    }
    using enum DType;
    if (!nb::cast<bool>(dtype.attr("hasobject"))) {
      for (const DType type : {bytes1, bytes2, bytes4, bytes8, bytes16}) {
        if (size_of(type) == nb::cast<std::int64_t>(dtype.attr("itemsize"))) return type;
      }
    }
    throw TypeError("elements must be plain data of 1, 2, 4, 8 or 16 bytes, got " + name);
  }

  DType element_of(nb::handle dtype) {
    if (PyObject* code = PyDict_GetItem(elements_.ptr(), dtype.ptr())) {
      return static_cast<DType>(PyLong_AsLong(code));
    }
    const DType type = classify(dtype);
    elements_[dtype] = static_cast<int>(type);
    return type;
  }

  nb::object find_dtype(nb::handle name_or_type) override {
    nb::module_::import_("ml_dtypes");  // teaches NumPy the names of bfloat16 and fp8
    PyObject* found =
        PyObject_CallOneArg(nb::module_::import_("numpy").attr("dtype").ptr(), name_or_type.ptr());
    if (found == nullptr) PyErr_Clear();
    return nb::steal(found);
  }

  nb::object empty_;
  nb::object dtype_ = interned("dtype");
  nb::dict elements_;
};

class Numpy final : public NumpyLike {
 public:
  explicit Numpy(nb::handle module) : NumpyLike("a NumPy array", module) {}

  Imported import(nb::handle array) override {
    if (!array.type().is(array_type_)) require_nothing_masked(array);
    const nb::object capsule = array.attr(array_struct_);
    const auto* described = static_cast<ArrayInterface*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
    if (described == nullptr) throw nb::python_error();
    const auto rank = static_cast<std::size_t>(described->rank);
    // NumPy clears these flags for a structured type.
    const bool writable = (described->flags & kWriteable) != 0 ||
                          (described->kind == 'V' && nb::cast<bool>(array.attr("flags").attr("writeable")));
    return {.view = view_of(array, described->data, std::span(described->shape, rank),
                            std::span(described->strides, rank), Device::cpu()),
            .writable = writable};
  }

  nb::object aligned(nb::handle array) override {
    const auto width = nb::cast<std::int64_t>(array.attr("itemsize"));
    auto steps = nb::cast<std::int64_t>(array.attr("ctypes").attr("data"));
    for (const nb::handle stride : array.attr("strides")) steps |= nb::cast<std::int64_t>(stride);
    return width == 0 || steps % width == 0 ? nb::object() : array.attr("copy")("K");
  }

  nb::object empty(const Input& /*like*/, const Dims& shape, nb::handle dtype) override {
    return empty_on_current_device(shape, dtype);
  }

 private:
  static void require_nothing_masked(nb::handle array) {
    const nb::handle masked = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy.ma");
    if (!masked.is_valid()) return;
    const nb::object count = nb::module_::import_("numpy").attr("count_nonzero")(masked.attr("getmask")(array));
    if (!count.equal(nb::int_(0))) {
      throw TypeError("elements must not be masked, got a masked array that hides " + printed(count));
    }
  }

  /// The C side of NumPy's array interface protocol.
  struct ArrayInterface {
    int two;
    int rank;
    char kind;
    int itemsize;
    int flags;
    const std::int64_t* shape;
    const std::int64_t* strides;
    void* data;
  };
  static_assert(sizeof(Py_ssize_t) == sizeof(std::int64_t));
  static constexpr int kWriteable = 0x400;

  nb::object array_struct_ = interned("__array_struct__");
};

class Cupy final : public NumpyLike {
 public:
  explicit Cupy(nb::handle module)
      : NumpyLike("a CuPy array", module), current_stream_(module.attr("cuda").attr("get_current_stream")) {}

  Imported import(nb::handle array) override {
    return {.view = view_of(array, address_of(array.attr("data")), to_dims(array.attr("shape")),
                            to_dims(array.attr("strides")),
                            Device::cuda(nb::cast<int>(array.attr("device").attr("id"))))};
  }

  nb::object empty(const Input& like, const Dims& shape, nb::handle dtype) override {
    const nb::object device = like.object.attr("device");
    const auto leave = [&] { device.attr("__exit__")(nb::none(), nb::none(), nb::none()); };
    device.attr("__enter__")();
    try {
      // CuPy allocates no fp8, but can view bytes as it.
      const bool one_byte = nb::cast<int>(dtype.attr("itemsize")) == 1;
      nb::object array = empty_on_current_device(shape, one_byte ? nb::handle(nb::str("uint8")) : dtype);
      if (one_byte) array = array.attr("view")(dtype);
      leave();
      return array;
    } catch (const nb::python_error&) {
      leave();
      throw;
    }
  }

  // Scratch stays with the library's own pool: CuPy's would hand out again what a captured graph still uses.
  Context context(Device gpu) override {
    return {.stream = static_cast<CUstream_st*>(address_of(current_stream_(gpu.index)))};
  }

 private:
  static void* address_of(nb::handle owner) { return PyLong_AsVoidPtr(owner.attr("ptr").ptr()); }

  static Dims to_dims(nb::handle tuple) {
    Dims dims;
    for (const nb::handle value : tuple) dims.push_back(nb::cast<std::int64_t>(value));
    return dims;
  }

  nb::object current_stream_;
};

}  // namespace

Library* make_numpy(nb::handle module) { return new Numpy(module); }
Library* make_cupy(nb::handle module) { return new Cupy(module); }

}  // namespace eaves::python
