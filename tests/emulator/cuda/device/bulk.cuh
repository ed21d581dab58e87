#pragma once

// Stands in for src/cuda/device/bulk.cuh, which says what each function means.

#include "cuda/device/intrinsics.cuh"

namespace eaves::cuda {

inline void check_bulk(const void* shared, const void* global, int bytes) {
  if (bytes <= 0 || (address_of(shared) | reinterpret_cast<std::uintptr_t>(global) | bytes) % 16 != 0)
    emulator::fail("a bulk copy of no whole, aligned packs");
}

/// Made of asynchronous copies, whose bytes are poison until their thread waits.
class BulkLoads {
 public:
  void open() { state_ = kOpen; }

  void start(void* shared, const void* global, int bytes) const {
    if (state_ != kOpen) emulator::fail("a bulk load that was not opened");
    check_bulk(shared, global, bytes);
    for (int at = 0; at < bytes; at += 16)
      copy_async(static_cast<std::byte*>(shared) + at, static_cast<const std::byte*>(global) + at);
  }

  void wait() {
    commit_copies();
    wait_copies();
    __syncthreads();
    state_ = 0;
  }

 private:
  static constexpr std::uint64_t kOpen = 1;
  std::uint64_t state_;
};

inline void offer_to_bulk_stores() {}

inline void store_bulk(void* global, const void* shared, int bytes) {
  check_bulk(shared, global, bytes);
  std::memcpy(global, shared, bytes);
}

inline void finish_bulk_stores() {}

}  // namespace eaves::cuda
