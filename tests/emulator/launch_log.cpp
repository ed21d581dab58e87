#include "launch_log.h"

#include <execinfo.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <set>
#include <span>

/// From the linker. The symbol table counts from here, wherever the program was loaded.
extern "C" const char __executable_start;  // NOLINT(bugprone-reserved-identifier)

namespace eaves::emulator {

void log_launch() {
  static const char* const path = std::getenv("EAVES_LAUNCH_LOG");
  if (path == nullptr) return;
  static std::ofstream log(path);
  static std::set<void*> logged;
  std::array<void*, 32> stack{};
  for (void* address : std::span(stack.data(), backtrace(stack.data(), stack.size()))) {
    if (!logged.insert(address).second) continue;
    log << reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(&__executable_start)
        << '\n';
  }
}

}  // namespace eaves::emulator
