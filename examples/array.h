#pragma once

// eaves owns no memory and never waits. This is the little that the examples need to do both on either device.

#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

#include "eaves/eaves.h"

#ifdef EXAMPLES_HAVE_CUDA
#include <cuda_runtime_api.h>
#endif

namespace example {

using std::int64_t;

inline eaves::Device best_device() {
  return eaves::system_info().gpus.empty() ? eaves::Device::cpu() : eaves::Device::cuda();
}

inline bool is_gpu(eaves::Device device) { return device.kind == eaves::Device::Kind::cuda; }

#ifdef EXAMPLES_HAVE_CUDA
inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}
#endif

/// Returns once all queued work is done.
inline void wait([[maybe_unused]] eaves::Device device) {
#ifdef EXAMPLES_HAVE_CUDA
  if (is_gpu(device)) check(cudaDeviceSynchronize());
#endif
}

/// A C-contiguous array on the CPU or the current GPU.
class Array {
 public:
  Array(eaves::DType type, const eaves::Dims& shape, eaves::Device device)
      : memory_(allocate(bytes_of(type, shape), device)), view_(memory_.get(), type, shape, device) {}

  template <class T>
  Array(const std::vector<T>& values, const eaves::Dims& shape, eaves::Device device)
      : Array(eaves::dtype_of<T>, shape, device) {
    write(values);
  }

  [[nodiscard]] const eaves::MutableView& view() const { return view_; }

  template <class T>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(view_.data());
  }

  /// The same elements under another shape.
  [[nodiscard]] eaves::MutableView as(const eaves::Dims& shape) const {
    return {view_.data(), view_.dtype(), shape, view_.device()};
  }

  template <class T>
  void write(const std::vector<T>& values) const {
    transfer(view_.data(), values.data());
  }

  template <class T>
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(view_.size());
    transfer(values.data(), view_.data());
    return values;
  }

 private:
  static std::size_t bytes_of(eaves::DType type, const eaves::Dims& shape) {
    int64_t bytes = eaves::size_of(type);
    for (const int64_t size : shape) bytes *= size;
    return static_cast<std::size_t>(bytes);
  }

  static std::shared_ptr<void> allocate(std::size_t bytes, [[maybe_unused]] eaves::Device device) {
#ifdef EXAMPLES_HAVE_CUDA
    if (is_gpu(device)) {
      void* memory = nullptr;
      check(cudaMalloc(&memory, bytes));
      return {memory, cudaFree};
    }
#endif
    static constexpr std::align_val_t kCacheLine{64};
    return {::operator new(bytes, kCacheLine), [](void* memory) { ::operator delete(memory, kCacheLine); }};
  }

  void transfer(void* to, const void* from) const {
    const std::size_t bytes = bytes_of(view_.dtype(), view_.shape());
#ifdef EXAMPLES_HAVE_CUDA
    if (is_gpu(view_.device())) {
      check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
      return;
    }
#endif
    std::memcpy(to, from, bytes);
  }

  std::shared_ptr<void> memory_;
  eaves::MutableView view_;
};

}  // namespace example
