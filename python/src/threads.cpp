// An exiting interpreter ends a daemon thread by unwinding it from wherever it next asks for the GIL. That
// aborts the process if a noexcept frame is in the way, as one is in nanobind, and in PyTorch wherever it reads
// or frees a tensor for us. So such threads are gathered at one place, Unlocked's destructor, and stay there.
#include "threads.h"

#include <atomic>
#include <chrono>
#include <thread>

#include "library.h"

namespace eaves::python {
namespace {

using namespace std::chrono_literals;

/// A thread that makes no more calls never arrives, and delays the exit by this much.
constexpr auto kLongestGathering = 200ms;

std::atomic<bool> gathering;
/// The living threads that have made a call, apart from those inside an Unlocked.
std::atomic<int> at_large;

struct Caller {
  Caller() { ++at_large; }
  ~Caller() { --at_large; }
};

/// Blocks for good if an unwinding reaches it, which is how Python 3.14 treats daemon threads.
struct Backstop {
  bool armed = true;
  ~Backstop() {
    while (armed) std::this_thread::sleep_for(1h);
  }
};

void gather(void* /*capsule*/) noexcept {
  enter_call();
  gathering = true;
  const auto deadline = std::chrono::steady_clock::now() + kLongestGathering;
  while (at_large > 1 && std::chrono::steady_clock::now() < deadline) {
    const nb::gil_scoped_release released;
    std::this_thread::sleep_for(1ms);
  }
  gathering = false;  // this thread keeps the GIL until the others may no longer have it
}

}  // namespace

Unlocked::Unlocked() {
  --at_large;
  state_ = PyEval_SaveThread();
}

[[gnu::noinline]] Unlocked::~Unlocked() noexcept(false) {
  while (gathering) std::this_thread::sleep_for(1ms);
  Backstop backstop;
  PyEval_RestoreThread(state_);
  backstop.armed = false;
  ++at_large;
}

void enter_call() {
  thread_local const Caller caller;
  if (gathering) const Unlocked waiting;
}

void watch_exit() {
  // atexit drops its handlers' arguments after the last handler has run, so none can wait for a stopped thread.
  const nb::object ignore = nb::module_::import_("builtins").attr("id");
  nb::module_::import_("atexit").attr("register")(ignore, nb::capsule(&gathering, gather));
}

void follow_torch_threads() {
  thread_local bool follows = false;
  if (follows) return;
  static const nb::handle kTorch = interned("torch").release();
  const nb::handle torch = PyDict_GetItem(PyImport_GetModuleDict(), kTorch.ptr());
  if (!torch.is_valid()) return;
  // OpenMP's count belongs to a thread. PyTorch sets it when that thread first asks for it.
  if (const nb::object ask = nb::getattr(torch, "get_num_threads", nb::none()); !ask.is_none()) {
    ask();
    follows = true;
  }
}

}  // namespace eaves::python
