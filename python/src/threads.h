// Calls from threads other than the main one: their OpenMP team, and the interpreter's exit.
#pragma once

#include <nanobind/nanobind.h>

namespace eaves::python {

/// Lets other threads run Python while it lives.
class Unlocked {
 public:
  Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() noexcept(false);

 private:
  PyThreadState* state_;
};

/// Every call starts with this.
void enter_call();

/// Has the interpreter, as it exits, first stop the daemon threads that call us.
void watch_exit();

/// Applies torch.set_num_threads to this thread, if the program uses PyTorch.
void follow_torch_threads();

}  // namespace eaves::python
