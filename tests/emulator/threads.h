#pragma once

// Runs a grid on one host thread, a cluster at a time. Each CUDA thread runs until it must wait.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#include "cuda/plan/device_info.h"

namespace eaves::emulator {

inline constexpr int kLanes = 32;
/// Fills memory that a kernel must write before it reads: a NaN in every float type.
inline constexpr int kPoison = 0xFF;

/// Where the running thread is.
struct Place {
  struct Index {
    unsigned x;
  };
  Index thread;
  Index block;
  Index threads;
  Index blocks;
};
extern Place place;

/// Throws DeviceError for a deadlock or a misuse. `reversed` picks the order of blocks, warps and lanes.
void run_grid(const cuda::Grid& grid, const std::function<void()>& kernel, bool reversed);

/// Ends the launch from within a kernel.
[[noreturn]] void fail(const char* reason);

void note_begin_kernel();
void sync_block();
void arrive_at_cluster();
void wait_for_cluster();

std::byte* block_shared();
/// A place in dynamic shared memory as instructions name it, and the so many bytes that an address names.
std::uint32_t shared_address(const void* shared);
const std::byte* shared_bytes_at(std::uint32_t address, int bytes);
void* map_to_block(const void* shared, int rank);

/// The bytes are poisoned at once, and land when the thread waits for them.
void start_copy(void* shared, const void* global, int bytes);
void commit_copies();
void wait_for_copies(int pending_groups);

/// What one lane brought to a meeting of its warp.
struct Offer {
  std::byte bytes[64];
  std::uint64_t meeting;
};

/// The values that a warp's lanes brought, which last until the lane's next exchange.
template <class T>
struct Lanes {
  const Offer* offers;

  /// Whether the lane came, rather than having exited.
  [[nodiscard]] bool came(int lane) const {
    return offers[lane].meeting == offers[place.thread.x % kLanes].meeting;
  }
  T operator[](int lane) const {
    T value;
    std::memset(static_cast<void*>(&value), kPoison, sizeof(T));
    if (came(lane)) std::memcpy(static_cast<void*>(&value), offers[lane].bytes, sizeof(T));
    return value;
  }
};

const Offer* meet_warp(const void* value, std::size_t bytes, unsigned mask);

/// Waits for the whole warp. Every shuffle, vote and matrix instruction is built on this.
template <class T>
Lanes<T> exchange(const T& value, unsigned mask = ~0U) {
  static_assert(sizeof(T) <= sizeof(Offer::bytes));
  return {meet_warp(&value, sizeof(T), mask)};
}

}  // namespace eaves::emulator
