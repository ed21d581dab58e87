#pragma once

#include "eaves/device.h"

namespace eaves::cuda {

struct DeviceInfo;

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

}  // namespace eaves::cuda
