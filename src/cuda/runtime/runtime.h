#pragma once

#include <cstddef>

#include "cuda/plan/device_info.h"
#include "cuda/runtime/queue.h"

namespace eaves::cuda {

/// Queues a kernel of one parameter. It may start early: see begin_kernel().
void launch_kernel(const void* kernel, const Grid& grid, const Queue& queue, const void* args);

/// Uninitialised memory for the kernels that are queued while this lives. Zero bytes cost nothing.
class Scratch {
 public:
  Scratch(const Queue& queue, std::size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  /// Queues the zeroing of its first bytes.
  void clear(std::size_t bytes) const;

  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(memory_);
  }

 private:
  const Queue& queue_;
  void* memory_ = nullptr;
};

}  // namespace eaves::cuda
