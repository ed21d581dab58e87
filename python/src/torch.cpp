// PyTorch tensors, through DLPack's C exchange API.
#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "eaves/error.h"
#include "library.h"

namespace eaves::python {
namespace {

const DLPackExchangeAPI* exchange_api(nb::handle torch) {
  const nb::object capsule = nb::getattr(torch.attr("Tensor"), "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    const auto* header =
        static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
    if (header != nullptr) return reinterpret_cast<const DLPackExchangeAPI*>(header);
  }
  throw TypeError("eaves needs PyTorch 2.10 or later, got " + printed(torch.attr("__version__")));
}

nb::object invoke(nb::handle function) { return own(PyObject_CallNoArgs(function.ptr())); }
nb::object invoke(nb::handle function, nb::handle argument) {
  return own(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

bool is_true(const nb::object& flag) { return flag.ptr() == Py_True; }

/// A module's variable, read at less cost than an attribute.
class Global {
 public:
  Global(const char* module, const char* name)
      : variables_(nb::module_::import_(module).attr("__dict__")), name_(interned(name)) {}

  [[nodiscard]] nb::handle get() const { return PyDict_GetItemWithError(variables_.ptr(), name_.ptr()); }

 private:
  nb::object variables_;
  nb::object name_;
};

/// Scratch from PyTorch's caching allocator, which knows its streams and its graphs' private pools.
class CachingAllocator final : public Allocator {
 public:
  explicit CachingAllocator(const DLPackExchangeAPI* api) : api_(api) {}

  void* allocate(std::size_t bytes, Device device, CUstream_st* /*the current stream*/) override {
    auto size = static_cast<std::int64_t>(bytes);
    DLTensor prototype{.data = nullptr,
                       .device = {kDLCUDA, device.index},
                       .ndim = 1,
                       .dtype = {kDLUInt, 8, 1},
                       .shape = &size,
                       .strides = nullptr,
                       .byte_offset = 0};
    DLManagedTensorVersioned* tensor = nullptr;
    if (api_->managed_tensor_allocator(&prototype, &tensor, nullptr, set_error) != 0) throw nb::python_error();
    live_.push_back(tensor);
    return tensor->dl_tensor.data;
  }

  void deallocate(void* memory, Device /*device*/, CUstream_st* /*stream*/) noexcept override {
    const auto found = std::ranges::find(live_, memory, [](auto* tensor) { return tensor->dl_tensor.data; });
    if (found == live_.end()) return;
    DLManagedTensorVersioned* tensor = *found;
    live_.erase(found);
    tensor->deleter(tensor);
  }

 private:
  static void set_error(void* /*context*/, const char* /*kind*/, const char* message) {
    PyErr_SetString(nb::module_::import_("torch").attr("OutOfMemoryError").ptr(), message);
  }

  const DLPackExchangeAPI* api_;
  static inline thread_local std::vector<DLManagedTensorVersioned*> live_;
};

/// The (sizes, strides, dtype) that allocate a tensor. Programs repeat their shapes, so recent ones are kept.
class Requests {
 public:
  nb::object get(const Dims& shape, nb::handle dtype) {
    auto hash = reinterpret_cast<std::uint64_t>(dtype.ptr());
    for (const std::int64_t size : shape) hash = (hash + static_cast<std::uint64_t>(size)) * kGoldenRatio;
    Request& request = recent_[hash * kGoldenRatio >> (64 - kSlotBits)];
    if (!request.dtype.is(dtype) || request.shape != shape) {
      request = {.shape = shape,
                 .dtype = dtype,
                 .arguments = nb::make_tuple(to_tuple(shape), to_tuple(contiguous_strides(shape)), dtype)};
    }
    return request.arguments;
  }

 private:
  static constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  static constexpr int kSlotBits = 6;

  struct Request {
    Dims shape;
    nb::handle dtype;
    nb::object arguments;
  };
  std::array<Request, 1 << kSlotBits> recent_;
};

class Torch final : public Library {
 public:
  explicit Torch(nb::handle torch)
      : Library("a PyTorch tensor", torch.attr("Tensor")), torch_(nb::borrow(torch)) {}

  Imported import(nb::handle array) override {
    DLTensor tensor;
    if (api_->dltensor_from_py_object_no_sync(array.ptr(), &tensor) != 0) {
      PyErr_Clear();
      throw NeedsDispatcher();
    }
    const auto is_zero = [](std::int64_t size) { return size == 0; };
    if (lacks_storage(array, tensor) && std::none_of(tensor.shape, tensor.shape + tensor.ndim, is_zero)) {
      throw NeedsDispatcher{.got = "one with no memory, as when its storage has been freed"};
    }
    return {.view = tensor};
  }

  nb::object aligned(nb::handle array) override {
    const auto width = nb::cast<std::uintptr_t>(array.attr("itemsize"));
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(address(array)) % width == 0;
    return is_aligned || !is_true(array.attr("is_cpu")) ? nb::object() : array.attr("clone")();
  }

  // The exchange API allocates too, but its tensors cannot be resized and ignore record_stream.
  nb::object empty(const Input& like, const Dims& shape, nb::handle dtype) override {
    const bool on_cpu = like.device().kind == Device::Kind::cpu;
    const nb::handle factory = on_cpu ? empty_on_cpu_ : empty_on_current_gpu_;
    if (factory.is_none() || (!on_cpu && like.device().index != PyLong_AsLong(invoke(current_gpu_).ptr()))) {
      return like.object.attr("new_empty")(to_tuple(shape), nb::arg("dtype") = dtype);
    }
    return own(PyObject_Call(factory.ptr(), requests_.get(shape, dtype).ptr(), nullptr));
  }

  void* address(nb::handle array) override { return PyLong_AsVoidPtr(invoke(data_ptr_, array).ptr()); }

  // In place, because autograd restricts writes to a result that is a view.
  nb::object transposed(nb::handle array) override { return array.attr("transpose_")(-1, -2); }

  Context context(Device gpu) override {
    void* stream = nullptr;
    if (api_->current_work_stream(kDLCUDA, gpu.index, &stream) != 0) throw nb::python_error();
    return {.stream = static_cast<CUstream_st*>(stream), .allocator = &allocator_};
  }

  bool is_intercepted() override {
    return (!is_jit_tracing_.is_none() && is_true(invoke(is_jit_tracing_))) ||
           (in_any_mode_.get().ptr() != Py_False && is_true(invoke(is_key_included_, pre_dispatch_))) ||
           PyLong_AsLong(invoke(dispatch_modes_).ptr()) > 0 || PyLong_AsLong(forward_level_.get().ptr()) >= 0;
  }

  bool is_tracked(nb::handle array) override {
    if (!array.type().is(array_type_) && !array.type().is(parameter_type_)) return true;
    PyObject* getter = requires_grad_.ptr();
    return is_true(own(Py_TYPE(getter)->tp_descr_get(getter, array.ptr(), nullptr))) &&
           is_true(invoke(is_grad_enabled_));
  }

  nb::object materialized(nb::handle array, DType type) override {
    const bool may_be_complex = type > DType::bytes2;
    if (is_true(invoke(is_neg_, array)) || (may_be_complex && is_true(array.attr("is_conj")()))) {
      return array.attr("resolve_conj")().attr("resolve_neg")();
    }
    return {};
  }

  void mark_written(nb::handle array) override {
    invoke(increment_version_, own(PyTuple_Pack(1, array.ptr())));
  }

 private:
  /// The address of such a tensor is null plus its offset. Real addresses are seldom low enough to need asking.
  bool lacks_storage(nb::handle array, const DLTensor& tensor) const {
    constexpr std::uintptr_t kLargestStorage = std::uintptr_t{1} << 42;
    const auto start = reinterpret_cast<std::uintptr_t>(tensor.data);
    if (start == 0 || start >= kLargestStorage) return start == 0;
    const auto offset = nb::cast<std::uintptr_t>(invoke(storage_offset_, array));
    return start == offset * tensor.dtype.bits * tensor.dtype.lanes / 8;
  }

  nb::object find_dtype(nb::handle name_or_type) override {
    nb::object found = nb::borrow(name_or_type);
    if (nb::isinstance<nb::str>(name_or_type)) found = nb::getattr(torch_, name_or_type, nb::none());
    return found.type().is(torch_.attr("dtype")) ? found : nb::object();
  }

  // Looked up once: an eager call has about two microseconds to spend here.
  nb::object torch_;
  const DLPackExchangeAPI* api_ = exchange_api(torch_);
  CachingAllocator allocator_{api_};
  Requests requests_;
  nb::object parameter_type_ = torch_.attr("nn").attr("Parameter");
  // What torch.compile's own code allocates with: ordinary tensors, at half the cost of torch.empty. They
  // are private, so a later PyTorch may lack them.
  nb::object factories_ = torch_.attr("_C").attr("_dynamo").attr("guards");
  nb::object empty_on_cpu_ = nb::getattr(factories_, "_empty_strided_cpu", nb::none());
  nb::object empty_on_current_gpu_ = nb::getattr(factories_, "_empty_strided_cuda", nb::none());
  nb::object current_gpu_ = nb::getattr(torch_.attr("_C"), "_cuda_getDevice", nb::none());
  nb::object data_ptr_ = array_type_.attr("data_ptr");
  nb::object storage_offset_ = array_type_.attr("storage_offset");
  nb::object is_neg_ = array_type_.attr("is_neg");
  nb::object is_grad_enabled_ = torch_.attr("is_grad_enabled");
  nb::object increment_version_ = torch_.attr("_C").attr("_increment_version");
  nb::object dispatch_modes_ = torch_.attr("_C").attr("_len_torch_dispatch_stack");
  // A tracer above the dispatcher is not on that stack. Asking for its key is slow, so a flag comes first.
  Global in_any_mode_{"torch.utils._python_dispatch", "_is_in_torch_dispatch_mode"};
  nb::object is_key_included_ = torch_.attr("_C").attr("_dispatch_tls_is_dispatch_key_included");
  nb::object pre_dispatch_ = torch_.attr("_C").attr("DispatchKey").attr("PreDispatch");
  // TorchScript is being removed from PyTorch.
  nb::object is_jit_tracing_ = nb::getattr(torch_.attr("_C"), "_is_tracing", nb::none());
  Global forward_level_{"torch.autograd.forward_ad", "_current_level"};
  nb::object requires_grad_ = array_type_.attr("requires_grad");
};

}  // namespace

Library* make_torch(nb::handle module) { return new Torch(module); }

}  // namespace eaves::python
