#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;  // what cudaStream_t points to

namespace eaves {

/// Where an array lives.
struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  friend constexpr bool operator==(Device, Device) = default;
};

/// A source of GPU scratch memory, such as a framework's caching allocator.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// Memory for work queued on `stream` from now on, aligned to 16 bytes. Throws on failure.
  virtual void* allocate(std::size_t bytes, Device device, CUstream_st* stream) = 0;
  /// Called once the work is queued, not finished: only later work on `stream` may reuse the memory.
  virtual void deallocate(void* memory, Device device, CUstream_st* stream) noexcept = 0;
};

/// How GPU work is queued. Calls on CPU arrays ignore it.
struct Context {
  CUstream_st* stream = nullptr;
  /// Without one, scratch comes from a private stream-ordered pool.
  Allocator* allocator = nullptr;
};

}  // namespace eaves
