#pragma once

#include <string>
#include <vector>

#include "eaves/device.h"
#include "problem/list.h"

namespace eaves::cuda {

struct DeviceInfo;

/// The architectures compiled in; empty in a build without CUDA.
std::string architectures();
/// Empty where there is no driver.
std::vector<std::string> device_names();

/// Where one call's work goes. The device is the current one for as long as this lives.
class Queue {
 public:
  Queue(Device device, const Context& context);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] const DeviceInfo& info() const { return *info_; }

 private:
  Device device_;
  Context context_;
  const DeviceInfo* info_ = nullptr;
  int previous_device_ = 0;
};

#define EAVES_DECLARE(Problem) void run(const Problem& problem, const Queue& queue);
EAVES_PROBLEMS(EAVES_DECLARE)
#undef EAVES_DECLARE

}  // namespace eaves::cuda
