#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace eaves::cpu {

inline constexpr std::int64_t kLineBytes = 64;

/// Uninitialised scratch that starts on a cache line, with a spare line after it so that a vector may
/// overhang its end. A small one lives on the stack.
template <class T>
class Buffer {
 public:
  explicit Buffer(std::int64_t count) {
    const std::size_t bytes = static_cast<std::size_t>(count) * sizeof(T) + kLineBytes;
    if (bytes <= sizeof(local_)) return;
    std::size_t room = bytes + kLineBytes;
    heap_ = std::make_unique_for_overwrite<std::byte[]>(room);
    data_ = heap_.get();
    std::align(kLineBytes, bytes, data_, room);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() = default;

  [[nodiscard]] T* data() const { return static_cast<T*>(data_); }

 private:
  alignas(kLineBytes) std::byte local_[4096 + 2 * kLineBytes];
  std::unique_ptr<std::byte[]> heap_;
  void* data_ = local_;
};

}  // namespace eaves::cpu
