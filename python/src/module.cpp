#include <exception>

#include "cpu/fork.h"
#include "eaves/error.h"
#include "eaves/system.h"
#include "operation.h"

namespace eaves::python {
namespace {

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
}

nb::dict describe_system() {
  follow_torch_threads();
  const SystemInfo info = system_info();
  nb::list gpus;
  for (const std::string& name : info.gpus) gpus.append(name.c_str());
  nb::dict described;
  described["instruction_set"] = info.instruction_set.c_str();
  described["threads"] = info.threads;
  described["cuda_architectures"] = info.cuda_architectures.c_str();
  described["gpus"] = gpus;
  return described;
}

}  // namespace

void define_entry(nb::module_& module, const char* name, Entry entry, std::size_t arity) {
  module.attr("operations")[name] = nb::cpp_function([=](const nb::tuple& arguments, bool guarded) {
    if (arguments.size() != arity) throw nb::type_error("wrong number of arguments");
    enter_call();
    Call call(name, guarded);
    try {
      return entry(call, arguments);
    } catch (const NeedsDispatcher&) {
      return nb::borrow(Py_NotImplemented);
    } catch (const TypeError& error) {
      throw TypeError(call.wording().reworded(error.what()));
    } catch (const ValueError& error) {
      throw ValueError(call.wording().reworded(error.what()));
    }
  });
}

}  // namespace eaves::python

NB_MODULE(_native, module) {
  using namespace eaves::python;
  // A framework that keeps a compiled graph, or a RopeFrequencies, until exit is no leak to report.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  watch_exit();
  module.attr("version") = EAVES_VERSION;
  module.def("system_info", describe_system);
  module.attr("operations") = nb::dict();
  eaves::cpu::stop_pool_before_forks();
  bind_moves_and_sums(module);
  bind_select(module);
  bind_softmax(module);
  bind_rope(module);
  bind_blas(module);
  bind_linear(module);
  bind_decoder(module);
  bind_layers(module);
}
