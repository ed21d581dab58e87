// Stands in for src/cuda/runtime/runtime.cu.

#include "cuda/runtime/runtime.h"

#include <cstring>
#include <limits>
#include <mutex>
#include <new>
#include <string>

#include "eaves/error.h"
#include "emulator.h"
#include "global_memory.h"
#include "threads.h"

namespace eaves::emulator {
namespace {

cuda::DeviceInfo device_info = kH100;
bool reversed_order = false;

}  // namespace

void set_device(const cuda::DeviceInfo& info) { device_info = info; }

void set_reversed(bool reversed) { reversed_order = reversed; }

void launch(const cuda::Grid& grid, const cuda::Queue& queue, const std::function<void()>& kernel) {
  const auto within = [](std::int64_t value, int low, int high) { return value >= low && value <= high; };
  const cuda::DeviceInfo& device = queue.info();
  const auto fits_at_once = [&] {
    const std::int64_t each = (grid.blocks + device.multiprocessors - 1) / device.multiprocessors;
    return !device.has_hopper_features() && each * grid.threads <= 1024 &&
           each * grid.shared_bytes <= device.pooled_shared_bytes();
  };
  if (!within(grid.blocks, 1, std::numeric_limits<int>::max()) || !within(grid.threads, 1, 1024) ||
      !within(grid.shared_bytes, 0, device.max_shared_bytes) ||
      !(grid.cooperative ? fits_at_once() : within(grid.cluster, 1, device.max_cluster)) ||
      grid.blocks % grid.cluster != 0) {
    throw DeviceError("emulator: no GPU would launch " + std::to_string(grid.blocks) + " blocks of " +
                      std::to_string(grid.threads) + " threads and " + std::to_string(grid.shared_bytes) +
                      " shared bytes in clusters of " + std::to_string(grid.cluster));
  }
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  run_grid(grid, kernel, reversed_order);
}

}  // namespace eaves::emulator

namespace eaves::cuda {

std::string architectures() { return "emulated"; }

std::vector<std::string> device_names() { return {"emulator"}; }

Queue::Queue(Device device, const Context& context)
    : device_(device), context_(context), info_(&emulator::device_info) {
  if (device.index != 0) {
    throw DeviceError("there is no device cuda:" + std::to_string(device.index) + " among the 1 found");
  }
}

Queue::~Queue() = default;

Scratch::Scratch(const Queue& queue, std::size_t bytes) : queue_(queue) {
  if (bytes == 0) return;
  const Context& context = queue.context();
  memory_ = context.allocator != nullptr ? context.allocator->allocate(bytes, queue.device(), context.stream)
                                         : emulator::allocate_global(bytes);
  if (memory_ == nullptr) throw std::bad_alloc();
  std::memset(memory_, emulator::kPoison, bytes);
}

void Scratch::clear(std::size_t bytes) const { std::memset(memory_, 0, bytes); }

Scratch::~Scratch() {
  if (memory_ == nullptr) return;
  const Context& context = queue_.context();
  if (context.allocator != nullptr) {
    context.allocator->deallocate(memory_, queue_.device(), context.stream);
  } else {
    emulator::free_global(memory_);
  }
}

}  // namespace eaves::cuda
