#include "global_memory.h"

#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <map>
#include <new>

#ifdef EAVES_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

namespace eaves::emulator {
namespace {

std::map<const std::byte*, std::size_t> allocations;
bool all_locked = false;

}  // namespace

void* allocate_global(std::size_t bytes) {
  constexpr std::size_t kCudaMallocAlignment = 256;
  void* memory = nullptr;
  if (posix_memalign(&memory, kCudaMallocAlignment, bytes) != 0) throw std::bad_alloc();
  allocations[static_cast<std::byte*>(memory)] = bytes;
  return memory;
}

void free_global(void* memory) {
  allocations.erase(static_cast<std::byte*>(memory));
  std::free(memory);
}

void set_global_locked(bool locked) {
  if (locked == all_locked) return;
  all_locked = locked;
#ifdef EAVES_SANITIZE
  for (const auto& [memory, bytes] : allocations)
    (locked ? __asan_poison_memory_region : __asan_unpoison_memory_region)(memory, bytes);
#endif
}

bool is_locked(const void* address) {
  if (!all_locked) return false;
  const auto* byte = static_cast<const std::byte*>(address);
  const auto after = allocations.upper_bound(byte);
  return after != allocations.begin() && byte < std::prev(after)->first + std::prev(after)->second;
}

}  // namespace eaves::emulator

#ifdef EAVES_SANITIZE
/// Comes before ASan's report, which would speak only of a use after poison.
extern "C" void __asan_on_error() {  // NOLINT(bugprone-reserved-identifier)
  if (eaves::emulator::all_locked) std::fputs("emulator: an access before begin_kernel():\n", stderr);
}
#endif
