#pragma once

// Stands in for src/cuda/device/intrinsics.cuh, which says what each function means.

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "builtins.h"
#include "conversions.h"
#include "cuda/runtime/runtime.h"
#include "emulator.h"

#define EAVES_DEVICE inline

namespace eaves::cuda {

/// The oldest, whose code includes the others'. The emulated device chooses what runs.
inline constexpr int kArchitecture = 80;

template <class Args>
void launch(void (*kernel)(Args), const Grid& grid, const Queue& queue, const Args& args) {
  emulator::launch(grid, queue, [&] { kernel(args); });
}

inline void begin_kernel() { emulator::note_begin_kernel(); }
inline void admit_next_kernel() {}
inline void prefetch_to_l2(const void* /*address*/) {}
inline void prefetch_packs_to_l2(const void* /*address*/, int /*bytes*/) {}

template <class T>
T opaque(T value) {
  return value;
}

template <class T>
T* stepped(T* global, int steps, int bytes) {
  return global + std::int64_t{steps} * bytes / static_cast<int>(sizeof(T));
}

inline void keep_loads(std::uint32_t value) { asm volatile("" ::"r"(value)); }

inline std::byte* dynamic_shared() { return emulator::block_shared(); }

inline std::uint32_t address_of(const void* shared) { return emulator::shared_address(shared); }

/// Its alignment lets UBSan catch what would fault on a GPU.
template <std::size_t Words>
struct alignas(4 * Words) AlignedWords {
  std::array<std::uint32_t, Words> words;
};

inline std::array<std::uint32_t, 4> load_words_once(const void* address) {
  return static_cast<const AlignedWords<4>*>(address)->words;
}

inline void store_global(void* address, const std::uint32_t (&words)[4]) {
  *static_cast<AlignedWords<4>*>(address) = {std::to_array(words)};
}

template <std::size_t Words>
void store_global_if(bool wanted, void* address, const std::uint32_t (&words)[Words]) {
  if (wanted) *static_cast<AlignedWords<Words>*>(address) = {std::to_array(words)};
}

inline void store_shared_if(bool wanted, void* address, const std::uint32_t (&words)[4]) {
  store_global_if(wanted, address, words);
}

inline void copy_async(void* shared, const void* global) { emulator::start_copy(shared, global, 16); }
inline void commit_copies() { emulator::commit_copies(); }

template <int Pending = 0>
void wait_copies() {
  emulator::wait_for_copies(Pending);
}

inline void sync_block_unaligned() { __syncthreads(); }
inline void cluster_arrive() { emulator::arrive_at_cluster(); }
inline void cluster_wait() { emulator::wait_for_cluster(); }

inline void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

inline void cooperative_sync(std::uint32_t* arrivals, int blocks) {
  if (threadIdx.x == 0) ++*arrivals;
  cluster_sync();
  if (*arrivals % blocks != 0) emulator::fail("a counter of arrivals that is shared, or did not start at zero");
  cluster_sync();
}

template <class T>
T* in_cluster_block(T* shared, int rank) {
  return static_cast<T*>(emulator::map_to_block(shared, rank));
}

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline float max_or_nan(float a, float b) {
  return std::isunordered(a, b) ? std::numeric_limits<float>::quiet_NaN() : std::max(a, b);
}

}  // namespace eaves::cuda
