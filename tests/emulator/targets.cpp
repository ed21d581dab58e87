// The targets of eaves_emulated_tests: tiny, tiny_no_clusters and h100.

#include <stdexcept>

#include "emulator.h"
#include "global_memory.h"
#include "support/target.h"

// An abort lets the tests print the case that was running.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __asan_default_options() { return "abort_on_error=1:detect_stack_use_after_return=0"; }
extern "C" const char* __ubsan_default_options() { return "abort_on_error=1:print_stacktrace=1"; }
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace eaves::test {
namespace {

class Emulated : public Target {
 public:
  Emulated(const cuda::DeviceInfo& info, std::int64_t max_elements, double effort)
      : Target({.device = Device::cuda(), .max_elements = max_elements, .effort = effort, .emulated = true}) {
    emulator::set_device(info);
  }

  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    return {static_cast<std::byte*>(emulator::allocate_global(bytes)), &emulator::free_global};
  }

  void run(const Work& work, bool other_way) override {
    emulator::set_reversed(other_way);
    work({});
  }
};

}  // namespace

std::unique_ptr<Target> make_target(std::string_view name) {
  if (name == "tiny") return std::make_unique<Emulated>(emulator::kTinyWithClusters, 1 << 16, 1);
  if (name == "tiny_no_clusters")
    return std::make_unique<Emulated>(emulator::kTinyWithoutClusters, 1 << 16, 0.5);
  if (name == "h100") return std::make_unique<Emulated>(emulator::kH100, 1 << 18, 0.25);
  throw std::invalid_argument("the targets are tiny, tiny_no_clusters and h100");
}

}  // namespace eaves::test
