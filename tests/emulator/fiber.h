#pragma once

#include <cstddef>

namespace eaves::emulator {

/// A stack and a place to resume. A switch costs a few nanoseconds, where swapcontext makes a system call.
class Fiber {
 public:
  /// The thread's own stack.
  Fiber() = default;
  /// A new stack, on which `entry` starts at the first switch to it. It must never return.
  explicit Fiber(void (*entry)());
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  /// Suspends this fiber, which is the running one, until another switches to it.
  void switch_to(Fiber& next);

 private:
  static void start();

  void (*entry_)() = nullptr;
  void* resume_at_ = nullptr;
  const void* stack_ = nullptr;
  std::size_t stack_bytes_ = 0;
};

}  // namespace eaves::emulator
