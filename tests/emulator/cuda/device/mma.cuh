#pragma once

// Stands in for src/cuda/device/mma.cuh, which says what each function means.

#include "cuda/device/intrinsics.cuh"
#include "matrices.h"

namespace eaves::cuda {

inline std::uint32_t address_of(const void* shared) { return emulator::shared_address(shared); }

template <class T>
void multiply_add(std::array<float, 4>& c, const std::array<std::uint32_t, 4>& a,
                  const std::array<std::uint32_t, 2>& b) {
  emulator::multiply_add(dtype_of<T>, c, a, b);
}

template <bool Transpose>
std::array<std::uint32_t, 4> load_matrices(const void* row) {
  // Read here, where the sanitizers see it.
  return emulator::spread_matrices(*static_cast<const emulator::MatrixRow*>(row), Transpose);
}

inline void copy_async_padded(void* shared, const void* global, int bytes) {
  if (bytes == 16) return copy_async(shared, global);
  std::memset(shared, 0, 16);
  if (bytes > 0) std::memcpy(shared, global, bytes);
}

inline void stream_async(void* shared, const void* global, int bytes) {
  copy_async_padded(shared, global, bytes);
}

class Mailbox {
 public:
  void open() { bytes_ = 0; }

  void send(float* shared, int rank, float first, float second) {
    float* to = in_cluster_block(shared, rank);
    to[0] = first;
    to[1] = second;
    in_cluster_block(this, rank)->bytes_ += 2 * sizeof(float);
  }

  void receive(int bytes, int round) const {
    cluster_sync();
    if (bytes_ != std::int64_t{bytes} * (round + 1))
      emulator::fail("a mailbox got other bytes than it waits for");
  }

 private:
  std::int64_t bytes_;
};

}  // namespace eaves::cuda
