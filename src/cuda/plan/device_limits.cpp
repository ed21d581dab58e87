#include "cuda/plan/device_limits.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string>
#include <string_view>

#include "eaves/error.h"

namespace eaves::cuda {
namespace {

/// What a block may ask for on the smallest of the supported GPUs.
constexpr int kLeastSharedKiB = 99;

int limited(int actual, const char* variable, int least) {
  const char* setting = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): eaves never sets one
  const std::string_view text = setting != nullptr ? setting : "";
  if (text.empty()) return actual;
  int limit = 0;
  if (std::from_chars(text.begin(), text.end(), limit).ptr != text.end() || limit < least) {
    throw ValueError(std::string(variable) + ": expected a whole number of at least " + std::to_string(least) +
                     ", got \"" + std::string(text) + '"');
  }
  return std::min(actual, limit);
}

}  // namespace

DeviceInfo limited_by_environment(DeviceInfo device) {
  device.multiprocessors = limited(device.multiprocessors, "EAVES_GPU_MULTIPROCESSORS", 1);
  const int shared_kib = (device.max_shared_bytes + kStaticSharedBytes) / 1024;
  device.max_shared_bytes =
      limited(shared_kib, "EAVES_GPU_SHARED_KB", kLeastSharedKiB) * 1024 - kStaticSharedBytes;
  return device;
}

}  // namespace eaves::cuda
