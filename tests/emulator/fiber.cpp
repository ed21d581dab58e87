#include "fiber.h"

#include <sys/mman.h>

#include <new>

#ifdef EAVES_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

extern "C" void eaves_switch_stack(void** suspended_at, void* resume_at);

// Pushes the registers that the x86-64 ABI has a callee save, and pops them from the other stack.
asm(R"(
  .pushsection .text
  .globl eaves_switch_stack
  .type eaves_switch_stack, @function
eaves_switch_stack:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
  .popsection
)");

namespace eaves::emulator {
namespace {

constexpr int kSavedRegisters = 6;
constexpr std::size_t kPageBytes = 4096;
/// With its odd number of pages, neighbouring stacks do not meet in the same cache sets.
constexpr std::size_t kStackBytes = 63 * kPageBytes;

Fiber* leaving = nullptr;
Fiber* entering = nullptr;

}  // namespace

Fiber::Fiber(void (*entry)()) : entry_(entry), stack_bytes_(kStackBytes) {
  void* memory = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  mprotect(memory, kPageBytes, PROT_NONE);
  stack_ = memory;
  void** return_address = reinterpret_cast<void**>(static_cast<std::byte*>(memory) + kStackBytes) - 2;
  *return_address = reinterpret_cast<void*>(&start);
  resume_at_ = static_cast<void*>(return_address - kSavedRegisters);
}

Fiber::~Fiber() {
  if (entry_ == nullptr) return;
#ifdef EAVES_SANITIZE
  __asan_unpoison_memory_region(stack_, stack_bytes_);
#endif
  munmap(const_cast<void*>(stack_), stack_bytes_);
}

void Fiber::switch_to(Fiber& next) {
  if (&next == this) return;
  leaving = this;
  entering = &next;
#ifdef EAVES_SANITIZE
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, next.stack_, next.stack_bytes_);
#endif
  eaves_switch_stack(&resume_at_, next.resume_at_);
#ifdef EAVES_SANITIZE
  __sanitizer_finish_switch_fiber(fake_stack, &leaving->stack_, &leaving->stack_bytes_);
#endif
}

void Fiber::start() {
#ifdef EAVES_SANITIZE
  __sanitizer_finish_switch_fiber(nullptr, &leaving->stack_, &leaving->stack_bytes_);
#endif
  entering->entry_();
}

}  // namespace eaves::emulator
