#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <string_view>

#include "eaves/device.h"

namespace eaves::test {

/// Queues the operations under test.
using Work = std::function<void(const Context&)>;

/// What the test bodies run on: the CPU, a GPU or the emulator.
class Target {
 public:
  struct Traits {
    Device device;
    /// The elements of the largest random case.
    std::int64_t max_elements = 1 << 20;
    /// Scales the number of random cases.
    double effort = 1;
    bool emulated = false;
  };

  explicit Target(const Traits& traits) : traits(traits) {}
  virtual ~Target() = default;

  /// Exactly so many bytes, so that an access past the end is caught.
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes) = 0;
  /// Copies to or from the target's memory.
  virtual void transfer(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }
  /// Returns once the work is done. `other_way` changes what no result may depend on, such as the threads.
  virtual void run(const Work& work, bool other_way) = 0;

  Traits traits;
};

/// Each test program defines this. It returns null where the machine lacks the target, and throws for an
/// unknown name.
std::unique_ptr<Target> make_target(std::string_view name);

/// The one that this process tests.
Target& target();

inline bool on_cpu() { return target().traits.device == Device::cpu(); }

}  // namespace eaves::test
